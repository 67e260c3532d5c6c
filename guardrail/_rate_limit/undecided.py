"""Requests that have spent under `count_statuses`, and whose statuses are not known yet.

One that is over the limit waits for them, since they may be given back. rates.lua counts them too.
"""

from collections.abc import Iterable, Sequence

from guardrail._clients.tables import ClientTables
from guardrail._core.gate import Passage
from guardrail._core.pools import ThreadLimiter
from guardrail._core.queue import Defer
from guardrail._core.request import CLIENT_TIMEOUT
from guardrail._rate_limit.rates import BoundRate
from guardrail._rate_limit.spending import Claim, Spending
from guardrail._shared.bucket import CLEAR_AT, USED
from guardrail._shared.table import TableFull

# Seconds that a request waits at most, and counts as undecided: its worker may have been killed.
DECIDED_WITHIN = CLIENT_TIMEOUT / 2
_COME_BACK_IN = 1.0  # for one that cannot wait
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 0.2  # other workers and servers wake nobody


class Undecided:
    """A table for each such rate, which workers share. Use it under the store's lock."""

    def __init__(self, tables: ClientTables, rates: Sequence[BoundRate], defer: Defer) -> None:
        """Call it with no lock held."""
        self._tables = {rate.name: tables.get(f"Undecided {rate.name}", None) for rate in rates}
        self._defer = defer

    def add(self, claims: Iterable[Claim], now: float) -> None:
        for claim in claims:
            if table := self._tables.get(claim.rate.name):
                count = self.count(claim, now)
                try:
                    row = table.find(claim.key, table.buckets) or table.add(claim.key, now)
                    row[USED], row[CLEAR_AT] = count + 1, now + DECIDED_WITHIN
                except TableFull as full:
                    self._defer(full.grow)

    def decide(self, claims: Iterable[Claim]) -> None:
        for claim in claims:
            table = self._tables.get(claim.rate.name)
            if table and (row := table.find(claim.key, table.buckets)):
                row[USED] = max(0.0, row[USED] - 1)

    def count(self, claim: Claim, now: float) -> int:
        table = self._tables.get(claim.rate.name)
        row = table.find(claim.key, table.buckets) if table else None
        return int(row[USED]) if row and now < row[CLEAR_AT] else 0


def seconds_to_wait(
    permit: Passage, spending: Spending, undecided: int, threads: ThreadLimiter
) -> float:
    """Returns how long a refused request should wait before it asks again, or 0."""
    request, key = permit.request, spending.deciding.key
    earlier = filter(None, (each.tokens.get(Spending) for each in request.earlier_permits()))
    own = sum(claim.key == key for each in earlier for claim in each.claims)
    if undecided <= own or spending.waited >= DECIDED_WITHIN:
        return 0.0
    # The undecided may need a thread themselves, and other clients do.
    if not request.may_wait() or (request.blocks_a_thread and threads.busy() >= threads.size()):
        spending.over_by = min(spending.over_by, _COME_BACK_IN)
        return 0.0
    spending.waited += (seconds := min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, spending.waited / 4)))
    return seconds
