"""Formats breaker transitions, overrides and TOML for the terminal and the dashboard."""

import re
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from guardrail._durations import format_duration
from guardrail._routing.overrides import Override
from guardrail.events import BreakerChanged
from guardrail.snapshot import (
    CapSnapshot,
    Incident,
    IsolationSnapshot,
    LimitSnapshot,
    RouteSnapshot,
    Snapshot,
)

_BARE_TOML_KEY = re.compile(r"[A-Za-z0-9_-]+")
_MOST_LISTED = 6
_RECENT = 900  # seconds for which an incident is shown after its end
_CAUSE_TEMPLATES = {
    "error_rate": "{failures} of {calls} failed",
    "error_count": "{failed_calls} failed",
    "slow_call_rate": "{slow_calls} of {calls} {were} slow",
    "all_slots_hung": "every slot held a call that hung",
    "another_server": "another server's breaker did so",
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


def format_error(error: Exception | str) -> str:
    """Returns an error's message with control characters escaped and line breaks kept."""
    return "\n".join(map(printable, str(error).split("\n")))


def format_time(unix_time: float) -> str:
    """Formats a moment in local time, such as "Dec 31 19:30:35"."""
    return time.strftime("%b %d %H:%M:%S", time.localtime(unix_time))


def counted(number: int, noun: str) -> str:
    """Formats a number with its noun, such as "1 call" or "2,000 calls"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Sequence[str]) -> str:
    """Joins the first few names, and counts the rest."""
    rest = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")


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


def recent_incident(route: RouteSnapshot, now: float) -> str | None:
    """Says how a route's incident began and has gone since. Returns None if none is recent."""
    incident = route.breaker.incident if route.breaker else None
    if not incident or (incident.closed_at and incident.closed_at <= now - _RECENT):
        return None
    text = f"began {format_time(incident.began_at)}: {describe_cause(incident)}"
    text += f"; opened {incident.openings:,} times" if incident.openings > 1 else ""
    return text + (f"; closed {format_time(incident.closed_at)}" if incident.closed_at else "")


class WorkerHealth(NamedTuple):
    """What is wrong with a server's workers."""

    overloaded: int
    blind: int  # workers that cannot see how long requests wait
    stalls: list[str]  # a description of each stalled worker
    stale_rules: bool
    redis_down: bool


def worker_health(snapshot: Snapshot) -> WorkerHealth:
    workers = snapshot.workers
    return WorkerHealth(
        overloaded=sum(1 for each in workers if each.overloaded),
        blind=sum(1 for each in workers if each.blind),
        stalls=[
            f"worker {each.pid} stalled for {format_duration(each.stalled_for)}"
            for each in workers
            if each.stalled_for
        ],
        stale_rules=any(each.stale_rules for each in workers),
        redis_down=any(each.redis_down for each in workers),
    )


def describe_health(snapshot: Snapshot) -> list[str]:
    """Returns phrases for a server's number of workers, each of their problems, and its load."""
    health, parts = worker_health(snapshot), [counted(len(snapshot.workers), "worker")]
    if health.overloaded:
        parts.append(f"{health.overloaded} overloaded")
    if isolated := sum(map(is_isolated, snapshot.routes.values())):
        parts.append(f"{counted(isolated, 'route')} isolated")
    parts += health.stalls
    if health.stale_rules:
        parts.append("rules file broken (the last good rules apply)")
    if health.redis_down:
        parts.append("Redis down (each server keeps its limits alone)")
    return [*parts, f"{snapshot.in_flight} in flight, {snapshot.queued} queued"]


def is_isolated(route: RouteSnapshot) -> bool:
    return bool(route.isolation and not route.isolation.shadow)


def automatic_limit(route: RouteSnapshot) -> int | None:
    """Returns the cap that the guard has set for a route by itself, if any."""
    return route.isolation.cap if route.isolation and is_isolated(route) else route.adaptive_limit


def describe_isolation(isolation: IsolationSnapshot) -> str:
    cap = f"{'would have ' if isolation.shadow else ''}a cap of {isolation.cap}"
    return printable(f"{cap} in all; it {isolation.cause}")


def describe_cap(cap: CapSnapshot, shares: str | None) -> str:
    text = f"{cap.in_flight} of {cap.limit} taken, {cap.queued} queued"
    text += "; one cap for all servers" if cap.scope == "cluster" else ""
    text += f"; {shares}" if shares else ""
    text += " (shadow)" if cap.shadow else ""
    return f"{text}; {cap.refusals:,} {'would be ' if cap.shadow else ''}refused"


def describe_use(limit: LimitSnapshot) -> str:
    held = "" if limit.in_flight is None else f"{limit.in_flight:,} in flight, "
    return f"{held}{limit.refusals:,} {'would be ' if limit.shadow else ''}refused"


def describe_effect(override: Override) -> str:
    """Says what an override does, such as "forced open" or "max_concurrency = 4"."""
    if override.action == "reset":
        return "reset" if override.resets_all else "one override dropped"
    settings = ", ".join(f"{key} = {toml(value)}" for key, value in override.settings.items())
    return {"open": "forced open", "close": "forced closed"}.get(override.action, settings)


def describe_override(override: Override, now: float) -> str:
    """Says what an override does and for how long, such as "forced open, for 10 min"."""
    effect = describe_effect(override)
    if override.action == "reset":
        return effect
    if override.until is None:
        return f"{effect}, until reset"
    return f"{effect}, for {format_duration(override.until - now)}"


def described_overrides(snapshot: Snapshot, now: float = 0.0) -> list[tuple[Override, str]]:
    """Returns a server's overrides, each with its description. `now` is on the guard's clock."""
    now = max(now, snapshot.now)
    lasting = (each for each in snapshot.overrides if each.until is None or each.until > now)
    return [(each, describe_override(each, now)) for each in lasting]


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
