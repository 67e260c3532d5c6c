"""Writes a duration for people: in the log, the terminal and the dashboard."""


def format_duration(seconds: float | None) -> str:
    """Formats seconds in a fitting unit, such as "250 ms" or "3 min", and None as "-"."""
    if seconds is None:
        return "-"
    for unit, size, below in ("ms", 0.001, 999.5), ("s", 1, 120), ("min", 60, 120):
        if (number := seconds / size) < below:
            return f"{round(number, 1 if number < 10 else 0):g} {unit}"
    return f"{seconds / 3600:,.1f} h"
