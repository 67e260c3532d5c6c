"""Whom a process shares with if it serves no requests, as a task queue's worker or a script.

That is this host's server of the guard's name or, while none runs, the other such processes.

Of what those count, only rates with a period of an hour or more carry over to the server.
"""

from contextlib import closing, suppress

from guardrail._shared.discovery import Membership, Server
from guardrail._shared.shared_json import SharedJson
from guardrail._shared.store import Store

_TASKS = "tasks"


def identity_of_tasks(label: str) -> str:
    return f"{Server(None).identity(label)}-{_TASKS}"


def announce_to_tasks(store: Store, label: str) -> None:
    """Marks a server's store, so that the task workers with that guard find it."""
    mark = _mark(store)
    with store.lock:
        mark.write([identity_of_tasks(label)])


def task_membership(label: str, parent: int) -> Membership:
    """Returns the store to join now. A `parent` keeps it for workers that it has yet to start."""
    from guardrail._shared.shared import SharedStore  # it needs fcntl

    own = identity_of_tasks(label)
    with suppress(OSError):  # joining fails too then, and says why
        for store in SharedStore.running_servers():
            with closing(store):
                if _mark(store).read()[1] == [own] and store.has_a_server():
                    return Membership(store.identity, store.run_id, 0, True, own)
    return Membership(own, _TASKS, parent, True)


def _mark(store: Store) -> SharedJson:
    return SharedJson(store, "task workers", size=64)
