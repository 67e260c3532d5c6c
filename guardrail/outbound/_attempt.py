"""One try at a dependency: a permit, and what an exception says about the dependency's health."""

from collections.abc import Callable
from typing import Any, Self

from guardrail._breaker.circuit import NOT_A_PROBE
from guardrail._cap.stalls import Transfer
from guardrail._core.counters import FAILURE, IGNORED, SUCCESS
from guardrail._core.permit import Permit
from guardrail._core.refusal import Refused
from guardrail._core.route import Route
from guardrail._introspection import is_on_an_event_loop
from guardrail._shadow.gate import ShadowedPermit


class Attempt:
    """The `Request` of an outgoing call, and the holder of its permit.

    As a context manager it releases the permit, unless something that outlasts it has `kept` it.
    """

    has_client = False
    transfer: Transfer | None = None

    def __init__(
        self, route: Route, outcome_of: Callable[[Exception], int], blocks_a_thread: bool
    ) -> None:
        self.permit = (ShadowedPermit if route.shadow else Permit)(route)
        self._outcome_of = outcome_of
        self.blocks_a_thread = blocks_a_thread
        self.kept = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if not self.kept:
            self.release()

    def target(self) -> tuple[str, str]:
        return "", ""

    def header(self, name: str) -> None:
        return None

    def peer(self) -> None:
        return None

    def header_lines(self, name: str) -> list[str]:
        return []

    def connected_peer(self) -> None:
        return None

    def wait(self) -> None:
        return None

    def has_left(self) -> bool:
        return False

    def may_wait(self) -> bool:
        """Blocking an event loop would stop the very tasks that hold the slots."""
        return not (self.blocks_a_thread and is_on_an_event_loop())

    def probe_round(self) -> int | None:
        """The breaker's generation, if this attempt is a probe."""
        ticket = self.permit.ticket
        return ticket[0] if ticket and ticket[1] != NOT_A_PROBE else None

    def raised(self, error: BaseException) -> bool:
        """Reports it, and says whether it is a failure. Cancellation reports nothing."""
        if not isinstance(error, Exception):
            return False
        outcome = self._judge(error)
        self.permit.record(outcome)
        return outcome == FAILURE

    def release(self) -> None:
        """Releases the permit. The collector may be the caller, and so the store's lock be held."""
        if not self.permit.is_released:
            self.permit.route.state.store.call_when_unlocked(self.permit.release)

    def _judge(self, error: Exception) -> int:
        outcome = IGNORED if isinstance(error, Refused) else self._outcome_of(error)
        if outcome != IGNORED and isinstance(error, ExceptionGroup):
            outcomes = set(map(self._judge, error.exceptions))
            return next(each for each in (FAILURE, IGNORED, SUCCESS) if each in outcomes)
        return outcome
