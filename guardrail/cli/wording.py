"""How figures, overrides and users' own text are written, in the terminal and on the page."""

import re
from collections.abc import Mapping

from guardrail._runtime.overrides import Override
from guardrail.events import BreakerChanged

_BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")
_CAUSES = {
    "error_rate": "{failures} of {calls} failed",
    "error_count": "{failed_calls} failed",
    "slow_call_rate": "{slow_calls} of {calls} {were} slow",
    "all_slots_hung": "every slot held a call that hung",
    "cool_down_over": "the cool-down ended",
    "probes_passed": "the probes passed",
    "probe_failed": "a probe failed",
    "probe_slow": "a probe was slow",
    "probe_timeout": "a probe did not answer",
    "manual": "by an override",
}


def printable(text: str) -> str:
    """Escapes what could move the cursor, recolour a terminal or reorder a line."""
    return "".join(char if char.isprintable() else _escaped(char) for char in text)


def message_of(error: Exception) -> str:
    return "\n".join(map(printable, str(error).split("\n")))


def span(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for unit, size, below in ("ms", 0.001, 999.5), ("s", 1, 120), ("min", 60, 120):
        if (number := seconds / size) < below:
            return f"{round(number, 1 if number < 10 else 0):g} {unit}"
    return f"{seconds / 3600:,.1f} h"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def state_name(state: str) -> str:
    return state.replace("_", "-")


def cause_of(change: BreakerChanged) -> str:
    return _CAUSES.get(change.cause, change.cause).format(
        calls=counted(change.calls, "call"),
        failures=f"{change.failures:,}",
        failed_calls=counted(change.failures, "call"),
        slow_calls=f"{change.slow_calls:,}",
        were="was" if change.slow_calls == 1 else "were",
    )


def effect_of(override: Override, now: float) -> str:
    settings = ", ".join(f"{key} = {toml(value)}" for key, value in override.settings.items())
    what = {"open": "forced open", "close": "forced closed"}.get(override.action, settings)
    lasting = "until reset" if override.until is None else f"for {span(override.until - now)}"
    return "reset" if override.action == "reset" else f"{what}, {lasting}"


def toml(value: object) -> str:
    """A value on one line, as a rules file would hold it."""
    if isinstance(value, Mapping):
        pairs = (
            f"{key if _BARE_KEY.fullmatch(key) else toml(key)} = {toml(each)}"
            for key, each in value.items()
        )
        return f"{{ {', '.join(pairs)} }}" if value else "{}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml, value))}]"
    if isinstance(value, bool) or value is None:
        return "true" if value else "false"
    if isinstance(value, int | float):
        return repr(value)
    return '"' + printable(str(value).replace("\\", "\\\\").replace('"', '\\"')) + '"'


def _escaped(char: str) -> str:
    return f"\\u{ord(char):04x}" if ord(char) <= 0xFFFF else f"\\U{ord(char):08x}"
