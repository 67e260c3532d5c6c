"""The exception for bad configuration, and the helpers that its messages share."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import NamedTuple

_LONGEST_VALUE = 80
_MOST_PROBLEMS = 10


class Problem(NamedTuple):
    """One mistake: the path to the setting, and what is wrong with it."""

    path: tuple[str | int, ...]
    message: str

    def __str__(self) -> str:
        field = "".join(
            f".{part}" if isinstance(part, str) and part.isidentifier() else f"[{shown(part)}]"
            for part in self.path
        )
        return f"{field.lstrip('.')}: {self.message}" if field else self.message


class ConfigError(ValueError):
    """A setting that cannot be used. The message names the field, the value and the remedy."""

    def __init__(self, *problems: Problem | str) -> None:
        super().__init__(*problems)
        self.problems = [Problem((), p) if isinstance(p, str) else p for p in problems]

    def __str__(self) -> str:
        lines = [str(problem) for problem in self.problems[:_MOST_PROBLEMS]]
        if (more := len(self.problems) - _MOST_PROBLEMS) > 0:
            lines.append(f"and {more} more")
        return "\n".join(lines)


def shown(value: object) -> str:
    """A value as a message quotes it: escaped, and short."""
    text = repr(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


def suggestion(word: str, known: Iterable[str]) -> str:
    """Names the known word that `word` is closest to, or lists them all."""
    choices = {each.lower(): each for each in known}
    if close := get_close_matches(word[:_LONGEST_VALUE].lower(), choices, n=1):
        return f"did you mean {choices[close[0]]!r}?"
    return f"use one of {', '.join(choices.values())}"
