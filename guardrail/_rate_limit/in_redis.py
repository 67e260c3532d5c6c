"""Rate-limit buckets in Redis: the operations of rates.lua."""

from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple

from guardrail._rate_limit.check import Left, RateCheck, RateDecision
from guardrail._redis.script import Operation

# Another host may reset a key or refund to it, so a refusal is repeated for no longer than this.
_REMEMBERED_FOR = 0.25
_MOST_REMEMBERED = 4096


class Receipt(NamedTuple):
    """What a refund needs: what was spent, and when by Redis's clock."""

    check: RateCheck
    spent_at: float


Spent = tuple[RateDecision, Receipt | None]


class _Refused(NamedTuple):
    decision: RateDecision
    at: float  # on the guard's clock
    forget_at: float
    is_repeated: bool


class RedisRates:
    """`clock` is the guard's, if it has one of its own. Otherwise Redis's clock counts."""

    def __init__(self, clock: Callable[[], float] | None = None) -> None:
        self._clock = clock
        self._refused: dict[object, _Refused] = {}

    def spend(self, check: RateCheck, may_wait: bool, is_charge: bool) -> Operation[Spent]:
        def read(reply: Any) -> Spent:
            is_allowed, delay, number, remaining, resets_in, now = reply
            limit = check.claims[number - 1].limit
            if not is_allowed:
                self._remember(check, decision := RateDecision(False, limit, 0, float(resets_in)))
                return decision, None
            left = max(0, int(remaining))
            decision = RateDecision(True, limit, left, float(resets_in), float(delay))
            return decision, Receipt(check, float(now))

        return self._operation("charge" if is_charge else "spend", check, read, may_wait)

    def known_refusal(self, check: RateCheck) -> RateDecision | None:
        """For a client that Redis has just refused twice, so that a flood costs Redis little."""
        known = self._refused.get(_identity(check)) if self._refused else None
        if not (known and known.is_repeated and monotonic() < known.forget_at):
            return None
        left = known.decision.resets_in - ((self._clock or monotonic)() - known.at)
        return known.decision._replace(resets_in=left) if left > 0 else None

    def refund(self, receipt: Receipt) -> Operation[None]:
        return self._operation("refund", receipt.check, self._forget, spent_at=receipt.spent_at)

    def reset(self, check: RateCheck) -> Operation[None]:
        return self._operation("reset", check, self._forget)

    def left(self, check: RateCheck) -> Operation[list[Left]]:
        def read(reply: Any) -> list[Left]:
            return [(int(float(left)), float(resets_in)) for left, resets_in in reply]

        return self._operation("left", check, read)

    def _operation(
        self,
        action: str,
        check: RateCheck,
        read: Callable[[Any], Any],
        may_wait: bool = False,
        spent_at: float = 0.0,
    ) -> Operation[Any]:
        claims, keys = [], []
        for claim in check.claims:
            algorithm = claim.limit.algorithm
            claims.append((algorithm.terms, claim.cost, algorithm.max_wait * may_wait))
            keys.append(("rate", f"{claim.limit.name}\0".encode() + claim.client))
        now = self._clock() if self._clock else False
        return Operation(["rates.apply", action, claims, now, spent_at], keys, read)

    def _remember(self, check: RateCheck, decision: RateDecision) -> None:
        # Under the first, refunds are common. Under the second, it depends on who may wait.
        if decision.limit.config.count_statuses or decision.limit.algorithm.max_wait:
            return
        if len(self._refused) >= _MOST_REMEMBERED:
            self._refused.clear()
        now, before = monotonic(), self._refused.get(identity := _identity(check))
        is_repeated = before is not None and now < before.forget_at + _REMEMBERED_FOR
        at = self._clock() if self._clock else now
        self._refused[identity] = _Refused(decision, at, now + _REMEMBERED_FOR, is_repeated)

    def _forget(self, reply: object) -> None:
        self._refused.clear()


def _identity(check: RateCheck) -> object:
    return tuple((claim.limit, claim.key, claim.cost) for claim in check.claims)
