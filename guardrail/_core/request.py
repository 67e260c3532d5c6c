"""A request as gates see it, whichever protocol it came by."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from guardrail._core.response import Recorder, Response
from guardrail._introspection import is_on_an_event_loop

CLIENT_TIMEOUT = 10.0  # seconds, where `client_timeout` does not say
SAFE_METHODS = ("GET", "HEAD", "OPTIONS")  # such a request is of no use without its client


class QueueWait(NamedTuple):
    """How long a request waited before it reached the guard, and whether its client is there."""

    seconds: float
    left_after: float | None = None  # if the client has gone, how long it had waited by then
    trusted: bool = True  # False for a header, which a client can forge and a clock can skew
    needs_next: bool = False  # the signal must see the next request too, to keep count


class CutOff(ConnectionAbortedError):
    """What the app gets when it goes on reading from a stalled client, or writing to one."""

    def __init__(self) -> None:
        super().__init__("the client stalled, and guardrail has cut it off")


class Transfer:
    """A request's waits for its client. The adapter records them while it `is_watched`."""

    is_watched = False
    sending_since: float | None = None
    receiving_since: float | None = None
    pending: float = 0  # the size of that read or write, if it is known
    waited: float = 0.0  # in reads that have ended
    moved: float = 0  # bytes
    is_cut = False  # the adapter then treats the client as gone

    def stall_timeout(self) -> float | None:
        """Returns the seconds for which the client may stall, if there is a limit."""
        raise NotImplementedError

    def descriptor(self) -> int | None:
        """Returns the descriptor of the connection, if it is open, visible and its alone."""
        raise NotImplementedError

    def cut(self) -> None:
        """Records that the client is being cut off."""
        raise NotImplementedError


class Request:
    """A request, an outgoing call or a use of a named limit. By default it has no client."""

    raw: Any = None  # the ASGI scope or the WSGI environ
    method = path = ""
    has_client = False
    blocks_a_thread = False  # while it waits
    answer: Callable[[], Response | None] | None = None  # if that gives one, the app does not run
    made_for: "Request | None" = None  # of an outgoing call: the request whose handler makes it
    # What the app's own code has passed to a named limit, in place of the limit's settings.
    key: object = None
    plan: object = None
    cost: int | None = None
    looks_up = False  # it only reads or resets that key's counts

    def header(self, name: str) -> str | None:
        """Returns a header's lines, joined by commas. `name` is in lower case."""
        return None

    def header_lines(self, name: str) -> Sequence[str]:
        """Returns what an app may read under that name: frameworks take the first or the last."""
        return ()

    def headers(self) -> Sequence[tuple[str, str]]:
        """Returns all headers, spelt as the app gets them."""
        return ()

    def target(self) -> Hashable:
        """Returns its scheme, path and query, with nothing decoded that the server has not."""
        return None

    def record_response(self, recorder: Recorder) -> None:
        """Lets the recorder hear of its response."""

    def peer(self) -> str | None:
        """Returns the client's address, as the server gives it."""
        return None

    def connected_peer(self) -> str | None:
        """Returns the address at the other end of the connection, whatever the server says."""
        return None

    def client_address(self) -> str | None:
        """Returns the address that `per="client"` counts, behind trusted proxies too."""
        return None

    def time_left(self) -> float | None:
        """Returns the seconds until its client stops waiting, if that is known."""
        return None

    def earlier_permits(self) -> Sequence[Any]:
        """For a use of a named limit, returns the permits that its request has already."""
        return ()

    def note_work(self, dependency: str | None = None) -> None:
        """Records that its handler works: it calls that dependency, or the fallback for it."""

    def account(self) -> int:
        """Returns a number for the host and the credential of an outgoing HTTP call, or else 0."""
        return 0

    def queue_wait(self) -> QueueWait | None:
        """Returns how long it waited before the guard, if that can be seen. It never raises."""
        return None

    def has_left(self) -> bool:
        """Returns whether the client has surely gone. It never raises."""
        return False

    def may_wait(self) -> bool:
        """Returns False if waiting would stop everything else, as blocking an event loop does."""
        return not (self.blocks_a_thread and is_on_an_event_loop())

    def watch_transfer(self) -> Transfer | None:
        """Starts recording the waits for the client, and returns that record if there is one."""
        return None
