"""A cap's part that a cold route may use. It is a second cap on this server, in front of the whole.

So the whole keeps its size and its counts, for the routes and the servers that are warm.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from guardrail._cap.gate import KeyedGate, TotalGate
from guardrail._cap.limiter import NO_CAP, CapLimiter
from guardrail._core.gate import Passage, Verdict
from guardrail._shared.status import FleetRecord

RISING = "rising:"  # in front of the key of such a part


class Rise(NamedTuple):
    """The size of a cap's part over time."""

    limit: int
    share: Callable[[float], float]
    fleet: FleetRecord | None  # if the cap is for all servers

    def size(self, now: float) -> int:
        if (share := self.share(now)) >= 1:
            return NO_CAP
        servers = max(1, self.fleet.servers) if self.fleet else 1
        return max(1, int(self.limit * share / servers + 1e-9))

    def resize(self, limiter: CapLimiter, now: float) -> None:
        if (size := self.size(now)) != limiter.limit:
            limiter.limit = size
            limiter.refresh(now)


class RisingTotalGate(TotalGate):
    """Sizes its limiter whenever a request comes or goes, so it needs no timer."""

    policy = ""

    def __init__(self, *arguments: Any, rises: Mapping[CapLimiter, Rise], **keywords: Any) -> None:
        """`rises` are those of the latest rules, also for a request from before a reload."""
        super().__init__(*arguments, **keywords)
        self._rises = rises

    def enter(self, permit: Passage, now: float) -> Verdict:
        self._rises[self.limiter].resize(self.limiter, now)
        return super().enter(permit, now)

    def left(self, permit: Passage, now: float) -> None:
        if self.limiter.record.contended:
            self._rises[self.limiter].resize(self.limiter, now)
        super().left(permit, now)


class RisingKeyedGate(KeyedGate):
    """Counts only while the route is cold, as each key takes a row."""

    policy = ""

    def __init__(self, *arguments: Any, rise: Rise, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._rise = rise

    def prepare(self, permit: Passage, now: float) -> Verdict:
        return super().prepare(permit, now) if self._rise.share(now) < 1 else None

    def enter(self, permit: Passage, now: float) -> Verdict:
        self.limiter.limit = self._rise.size(now)
        return super().enter(permit, now)
