"""How much CPU is in use: of the container's allowance or the machine's."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class _Reading(NamedTuple):
    used: float
    allowed: float  # in the same unit, since the same moment


class CpuMeter:
    """Reads cgroup v2, cgroup v1 or /proc/stat under `root`. Raises OSError off Linux."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._last: _Reading | None = None
        self._last_cores: float | None = None

    def sample(self, now: float) -> float | None:
        """The share since the last call."""
        cores, used = self._allowance() or (None, 0.0)
        reading = _Reading(used, now * cores) if cores else self._machine()
        last, comparable = self._last, cores == self._last_cores
        self._last, self._last_cores = reading, cores
        if last is None or not comparable or reading.allowed <= last.allowed:
            return None
        return (reading.used - last.used) / (reading.allowed - last.allowed)

    def _allowance(self) -> tuple[float, float] | None:
        """The cores that the nearest quota allows, and the CPU seconds used under it."""
        groups = self._root / "sys/fs/cgroup"
        with suppress(OSError):
            for line in (self._root / "proc/self/cgroup").read_text().splitlines():
                _, controllers, path = line.split(":", 2)
                if controllers and "cpu" not in controllers.split(","):
                    continue
                # Inside a container the path may be the host's, with only its end mounted.
                own = Path(path.lstrip("/"))
                for group in (own, *own.parents):
                    with suppress(OSError, ValueError):
                        found = _v1(groups, group) if controllers else _v2(groups / group)
                        if found[0] > 0:
                            return min(found[0], os.cpu_count() or found[0]), found[1]
        return None

    def _machine(self) -> _Reading:
        """Only the cores that this process may run on, so a cpuset is an allowance too."""
        lines = (self._root / "proc/stat").read_text().splitlines()
        ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
        rows = [[*map(int, ticks[:8])] for name, *ticks in map(str.split, lines) if name in ours]
        total = sum(map(sum, rows))
        return _Reading(total - sum(idle + io for _, _, _, idle, io, *_ in rows), total)


def _v2(group: Path) -> tuple[float, float]:
    quota, period = (group / "cpu.max").read_text().split()
    usage = dict(line.split() for line in (group / "cpu.stat").read_text().splitlines())
    return int(quota) / int(period), int(usage["usage_usec"]) / 1e6


def _v1(groups: Path, group: Path) -> tuple[float, float]:
    quota = int((groups / "cpu" / group / "cpu.cfs_quota_us").read_text())
    period = int((groups / "cpu" / group / "cpu.cfs_period_us").read_text())
    return quota / period, int((groups / "cpuacct" / group / "cpuacct.usage").read_text()) / 1e9
