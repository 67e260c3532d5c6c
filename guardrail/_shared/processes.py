"""What can be learnt about the server's other processes. Without /proc, that is less."""

import multiprocessing
import os
import sys
from functools import lru_cache
from typing import Any

from guardrail._introspection import calling_instance


def supervisor() -> int:
    """The process that starts this one's replacement, or 0 if this process is the server."""
    if uwsgi := running_uwsgi():  # with no master, its first worker is the parent of the rest
        return int(uwsgi.masterpid() or uwsgi.workers()[0]["pid"])
    forked = "gunicorn.arbiter" in sys.modules
    return os.getppid() if forked or multiprocessing.parent_process() else 0


def is_a_worker() -> bool:
    """Whether this process surely is one, and not a master that loads the app before it forks."""
    if uwsgi := running_uwsgi():
        return bool(uwsgi.worker_id())
    return bool(gunicorn_worker() or multiprocessing.parent_process())


def running_uwsgi() -> Any:
    """uWSGI's own module, if that is the server."""
    return module if hasattr(module := sys.modules.get("uwsgi"), "masterpid") else None


def gunicorn_worker() -> Any:
    """gunicorn's worker object, which is up the stack of each request and of loading the app."""
    kind = getattr(sys.modules.get("gunicorn.workers.base"), "Worker", None)
    return kind and calling_instance(kind)


def started_at(pid: int) -> str:
    """A process's start time, which tells it from a later one that has the same id."""
    return b"".join(_stat(pid)[19:20]).decode()


def is_stopped(pid: int) -> bool:
    """Whether a signal or a debugger has stopped the process."""
    return _stat(pid)[:1] in ([b"T"], [b"t"])


def boot_id() -> bytes:
    return _read("sys/kernel/random/boot_id")


def is_running(pid: int, since: str) -> bool:
    """Whether the process with that id and start time still exists."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # a master that runs as root
        pass
    return started_at(pid) == since


def count_workers() -> int:
    """How many workers the server has, joined or not. 0 where the platform does not tell."""
    if uwsgi := running_uwsgi():
        return sum(bool(each["pid"]) for each in uwsgi.workers())
    parent = supervisor()
    return sum(map(_is_worker, _read(f"{parent}/task/{parent}/children").split()))


@lru_cache(maxsize=1024)
def _is_worker(pid: bytes) -> bool:
    """A master can have other children, such as a sidecar that a hook started."""
    return _read(f"{int(pid)}/cmdline") == _read("self/cmdline")


def _stat(pid: int) -> list[bytes]:
    return _read(f"{pid}/stat").rpartition(b")")[2].split()


def _read(path: str) -> bytes:
    try:
        with open(f"/proc/{path}", "rb") as file:
            return file.read()
    except OSError:
        return b""
