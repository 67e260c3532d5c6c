"""Rate-limit buckets in Redis: the operations of rates.lua."""

from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, NamedTuple

from guardrail._config.values import Clock
from guardrail._rate_limit.sightings import Seen, Sighting
from guardrail._rate_limit.spending import Claim, Decision, Left
from guardrail._rate_limit.undecided import DECIDED_WITHIN
from guardrail._redis.script import Operation

# Another host may reset a key or refund to it, so a refusal is repeated for no longer than this.
_REMEMBERED_FOR = 0.25
_MOST_REMEMBERED = 4096


class Spent(NamedTuple):
    """Redis's reply to a request's claims."""

    decision: Decision
    at: float  # by Redis's clock, which a refund needs
    sightings: list[Sighting]  # one for each claim
    waits: dict[Claim, float]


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
        self,
        claims: Sequence[Claim],
        seen: Sequence[Seen],
        may_wait: bool,
        is_charge: bool,
        will_be_decided: bool = False,
    ) -> Operation[Spent]:
        def read(reply: Any) -> Spent | None:
            if not reply:  # it was left out, as its keys may be another rate's
                return None
            is_allowed, delay, number, count, resets_in, now, *buckets = reply
            left, undecided = (max(0, int(count)), 0) if is_allowed else (0, int(count))
            times = float(resets_in), float(delay)
            decision = Decision(is_allowed, number - 1, left, *times, undecided)
            if not is_allowed:
                self._remember(claims, decision)
            waits = {claim: float(each[0]) for claim, each in zip(claims, buckets, strict=True)}
            return Spent(decision, float(now), [Sighting(*each[1:]) for each in buckets], waits)

        given = [
            (
                x.cost,
                x.rate.algorithm.max_wait if may_wait else 0.0,
                last_seen,
                _undecided_for(x, will_be_decided),
            )
            for x, last_seen in zip(claims, seen, strict=True)
        ]
        return self._operation("charge" if is_charge else "spend", claims, given, read)

    def known_refusal(self, claims: Sequence[Claim]) -> Decision | None:
        """Returns the refusal that Redis has just made twice, so that a flood costs it little."""
        known = self._refused.get(_identity(claims)) if self._refused else None
        if not (known and known.is_repeated and monotonic() < known.forget_at):
            return None
        left = known.decision.resets_in - ((self._clock or monotonic)() - known.at)
        return known.decision._replace(resets_in=left) if left > 0 else None

    def refund(
        self, free: Sequence[Claim], decided: Sequence[Claim], spent: Spent
    ) -> Operation[None]:
        """Gives back the `free` claims. Those that are `decided` may be among them."""
        claims = [*dict.fromkeys((*free, *decided))]
        given = [
            (x.cost if x in free else 0, spent.waits[x], False, _undecided_for(x, x in decided))
            for x in claims
        ]
        return self._operation("refund", claims, given, self._forget, spent.at)

    def reset(self, claims: Sequence[Claim]) -> Operation[None]:
        return self._operation("reset", claims, [(0,)] * len(claims), self._forget)

    def left(self, claims: Sequence[Claim], seen: Sequence[Seen] = ()) -> Operation[list[Left]]:
        def read(reply: Any) -> list[Left]:
            return [(int(float(left)), float(resets_in)) for left, resets_in in reply]

        given = [(0, 0, each) for each in seen or [False] * len(claims)]
        return self._operation("left", claims, given, read)

    def _operation(
        self,
        action: str,
        claims: Sequence[Claim],
        given: Sequence[tuple[object, ...]],
        read: Callable[[Any], Any],
        spent_at: float = 0.0,
    ) -> Operation[Any]:
        """`given` is what the script takes of each claim, after its limit's terms."""
        terms = [(x.rate.algorithm.terms, *each) for x, each in zip(claims, given, strict=True)]
        keys = [("rate", f"{x.rate.name_in_redis}\0".encode() + x.client) for x in claims]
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


def _undecided_for(claim: Claim, is_decided_later: bool) -> float:
    return DECIDED_WITHIN if is_decided_later and claim.rate.config.count_statuses else False


def _identity(claims: Sequence[Claim]) -> object:
    return tuple((claim.rate, claim.key, claim.cost) for claim in claims)
