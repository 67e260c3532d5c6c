"""The permit, and what it needs to take a request through a row of gates. It knows no feature."""
