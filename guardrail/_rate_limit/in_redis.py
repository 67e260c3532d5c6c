"""Rate-limit buckets in Redis: the operations of rates.lua."""

from collections.abc import Callable, Sequence
from itertools import repeat
from time import monotonic
from typing import Any, NamedTuple

from guardrail._config.values import Clock
from guardrail._rate_limit.sightings import Seen, Sighting
from guardrail._rate_limit.spending import Claim, Decision, Left
from guardrail._redis.script import Operation

# Another host may reset a key or refund to it, so a refusal is repeated for no longer than this.
_REMEMBERED_FOR = 0.25
_MOST_REMEMBERED = 4096


class Spent(NamedTuple):
    """Redis's reply to a request's claims."""

    decision: Decision
    at: float  # by Redis's clock, which a refund needs
    sightings: list[Sighting]  # one for each claim


class _Refused(NamedTuple):
    decision: Decision
    at: float  # on the guard's clock
    forget_at: float
    is_repeated: bool


class RedisRates:
    """One worker's operations on the buckets, and the refusals that it remembers."""

    def __init__(self, clock: Clock | None = None) -> None:
        """`clock` is the guard's, if it has one of its own. Otherwise Redis's clock counts."""
        self._clock = clock
        self._refused: dict[object, _Refused] = {}

    def spend(
        self, claims: Sequence[Claim], seen: Sequence[Seen], may_wait: bool, is_charge: bool
    ) -> Operation[Spent]:
        def read(reply: Any) -> Spent:
            is_allowed, delay, number, remaining, resets_in, now, *buckets = reply
            left = max(0, int(remaining))
            decision = Decision(is_allowed, number - 1, left, float(resets_in), float(delay))
            if not is_allowed:
                self._remember(claims, decision)
            return Spent(decision, float(now), [*map(Sighting._make, buckets)])

        return self._operation("charge" if is_charge else "spend", claims, read, seen, may_wait)

    def known_refusal(self, claims: Sequence[Claim]) -> Decision | None:
        """Returns the refusal that Redis has just made twice, so that a flood costs it little."""
        known = self._refused.get(_identity(claims)) if self._refused else None
        if not (known and known.is_repeated and monotonic() < known.forget_at):
            return None
        left = known.decision.resets_in - ((self._clock or monotonic)() - known.at)
        return known.decision._replace(resets_in=left) if left > 0 else None

    def refund(self, claims: Sequence[Claim], spent_at: float) -> Operation[None]:
        return self._operation("refund", claims, self._forget, spent_at=spent_at)

    def reset(self, claims: Sequence[Claim]) -> Operation[None]:
        return self._operation("reset", claims, self._forget)

    def left(self, claims: Sequence[Claim], seen: Sequence[Seen] = ()) -> Operation[list[Left]]:
        def read(reply: Any) -> list[Left]:
            return [(int(float(left)), float(resets_in)) for left, resets_in in reply]

        return self._operation("left", claims, read, seen)

    def _operation(
        self,
        action: str,
        claims: Sequence[Claim],
        read: Callable[[Any], Any],
        seen: Sequence[Seen] = (),
        may_wait: bool = False,
        spent_at: float = 0.0,
    ) -> Operation[Any]:
        terms, keys = [], []
        for claim, last_seen in zip(claims, seen or repeat(False), strict=False):
            algorithm = claim.rate.algorithm
            max_wait = algorithm.max_wait if may_wait else 0.0
            terms.append((algorithm.terms, claim.cost, max_wait, last_seen))
            keys.append(("rate", f"{claim.rate.name}\0".encode() + claim.client))
        now = self._clock() if self._clock else False
        return Operation(
            ["rates.apply", action, terms, now, spent_at], keys, read, action != "left"
        )

    def _remember(self, claims: Sequence[Claim], decision: Decision) -> None:
        rate = claims[decision.deciding].rate
        # Under the first, refunds are common. Under the second, it depends on who may wait.
        if rate.config.count_statuses or rate.algorithm.max_wait:
            return
        if len(self._refused) >= _MOST_REMEMBERED:
            self._refused.clear()
        now, before = monotonic(), self._refused.get(identity := _identity(claims))
        is_repeated = before is not None and now < before.forget_at + _REMEMBERED_FOR
        at = self._clock() if self._clock else now
        self._refused[identity] = _Refused(decision, at, now + _REMEMBERED_FOR, is_repeated)

    def _forget(self, reply: object) -> None:
        self._refused.clear()


def _identity(claims: Sequence[Claim]) -> object:
    return tuple((claim.rate, claim.key, claim.cost) for claim in claims)
