"""The rules file: TOML, with the names that `Guard` and `Rule` take."""

import os
import re
import stat
import tomllib
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from guardrail._config.errors import ConfigError, Problem, shown
from guardrail._rules.rule import Rule
from guardrail._rules.settings import Settings

FORMAT_VERSION = 1
_LARGEST = 1_000_000
_PLACE = re.compile(r"at line (\d+), column (\d+)")


def read_bytes(path: Path) -> bytes:
    """Reads a rules file, unless it is too large or is a pipe or device, which could block."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ConfigError("this is not a file; give the path of a TOML file")
        with path.open("rb") as file:
            content = file.read(_LARGEST + 1)
    except OSError as error:
        raise ConfigError(f"cannot be read ({error.strerror}); check the path") from None
    if len(content) > _LARGEST:
        raise ConfigError("is over 1 MB; use wildcards and shorter fallbacks to make it smaller")
    return content


def parse_settings(content: bytes, from_code: Mapping[str, Any]) -> Settings:
    """Parses a rules file, and adds `from_code`: the functions and secrets that it leaves out."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} is not UTF-8; save the file as UTF-8") from None
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"is not valid TOML: {error}{_look_alike(text, str(error))}") from None
    if not table:
        raise ConfigError(f"is empty; to run on the defaults, write version = {FORMAT_VERSION}")
    _check_version(table.pop("version", FORMAT_VERSION))
    _check_for_strays(table.get("rules"))
    given = {name: value for name, value in from_code.items() if value is not None}
    for name in "rules", "limits":
        if all(isinstance(each.get(name), Mapping) for each in (table, given)):
            table[name] = _merged(table[name], given.pop(name), name)
    return Settings.read(_merged(table, given))


def _check_version(version: object) -> None:
    if type(version) is not int:
        problem = f"cannot be used; write {FORMAT_VERSION}, without quotes"
    elif version != FORMAT_VERSION:
        problem = f"is unknown: this guardrail reads version {FORMAT_VERSION}; upgrade it"
    else:
        return
    raise ConfigError(Problem(("version",), f"{shown(version)} {problem}"))


def _check_for_strays(rules: object) -> None:
    """A line that is added at the end of a file belongs to the last rule."""
    top_level = {"version", *Settings.setting_names()} - {"rules", *Rule.setting_names()}
    remedy = "this is the guard's setting, not a rule's; move it above the first [rules...] line"
    if strays := [
        Problem(("rules", pattern, key), remedy)
        for pattern, rule in (rules.items() if isinstance(rules, dict) else ())
        if isinstance(rule, dict)
        for key in rule
        if key in top_level
    ]:
        raise ConfigError(*strays)


def _merged(in_file: Mapping[str, Any], in_code: Mapping[str, Any], *path: str) -> dict[str, Any]:
    if twice := sorted(in_file.keys() & in_code.keys()):
        raise ConfigError(
            *(
                Problem((*path, key), "is set in code too, or by a variable; keep one")
                for key in twice
            )
        )
    return {**in_file, **in_code}


def _look_alike(text: str, message: str) -> str:
    """Text pasted from a page has spaces and quotes that look right, and are not."""
    if place := _PLACE.search(message):
        found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if not found.isascii():
            return f"; the character there is {unicodedata.name(found, ascii(found))}: retype it"
    return ""
