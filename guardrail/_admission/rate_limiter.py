"""One route's rate limits: who is counted under each, and at what cost."""

from collections.abc import Iterator, Sequence
from typing import Any

from guardrail._admission.state import Ledger
from guardrail._admission.steps import Caller
from guardrail._policies.rate_limit.algorithms import Meter, SlidingWindow, TokenBucket
from guardrail._policies.rate_limit.check import Bill, Charge, Charges, Limit
from guardrail._routing.rulebook import Budget


def limits_of(budget: Budget, method: str, ledger: Ledger) -> Iterator[Limit]:
    names: set[str] = set()
    for config in budget.limits.rate_limit:
        per = config.per if isinstance(config.per, str) else "function"
        for count, period in config.rate:
            meter: Meter = SlidingWindow(count, period)
            if config.burst or config.max_wait:
                meter = TokenBucket(count, period, config.burst, config.max_wait)
            # The number is left out, so that changing it keeps what clients have spent.
            name = f"{type(meter).__name__} {period!r} {per} {budget.key}"
            while name in names:
                name += "+"
            names.add(name)
            yield Limit(name, config, meter, method, ledger)


class RateLimits:
    def __init__(self, limits: Sequence[Limit], ledger: Ledger) -> None:
        self._limits, self._clients, self._complain = limits, ledger.clients, ledger.reporter.once
        settings = [each for limit in limits for each in (limit.per, limit.cost)]
        self.functions = list({id(each): each for each in settings if callable(each)}.values())
        self._places = {id(function): place for place, function in enumerate(self.functions)}
        # A bill that depends on little is drawn up once: for everybody, or for each recent peer.
        self.fixed_bill: Bill | None = None
        self.bills_by_peer: dict[str | None, Bill] = {}
        self._needs_only_an_address = not self.functions and all(
            limit.per in ("all", "client") for limit in limits
        )
        if not self.functions and all(limit.per == "all" for limit in limits):
            self.fixed_bill = _bill([Charge(each, b"", self._cost(each, ())) for each in limits])

    def bill(self, caller: Caller, answers: Sequence[object] = ()) -> Bill:
        """`answers` are those of `functions`."""
        client, charges = None, []
        for limit in self._limits:
            who = None if limit.per == "client" else self._named(limit, caller, answers)
            if who is None:  # a missing name must not mean an unlimited one
                who = client = client or b"@" + self._clients.identify(caller)
            charges.append(Charge(limit, who, self._cost(limit, answers)))
        bill = _bill(charges)
        if self._needs_only_an_address:
            self._clients.remember(self.bills_by_peer, caller.peer(), bill)
        return bill

    def _named(self, limit: Limit, caller: Caller, answers: Sequence[object]) -> bytes | None:
        per = limit.per
        name: object
        if per == "all":
            return b""
        if isinstance(per, str):
            name = (caller.header(per.removeprefix("header:")) or "").strip()
        elif isinstance(name := answers[self._places[id(per)]], Exception):
            self._complain("a rate limit's per= function failed; counting by address", name)
            return None
        elif not _is_a_name(name):
            self._complain("a rate limit's per= function gave no name; counting by address", None)
            return None
        if not isinstance(name, bytes):
            name = b"" if name is None else str(name).encode(errors="backslashreplace")
        return b"=" + name if name else None

    def _cost(self, limit: Limit, answers: Sequence[object]) -> int:
        if isinstance(limit.cost, int):
            return limit.cost
        answer = answers[self._places[id(limit.cost)]]
        if isinstance(answer, int) and answer >= 0:
            return min(int(answer), limit.capacity + 1)
        error = answer if isinstance(answer, Exception) else None
        self._complain("a rate limit's cost= function gave no whole number; counting 1", error)
        return 1


def _bill(charges: Sequence[Charge]) -> Bill:
    return charges[0] if len(charges) == 1 else Charges(charges)


def _is_a_name(answer: object) -> bool:
    """An object that prints as its address in memory would be a new client every time."""
    if isinstance(answer, tuple | list):
        return all(map(_is_a_name, answer))
    kind: Any = type(answer)
    return kind.__str__ is not object.__str__ or kind.__repr__ is not object.__repr__
