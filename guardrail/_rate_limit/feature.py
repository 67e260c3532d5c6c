"""One worker's rate limits, and the gates that count against them."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

from guardrail._clients.figures import open_status, retire_statuses, status_name
from guardrail._clients.keys import KeySources
from guardrail._clients.tables import ClientTables
from guardrail._config.owner import Owner
from guardrail._config.values import Clock, Mode
from guardrail._core.context import Feature, GuardContext
from guardrail._core.gate import Gate
from guardrail._core.refusal import Refusals
from guardrail._rate_limit.claims import BoundLimit
from guardrail._rate_limit.gate import RateGate, Use
from guardrail._rate_limit.in_redis import RedisRates
from guardrail._rate_limit.lookups import LookupGate
from guardrail._rate_limit.rates import bind_rates
from guardrail._rate_limit.redis_gate import RedisRateGate
from guardrail._rate_limit.settings import RateLimit
from guardrail._rate_limit.sightings import Sightings
from guardrail._rate_limit.undecided import Undecided

OwnedLimits = tuple[Owner, tuple[RateLimit, ...]]


class RateLimits(Feature):
    """Binds each rule's limits once, however many routes they cover."""

    def __init__(
        self,
        context: GuardContext,
        tables: ClientTables,
        in_redis: RedisRates | None,
        own_clock: Clock | None,
    ) -> None:
        self._context, self._tables = context, tables
        self._in_redis, self._own_clock = in_redis, own_clock
        # With the settings themselves, so that no id in a key is used again.
        self._bound: dict[object, tuple[list[BoundLimit], object]] = {}

    def configure(self, owned: Iterable[OwnedLimits], sources: KeySources) -> None:
        """Adopts new rules. Gates must then be made anew."""
        self._bound, self._sources = {}, sources
        names = {_status_name(owner, own, each) for owner, own in owned for each in own}
        retire_statuses(self._context.store, but=names, of_caps=False)

    def gate(
        self,
        owned: Iterable[OwnedLimits],
        mode: Mode,
        refusals: Refusals,
        named_by: Mapping[str, str],
        look_ahead: Sequence[Gate] = (),
        use: Use = "rule",
    ) -> RateGate | None:
        """Returns the gate of those limits that are in that mode, if there are any."""
        limits = self.bound(owned, mode)
        if not limits:
            return None
        rates = [rate for each in limits for rate in each.first_plan]  # all plans have these names
        by_status = [rate for rate in rates if rate.config.count_statuses]
        undecided = None
        if by_status and (use == "rule" or (use == "spend" and mode == "enforce")):
            undecided = Undecided(self._tables, by_status, self._context.store.deferred.append)
        arguments = self._context, limits, refusals, named_by, use, undecided
        redis = self._context.redis
        seen = Sightings(self._tables, rates) if redis else None
        if use in ("usage", "reset"):
            return LookupGate(
                *arguments, rates=self._in_redis, sightings=seen, resets=use == "reset"
            )
        if redis and self._in_redis and seen:
            if undecided or any(x.config.max_wait for x in limits):  # a cap may be free by its turn
                look_ahead = ()
            return RedisRateGate(
                *arguments, redis=redis, rates=self._in_redis, sightings=seen, look_ahead=look_ahead
            )
        return RateGate(*arguments)

    def bound(self, owned: Iterable[OwnedLimits], mode: Mode) -> list[BoundLimit]:
        return [each for owner, own in owned if own for each in self._bind(owner, own, mode)]

    def _bind(self, owner: Owner, limits: tuple[RateLimit, ...], mode: Mode) -> list[BoundLimit]:
        if found := self._bound.get(key := (owner, id(limits), mode)):
            return found[0]
        bound = []
        for config, plans in bind_rates(owner, limits, mode, self._tables, self._own_clock):
            name = _status_name(owner, limits, config)
            status = open_status(self._context.store, name, mode == "shadow", is_a_cap=False)
            for rate in chain.from_iterable(plans.values()):
                rate.status = status
            bound.append(BoundLimit(config, plans, self._sources))
        self._bound[key] = bound, limits
        return bound


def _status_name(owner: Owner, limits: Sequence[RateLimit], limit: RateLimit) -> str:
    """Returns a name by what it allows. One on trial beside its enforced twin gets another."""
    enforced = [x for x in limits if (x.mode or owner.mode) == "enforce"]
    is_a_twin = limit not in enforced and any(x.describe() == limit.describe() for x in enforced)
    return status_name(owner.name, limit.describe() + (", on trial" if is_a_twin else ""))
