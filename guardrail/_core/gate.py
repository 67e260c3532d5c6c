"""A gate: one configured policy, which a request must pass. A route is a row of them.

A gate overrides only the hooks that it needs, and a route calls no others. Hooks run under the
route's lock unless they say otherwise, so they do no I/O and call no user's code: such work is a
`Wait`, or goes into the store's `deferred`. What a gate holds for one request goes into
`permit.tokens`, usually with the gate itself as the key. A hook that raises is logged once and
skipped, and every other gate still holds.
"""

from collections.abc import Callable, Container
from typing import Any, NamedTuple, TypeAlias

from guardrail._config.values import Clock
from guardrail._core.refusal import Cause, Refusal
from guardrail._core.request import Request
from guardrail._core.response import Response
from guardrail._core.waits import Pause, Wait
from guardrail._redis.script import Operation


class Unlocked(NamedTuple):
    """A quick function to call with no lock held, after which the gate is asked again."""

    function: Callable[[], object]


Verdict: TypeAlias = Refusal | Wait | Unlocked | None
NO_STATUS = 0  # of a response that has not started. It earns no refund


class Passage:
    """What gates know of one request's way through its route. `Permit` keeps it up to date."""

    request: Request
    clock: Clock
    tokens: dict[object, Any]
    arrived: float
    waited: float | None = None  # seconds in the server's queue, if read; `admit` adds its own
    queued = 0.0  # seconds that it is known to have waited for a worker or a thread
    held = 0.0  # and under the adaptive limit, in place of a wait inside the app
    is_isolated = False  # its route has a cap of its own, so the adaptive limit passes it by
    is_spared = False  # from shedding: in shadow mode, its wait would not have been
    is_shed = False  # it is refused for having waited too long
    keeps_spent = False  # it is refused, but a stand-in serves it
    is_impatient = False  # its client has set a short deadline, so its leaving shows no harm
    is_cut_short = False  # by that deadline, so its latency is not the route's
    level: int | None = None  # its priority, where a function has given it one
    started: float | None = None  # moved on by `paused_for`
    paused_for = 0.0  # the time spent waiting for the client's upload
    pause: Pause | None = None  # its latest, until it starts
    status = NO_STATUS
    is_released: bool
    outcome: int | None
    latency: float | None = None
    marked: int | None  # the outcome that its handler has asked for
    # The adapter sets these two, which decide whether an error is the route's failure.
    client_left: bool
    is_complete = False


class Gate:
    """The base of all gates. Its hooks are listed in the order in which a request meets them."""

    policy = ""  # its name in a snapshot's `enforced` and `in_shadow`, if it has one there
    is_shared = False  # it writes what other workers write too, and so needs the lock between them
    unused_hooks: Container[str] = ()  # those that its class has, but its settings do not need

    def prepare(self, permit: Passage, now: float) -> Verdict:
        """Reads what it needs of the request, with no lock held and before any gate is entered."""
        return None

    def enter(self, permit: Passage, now: float) -> Verdict:
        """Returns None to let the request pass. It is called again after a wait of its own."""
        return None

    def peek(self, permit: Passage, now: float) -> Refusal | None:
        """Returns the refusal that `enter` would make at once, if any. It takes nothing."""
        return None

    def ask_ahead(self, permit: Passage, now: float) -> list[Operation[Any]]:
        """Returns what `enter` would ask of Redis, to share the round trip of the gate before."""
        return []

    def waits(self, permit: Passage, now: float) -> None:
        """Records that the request does not start yet, as some gate makes it wait.

        If that is a pause, it is the permit's `pause`, and may be shortened.
        """

    def recheck(self, permit: Passage, now: float) -> Refusal | None:
        """May yet refuse a request that has passed this gate, and then waited at a later one."""
        return None

    def cause(self, permit: Passage) -> Cause:
        """Returns the rule and the limit behind the refusal that it has just made."""
        return Cause()

    def undo(self, permit: Passage, now: float) -> None:
        """Gives back all that it holds for a request that will not run, which may be nothing."""

    def answered(self, permit: Passage, now: float) -> None:
        """Records that a request which has passed it gets another's response, and never runs."""

    def paused(self, permit: Passage, now: float) -> None:
        """Records that the app waits for the client's upload."""

    def resumed(self, permit: Passage, now: float) -> None:
        """Records that this wait is over."""

    def refund(self, permit: Passage, status: int | None) -> Operation[None] | None:
        """Gives back what `status` does not count, or for None all. Returns Redis's part."""
        return None

    def decided(self, permit: Passage, now: float) -> None:
        """Records the permit's outcome and latency. It is called once for a request that ran."""

    def responded(self, permit: Passage, now: float) -> None:
        """Records that the response has started, with the permit's status."""

    def stand_in(self, permit: Passage, status: int, reason: str) -> Response | None:
        """Returns what to send in place of an error, or of a refusal for the server's sake."""
        return None

    def first_chunk(self, permit: Passage, latency: float | None) -> None:
        """Records how long the client waited for a body, or None if none came. No lock is held."""

    def broke_off(self, permit: Passage, now: float) -> None:
        """Records that a response which began as a success now has the permit's outcome."""

    def left(self, permit: Passage, now: float) -> None:
        """Gives back what it holds for a request that has run."""
