"""A named limit, as the app's own code uses it. Each use yields the steps that it needs taken."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from guardrail._admission.state import GuardState
from guardrail._clients.keys import (
    Function,
    KeyResolver,
    Results,
    given_key,
    is_a_name,
    keys_to_look_up,
)
from guardrail._config.errors import shown
from guardrail._core.current import Current, noted
from guardrail._core.refusal import LimitRefused
from guardrail._core.waits import CallFunctions, RunBlocking, Step
from guardrail._routing.modes import NAMED, BoundRule
from guardrail._shared.table import TableFull

T = TypeVar("T")
Steps: TypeAlias = Generator[Step, None, T]


@dataclass(frozen=True, slots=True)
class Usage:
    """What a key has left. `limit` and `remaining` are None where there is no limit."""

    limit: int | None
    remaining: int | None
    resets_in: float  # seconds until it has more; 0 for a cap, and if nothing is spent


NO_LIMIT = Usage(None, None, 0.0)


class NamedLimit:
    """What named rate limits and named caps have in common: finding the key, and refusing."""

    _who: KeyResolver
    _per: object

    def __init__(self, budget: BoundRule, state: GuardState) -> None:
        self.name, self.state = budget.key.removeprefix(NAMED), state
        self.config_version, self._mode = state.config_version, budget.mode

    def _keys(
        self, key: object, request: Current | None, *more: Function | None, looks_up: bool = False
    ) -> Steps[tuple[Sequence[bytes], Results]]:
        """No keys if the request is exempt. `more` are further functions to call.

        A request that only `looks_up` a key may be an operator's, whose exemption is not the key's.
        """
        who, results = self._who, {}
        if request:
            may_be_exempt = who.has_exemptions and not (looks_up and key is not None)
            exempt = who.exempt_function if may_be_exempt else None
            wanted = exempt, who.per_function if key is None else None, *more
            if functions := [each for each in wanted if each]:
                yield (step := CallFunctions(functions))
                results = step.by_id()
            if may_be_exempt and who.is_exempt(request, results):
                return (), results
        if key is not None or self._per == "all":
            if not is_a_name(key):
                raise TypeError(f"{shown(key)} cannot be a key; pass text, a number or an id")
            keys = keys_to_look_up(self._per, key) if looks_up else [given_key(self._per, key)]
            return keys, results
        if request is None:
            raise ValueError(f"outside a request the limit {self.name!r} needs a key; pass one")
        return who.keys(request, results), results

    def _refuse(self, refused: LimitRefused, key: object, request: Current | None) -> None:
        is_a_header = str(self._per).startswith("header:")
        refused.key = None if is_a_header else key
        if self._mode == "enforce":
            raise noted(refused)
        if request:
            request.permit.report_named_refusal(refused, is_shadow=True)


def under_lock(state: GuardState, function: Callable[[float], T]) -> Steps[T]:
    while True:
        try:
            with state.store.lock:
                return function(state.clock())
        except TableFull as full:
            yield RunBlocking(full.grow)
