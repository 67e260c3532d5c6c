"""Finds this user's running servers, and picks among them."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from guardrail._state.store import Store
from guardrail.snapshot import Snapshot, take_snapshot


class ServerError(Exception):
    """The server that was meant cannot be found, or cannot be reached."""


@dataclass(frozen=True, slots=True)
class Server:
    id: str
    store: Store
    snapshot: Snapshot  # as it was found

    @property
    def label(self) -> str:
        return " on ".join(filter(None, (self.snapshot.name, self.snapshot.address))) or self.id

    def goes_by(self, wanted: str) -> bool:
        address = self.snapshot.address or ""
        port = address.rpartition(":")[2]
        return wanted in filter(None, (self.id, self.snapshot.name, address, port))


@contextmanager
def attached(wanted: str | None = None) -> Iterator[list[Server]]:
    """The servers with this name, address or port, or all of them. There may be none."""
    with ExitStack() as stack:
        try:
            from guardrail._state.shared import SharedStore

            servers = []
            for store in SharedStore.running_servers():
                stack.callback(store.close)
                servers.append(Server(store.folder.name, store, take_snapshot(store, now())))
        except ImportError:
            raise ServerError("this platform shares no state, so no server can be seen") from None
        except OSError as error:
            raise ServerError(f"the servers' state cannot be read: {error}") from None
        chosen = [server for server in servers if wanted is None or server.goes_by(wanted)]
        yield sorted(chosen, key=lambda server: server.label)


@contextmanager
def the_server(wanted: str | None) -> Iterator[Server]:
    """Never guesses between several: a change must not land on the wrong service."""
    with attached(wanted) as servers:
        if not servers:
            raise not_found(wanted)
        if len(servers) > 1:
            choices = _listed(servers)
            raise ServerError(f"say which server, with --server NAME, ADDRESS or PORT:{choices}")
        yield servers[0]


def not_found(wanted: str | None) -> ServerError:
    with attached() as servers:
        if not servers:
            from guardrail._state.folder import root_path  # not every platform can import it

            return ServerError(
                f"no guarded server is running: none is in {root_path()}. One appears with its "
                "first request; run this as the server's user, on its host or in its container, "
                "and with its GUARDRAIL_STATE_DIR if it has one"
            )
        return ServerError(f"no server goes by {wanted!r}; these are running:{_listed(servers)}")


def now() -> float:
    """The guards' clock, which is the same in every process of a host."""
    return time.monotonic()


def _listed(servers: list[Server]) -> str:
    labels = [server.label for server in servers]
    return "".join(
        f"\n  {label}" + (f" (--server {server.id})" if labels.count(label) > 1 else "")
        for server, label in zip(servers, labels, strict=True)
    )
