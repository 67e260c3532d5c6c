"""What can be learnt about the server's other processes. Without /proc, that is less."""

import multiprocessing
import os
import sys
from functools import lru_cache


def supervisor() -> int:
    """The process that starts this one's replacement, or 0 if this process is the server."""
    forked = "gunicorn.arbiter" in sys.modules or "uwsgi" in sys.modules
    return os.getppid() if forked or multiprocessing.parent_process() else 0


def started_at(pid: int) -> str:
    """Tells a process from a later one with its id, as every restart of a container has."""
    after_name = _read(f"{pid}/stat").rpartition(b")")[2].split()
    return b"".join(after_name[19:20]).decode()


def boot_id() -> bytes:
    return _read("sys/kernel/random/boot_id")


def is_running(pid: int, since: str) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # a master that runs as root
        pass
    return started_at(pid) == since


def count_workers() -> int:
    """Those that have had no request yet too. 0 where the platform does not tell."""
    parent = supervisor()
    return sum(map(_is_worker, _read(f"{parent}/task/{parent}/children").split()))


@lru_cache(maxsize=1024)
def _is_worker(pid: bytes) -> bool:
    """A master can have other children, such as a sidecar that a hook started."""
    return _read(f"{int(pid)}/cmdline") == _read("self/cmdline")


def _read(path: str) -> bytes:
    try:
        with open(f"/proc/{path}", "rb") as file:
            return file.read()
    except OSError:
        return b""
