"""What a server has last seen of the buckets in Redis, so that it can restore any that Redis drops.

Its own counts would not do: they lack other servers' requests and resets, and include the requests
that it admitted while Redis was away. rates.lua does the restoring.
"""

from collections.abc import Sequence
from typing import NamedTuple

from guardrail._clients.tables import ClientTables
from guardrail._rate_limit.rates import BoundRate
from guardrail._rate_limit.spending import Claim
from guardrail._shared.bucket import CLEAR_AT, NEWEST, NEXT_EXPIRY, SLICE_ENDS, USED, Bucket
from guardrail._shared.table import BucketTable

_BORN, _FIRST = SLICE_ENDS, NEWEST  # the places that a sighting takes in a bucket
# A bucket that is clear within this many seconds may have expired in Redis, which is no loss.
_MARGIN = 1.0

Seen = dict[str, float] | bool  # as the script takes it; False for nothing


class Sighting(NamedTuple):
    """One bucket, as a reply describes it. Times are seconds from then."""

    was_dropped: bool  # and has just been restored
    born: float
    used: float
    clear_in: float
    first_in: float  # until the `first` of what is used is free
    first: float


class Sightings:
    """A table for each rate, which the server's workers share. Use it under the store's lock."""

    def __init__(self, tables: ClientTables, rates: Sequence[BoundRate]) -> None:
        """Call it with no lock held."""
        self._all_tables = tables
        self._tables: dict[str, BucketTable] = {
            rate.name: tables.get(f"Seen {rate.name}", None) for rate in rates
        }

    def of(self, claim: Claim, now: float) -> Seen:
        row = self._find(claim)
        if row is None or row[CLEAR_AT] < now + _MARGIN:
            return False
        first = min(row[_FIRST], row[USED])
        is_free = row[NEXT_EXPIRY] <= now
        return {
            "born": row[_BORN],
            "used": row[USED] - first if is_free else row[USED],
            "clear_in": row[CLEAR_AT] - now,
            "first": 0 if is_free else first,
            "first_in": row[NEXT_EXPIRY] - now,
        }

    def record(self, claims: Sequence[Claim], sightings: Sequence[Sighting], now: float) -> None:
        """Raises `TableFull`."""
        for claim, seen in zip(claims, sightings, strict=False):
            row = self._find(claim)
            if row is None and seen.used and seen.clear_in > _MARGIN:
                row = self._tables[claim.rate.name].add(claim.key, now)
            if row is not None:
                row[_BORN], row[USED], row[_FIRST] = seen.born, seen.used, seen.first
                row[CLEAR_AT], row[NEXT_EXPIRY] = now + seen.clear_in, now + seen.first_in

    def report_drops(self, claims: Sequence[Claim], sightings: Sequence[Sighting]) -> None:
        pairs = zip(claims, sightings, strict=False)
        for rule in {claim.rate.rule for claim, seen in pairs if seen.was_dropped}:
            self._all_tables.note_dropped(rule, "redis")

    def refund(self, claim: Claim) -> None:
        if (row := self._find(claim)) is not None:
            row[USED] = max(0.0, row[USED] - claim.cost)

    def forget(self, claim: Claim) -> None:
        if (row := self._find(claim)) is not None:
            row[USED] = 0.0

    def _find(self, claim: Claim) -> "Bucket | None":
        table = self._tables[claim.rate.name]
        return table.find(claim.key, table.buckets)
