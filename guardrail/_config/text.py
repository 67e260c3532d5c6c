"""Reads settings that are written as text: on the command line, or in the environment."""

import json
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any


def parse_value(text: str) -> object:
    """Reads a TOML or JSON value. Anything else is text, unless it starts a table or an array."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError) as error:
        if not text.startswith(("{", "[")):
            return text
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        raise ValueError(f"is not valid TOML: {error}") from None


def put(settings: dict[str, Any], path: Sequence[str], value: object) -> None:
    """Sets a value in nested tables. Raises ValueError if it, or a table above it, has one."""
    table: Any = settings
    for part in path[:-1]:
        table = table.setdefault(part, {}) if isinstance(table, dict) else None
    if not isinstance(table, dict) or path[-1] in table:
        raise ValueError("is given twice; keep one")
    table[path[-1]] = value
