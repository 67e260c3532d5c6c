"""The gate behind a named cap's `usage`, which takes no slot."""

from guardrail._cap.gate import CapGate
from guardrail._cap.leases import ClusterCap, Leases
from guardrail._clients.figures import Usage
from guardrail._core.context import Redis
from guardrail._core.gate import Gate, Passage, Verdict
from guardrail._core.waits import AskRedis


class UsageGate(Gate):
    """Leaves a cap's `Usage` among the permit's tokens."""

    is_shared = True

    def __init__(self, own: CapGate, in_redis: tuple[Redis, Leases, ClusterCap] | None) -> None:
        self._own, self._in_redis = own, in_redis

    def prepare(self, permit: Passage, now: float) -> Verdict:
        return self._own.prepare(permit, now)

    def enter(self, permit: Passage, now: float) -> Verdict:
        if not (keys := self._own.keys(permit)):
            return None
        if self._in_redis and self not in permit.tokens and self._in_redis[0].is_usable():
            redis, leases, cap = self._in_redis
            permit.tokens[self] = [leases.count(cap, key) for key in keys]
            return AskRedis(redis.connection, *permit.tokens[self])
        counts = [each.result or 0 for each in permit.tokens.get(self, ()) if not each.error]
        held, limit = (
            max(counts) if counts else self._own.held(permit, now),
            self._own.cap.config.limit,
        )
        permit.tokens[Usage] = Usage(limit, max(0, limit - held), 0.0)
        return None
