"""What a permit needs from its adapter: a view of the request, and steps taken for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from guardrail._cap.stalls import Transfer
from guardrail._core.queue import Waiter
from guardrail._overload.signals.wait import QueueWait
from guardrail._redis.connection import RedisConnection
from guardrail._redis.script import Operation


class Request(Protocol):
    """A request, or an outgoing call, as admission sees it."""

    blocks_a_thread: bool  # while it waits
    has_client: bool  # an outgoing call has none
    transfer: "Transfer | None"  # if its route cuts stalled clients off

    def target(self) -> tuple[str, str]:
        """Its method and its path."""

    def header(self, name: str) -> str | None:
        """A header's value. `name` is in lower case. Repeated headers are joined by commas."""

    def header_lines(self, name: str) -> Sequence[str]:
        """What an app may read under that name: frameworks take the first line, or the last."""

    def peer(self) -> str | None:
        """The client's address, as the server gives it."""

    def connected_peer(self) -> str | None:
        """The address at the other end of the connection, even if the server gives another."""

    def wait(self) -> QueueWait | None:
        """How long it waited before it reached the guard, if that can be seen. It never raises."""

    def has_left(self) -> bool:
        """Whether its client has surely gone. It never raises."""

    def may_wait(self) -> bool:
        """False if waiting would stop everything else, as on the last free worker."""


@dataclass(slots=True)
class Pause:
    """Wait that long, or until the waiter is woken. Set its `wake` before reading `granted`."""

    seconds: float
    waiter: Waiter | None = None
    outlasts_client: bool = False  # if the client leaves, tell the permit, and let it decide
    must_end: bool = False  # set by the adapter: waiting on could lose part of the request's body


@dataclass(slots=True)
class CallFunctions:
    """Call the user's functions with the request. An exception stands in for a result."""

    functions: Sequence[Callable[[Any], object]]
    results: Sequence[object] = ()

    def by_id(self) -> dict[int, object]:
        return dict(zip(map(id, self.functions), self.results, strict=True))


@dataclass(slots=True)
class RunBlocking:
    """Run a function that does I/O, off any event loop."""

    function: Callable[[], object]


class AskRedis:
    """Run operations in Redis. They never raise: each gets a result or an error."""

    __slots__ = ("connection", "operations")

    def __init__(self, connection: RedisConnection, *operations: Operation[Any]) -> None:
        self.connection, self.operations = connection, operations


Job = CallFunctions | RunBlocking | AskRedis
Step = Pause | Job
