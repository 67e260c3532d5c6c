"""Finds this user's running servers, and selects among them by name, address or port."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from guardrail._runtime.snapshots import take_snapshot
from guardrail._shared.store import Store
from guardrail.snapshot import Snapshot


class ServerError(Exception):
    """The selected server cannot be found, or cannot be reached."""


@contextmanager
def as_server_error(failure: str) -> Iterator[None]:
    """Turns an OSError into a ServerError whose message begins with `failure`."""
    try:
        yield
    except OSError as error:
        raise ServerError(f"{failure}: {error}") from None


@dataclass(frozen=True, slots=True)
class RunningServer:
    """A guarded server on this host whose shared state this process has opened."""

    id: str
    store: Store
    snapshot: Snapshot  # taken on attaching
    run_id: str

    @property
    def label(self) -> str:
        return " on ".join(filter(None, (self.snapshot.name, self.snapshot.address))) or self.id

    def matches(self, selector: str) -> bool:
        """Returns whether `selector` is this server's id, name, address or port."""
        address = self.snapshot.address or ""
        port = address.rpartition(":")[2]
        return selector in filter(None, (self.id, self.snapshot.name, address, port))


@contextmanager
def attach_to_servers(selector: str | None = None) -> Iterator[list[RunningServer]]:
    """Opens the servers that match `selector`, or all if it is None. The list may be empty."""
    with ExitStack() as stack:
        try:
            from guardrail._shared.shared import SharedStore

            servers = []
            for store in SharedStore.running_servers():
                stack.callback(store.close)
                snapshot = take_snapshot(store, now())
                servers.append(RunningServer(store.folder.name, store, snapshot, store.run_id))
        except ImportError:
            raise ServerError("this platform shares no state, so no server can be seen") from None
        except OSError as error:
            raise ServerError(f"the servers' state cannot be read: {error}") from None
        chosen = [server for server in servers if selector is None or server.matches(selector)]
        yield sorted(chosen, key=lambda server: server.label)


@contextmanager
def attach_to_one(selector: str | None) -> Iterator[RunningServer]:
    """Opens the only server that matches `selector`.

    Raises ServerError if there are none or several: an override must not reach the wrong service.
    """
    with attach_to_servers(selector) as servers:
        if not servers:
            raise not_found_error(selector)
        if len(servers) > 1:
            choices = _format_choices(servers)
            raise ServerError(f"say which server, with --server NAME, ADDRESS or PORT:{choices}")
        yield servers[0]


def not_found_error(selector: str | None) -> ServerError:
    """Builds the error for when no server matches, listing any that are running."""
    with attach_to_servers() as servers:
        if not servers:
            from guardrail._shared.folder import root_path  # not every platform can import it

            if not (folder := root_path().parent).is_dir():
                return ServerError(f"GUARDRAIL_STATE_DIR names {folder}, which does not exist")
            return ServerError(
                f"no guarded server is running: none is in {root_path()}. One appears with its "
                "first request; run this as the server's user, on its host or in its container, "
                "and with its GUARDRAIL_STATE_DIR if it has one"
            )
        return ServerError(
            f"no server goes by {selector!r}; these are running:{_format_choices(servers)}"
        )


def now() -> float:
    """Reads the guards' clock, which is the same in every process of a host."""
    return time.monotonic()


def _format_choices(servers: list[RunningServer]) -> str:
    """Lists servers one to a line, adding the id where two have the same label."""
    labels = [server.label for server in servers]
    return "".join(
        f"\n  {label}" + (f" (--server {server.id})" if labels.count(label) > 1 else "")
        for server, label in zip(servers, labels, strict=True)
    )
