"""Formats durations, breaker transitions, overrides and TOML for the terminal and the dashboard."""

import re
import time
from collections.abc import Mapping

from guardrail._routing.overrides import Override
from guardrail.events import BreakerChanged
from guardrail.snapshot import CapSnapshot, Incident, LimitSnapshot, Snapshot, WorkerSnapshot

_BARE_TOML_KEY = re.compile(r"[A-Za-z0-9_-]+")
_RECENT = 900  # seconds for which an incident is shown after its end
_CAUSE_TEMPLATES = {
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
    """Escapes the characters that could move the cursor, recolour a terminal or reorder a line."""
    return "".join(char if char.isprintable() else _unicode_escape(char) for char in text)


def format_error(error: Exception) -> str:
    """Returns an error's message with control characters escaped and line breaks kept."""
    return "\n".join(map(printable, str(error).split("\n")))


def format_duration(seconds: float | None) -> str:
    """Formats seconds in a fitting unit, such as "250 ms" or "3 min", and None as "-"."""
    if seconds is None:
        return "-"
    for unit, size, below in ("ms", 0.001, 999.5), ("s", 1, 120), ("min", 60, 120):
        if (number := seconds / size) < below:
            return f"{round(number, 1 if number < 10 else 0):g} {unit}"
    return f"{seconds / 3600:,.1f} h"


def counted(number: int, noun: str) -> str:
    """Formats a number with its noun, such as "1 call" or "2,000 calls"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_state(state: str) -> str:
    return state.replace("_", "-")


def describe_cause(change: BreakerChanged | Incident) -> str:
    """Says why a breaker changed state, such as "4 of 5 calls failed"."""
    return _CAUSE_TEMPLATES.get(change.cause, change.cause).format(
        calls=counted(change.calls, "call"),
        failures=f"{change.failures:,}",
        failed_calls=counted(change.failures, "call"),
        slow_calls=f"{change.slow_calls:,}",
        were="was" if change.slow_calls == 1 else "were",
    )


def is_recent(incident: Incident) -> bool:
    return incident.closed_at is None or incident.closed_at > time.time() - _RECENT


def describe_incident(incident: Incident) -> str:
    """Says when and why it began, and how it has gone since."""
    began, ended = (
        time.strftime("%b %d %H:%M:%S", time.localtime(at))
        for at in (incident.began_at, incident.closed_at)
    )
    text = f"began {began}: {describe_cause(incident)}"
    text += f"; opened {incident.openings:,} times" if incident.openings > 1 else ""
    return text + (f"; closed {ended}" if incident.closed_at else "")


def describe_stall(worker: WorkerSnapshot) -> str:
    return f"worker {worker.pid} stalled for {format_duration(worker.stalled_for)}"


def describe_health(snapshot: Snapshot) -> list[str]:
    """A server's workers, then whatever is wrong with them, and last its requests."""
    workers = snapshot.workers
    parts = [counted(len(workers), "worker")]
    if overloaded := sum(each.overloaded for each in workers):
        parts.append(f"{overloaded} overloaded")
    parts += [describe_stall(each) for each in workers if each.stalled_for]
    if any(each.stale_rules for each in workers):
        parts.append("rules file broken (the last good rules apply)")
    if any(each.redis_down for each in workers):
        parts.append("Redis down (each server keeps its limits alone)")
    return [*parts, f"{snapshot.in_flight} in flight, {snapshot.queued} queued"]


def describe_cap(cap: CapSnapshot) -> str:
    text = f"{cap.in_flight} of {cap.limit} taken, {cap.queued} queued"
    text += "; one cap for all servers" if cap.scope == "cluster" else ""
    return f"{text} (shadow)" if cap.shadow else text


def describe_use(limit: LimitSnapshot) -> str:
    held = "" if limit.in_flight is None else f"{limit.in_flight:,} in flight, "
    return f"{held}{limit.refusals:,} {'would be ' if limit.shadow else ''}refused"


def describe_override(override: Override, now: float) -> str:
    """Says what an override does and for how long, such as "forced open, for 10 min"."""
    settings = ", ".join(f"{key} = {toml(value)}" for key, value in override.settings.items())
    effect = {"open": "forced open", "close": "forced closed"}.get(override.action, settings)
    expiry = (
        "until reset" if override.until is None else f"for {format_duration(override.until - now)}"
    )
    if override.action == "reset":
        return "reset" if override.resets_all else "one override dropped"
    return f"{effect}, {expiry}"


def toml(value: object) -> str:
    """Formats a value as one line of TOML, as a rules file would hold it."""
    if isinstance(value, Mapping):
        pairs = (
            f"{key if _BARE_TOML_KEY.fullmatch(key) else toml(key)} = {toml(each)}"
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


def _unicode_escape(char: str) -> str:
    return f"\\u{ord(char):04x}" if ord(char) <= 0xFFFF else f"\\U{ord(char):08x}"
