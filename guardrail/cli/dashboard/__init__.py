"""The dashboard is a local web page that charts the running servers and overrides their routes."""
