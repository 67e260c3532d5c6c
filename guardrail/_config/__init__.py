"""The settings that users write, each defined once, as a field of a frozen pydantic model."""
