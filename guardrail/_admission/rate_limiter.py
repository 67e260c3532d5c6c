"""One route's rate limits: who is counted under each, and at what cost."""

from collections.abc import Iterator, Sequence
from typing import Any

from guardrail._admission.header_keys import header_keys
from guardrail._admission.refusal import responses_for
from guardrail._admission.state import GuardState
from guardrail._admission.steps import Request
from guardrail._config.rate_limit import RateLimit
from guardrail._config.values import Mode
from guardrail._policies.rate_limit.algorithms import Algorithm, SlidingWindow, TokenBucket
from guardrail._policies.rate_limit.check import Claim, Limit, RateCheck
from guardrail._routing.modes import Budget
from guardrail._state.counters import RATE_LIMIT


class RateLimiter:
    """Makes the `RateCheck` of each request to one route."""

    def __init__(
        self, budgets: Sequence[Budget], mode: Mode, method: str, state: GuardState
    ) -> None:
        self._limits = limits = [each for b in budgets for each in _limits(b, mode, state)]
        self._clients, self._complain = state.clients, state.reporter.once
        self.responses = {
            limit: responses_for(method, limit.config.fallback)[RATE_LIMIT] for limit in limits
        }
        settings = [each for limit in limits for each in (limit.config.per, limit.config.cost)]
        self.functions = list({id(each): each for each in settings if callable(each)}.values())
        self._positions = {id(function): n for n, function in enumerate(self.functions)}
        self.same_for_all: RateCheck | None = None
        if not self.functions and all(limit.config.per == "all" for limit in limits):
            self.same_for_all = RateCheck([Claim(x, b"", self._cost(x, ())) for x in limits])

    def check_for(self, request: Request, results: Sequence[object] = ()) -> RateCheck | None:
        """`results` are those of `functions`. None if the request costs nothing."""
        address, claims = None, []
        for limit in self._limits:
            if not (cost := self._cost(limit, results)):
                continue
            names = () if limit.config.per == "client" else self._names(limit, request, results)
            if not names:  # a missing name must not mean an unlimited one
                names = address = address or [b"@" + self._clients.identify(request)]
            for name in names:
                claims.append(Claim(limit, name, cost))
        return RateCheck(claims) if claims else None

    def _names(self, limit: Limit, request: Request, results: Sequence[object]) -> Sequence[bytes]:
        """Who is counted, by a header or a function."""
        per = limit.config.per
        if per == "all":
            return [b""]
        if isinstance(per, str):
            name = per.removeprefix("header:")
            return [_encoded(key) for key in header_keys(name, request.header_lines(name))]
        try:
            if isinstance(result := results[self._positions[id(per)]], Exception):
                raise result
            if _is_a_name(result):
                return [] if result in (None, "", b"") else [_encoded(result)]
            self._complain("a rate limit's per= function gave no name; counting by address", None)
        except Exception as error:
            self._complain("a rate limit's per= function failed; counting by address", error)
        return []

    def _cost(self, limit: Limit, results: Sequence[object]) -> int:
        if isinstance(cost := limit.config.cost, int):
            return cost
        result = results[self._positions[id(cost)]]
        if isinstance(result, int) and result >= 0:
            return min(int(result), limit.algorithm.capacity + 1)
        error = result if isinstance(result, Exception) else None
        self._complain("a rate limit's cost= function gave no whole number; counting 1", error)
        return 1


def _limits(budget: Budget, mode: Mode, state: GuardState) -> Iterator[Limit]:
    names: set[str] = set()
    # The enforced are named first, so that one that is being tried never takes their counts.
    enforced = budget.rate_limits("enforce")
    tried = budget.rate_limits("shadow") if mode == "shadow" else []
    for number, config in enumerate([*enforced, *tried]):
        per = config.per if isinstance(config.per, str) else "function"
        for count, period in config.rate:
            algorithm = _algorithm(config, count, period)
            # Keys in Redis are made from this name, so it is part of a stored format. The number
            # is left out, so that changing it keeps what clients have spent.
            name = f"{type(algorithm).__name__} {period!r} {per} {budget.key}"
            while name in names:
                name += "+"
            names.add(name)
            if mode == "enforce" or number >= len(enforced):
                yield Limit(
                    name, config, algorithm, state.rate_tables.get(name, budget.name, period)
                )


def _algorithm(config: RateLimit, count: int, period: float) -> Algorithm:
    if config.burst or config.max_wait:
        return TokenBucket(count, period, config.burst, config.max_wait)
    return SlidingWindow(count, period)


def _encoded(name: object) -> bytes:
    return b"=" + (name if isinstance(name, bytes) else str(name).encode(errors="backslashreplace"))


def _is_a_name(result: object) -> bool:
    """An object that prints as its address in memory would be a new client every time."""
    if isinstance(result, tuple | list):
        return all(map(_is_a_name, result))
    kind: Any = type(result)
    return kind.__str__ is not object.__str__ or kind.__repr__ is not object.__repr__
