"""What a request owes its rate limits, and paying all of it or none. Use it under the lock."""

from collections.abc import Container, Sequence
from hashlib import blake2b
from math import ceil
from time import time
from typing import TYPE_CHECKING, Any, Protocol

from guardrail._admission.refusal import RATE_LIMIT, RateFigures, Refusal, refusal_of, reply_for
from guardrail._admission.steps import Caller
from guardrail._config.rate_limit import RateLimit
from guardrail._policies.rate_limit.algorithms import Meter
from guardrail._policies.rate_limit.bucket import (
    CLEAR_AT,
    OWNER,
    REFUSED_UNTIL,
    SIZE,
    Account,
    blank,
)

if TYPE_CHECKING:
    from guardrail._admission.state import Ledger

_SPARE_BITS = 11  # of a hash's 64: a float holds the other 53 exactly
_NO_ACCOUNT = blank()  # it is only ever checked, and so stays unspent

# How a request stands with the limit that it is closest to, or furthest over: how long to pace it
# or until it would be admitted; its refusal, if any; and if it is admitted, its headers' values.
Standing = tuple[float, Refusal | None, RateFigures | None]


class Limit:
    """One rate of one `RateLimit`, under one rule."""

    __slots__ = ("name", "per", "cost", "meter", "capacity", "reply", "total", "table", "_hasher")

    def __init__(
        self, name: str, config: RateLimit, meter: Meter, method: str, ledger: "Ledger"
    ) -> None:
        self.name, self.per, self.cost, self.meter = name, config.per, config.cost, meter
        self.capacity, self.reply = meter.capacity, reply_for(RATE_LIMIT, method, config.fallback)
        self.total: Account | None = None
        if self.per == "all":
            self.total = ledger.store.buffer("Account", name, SIZE).cast("d")
        else:  # the table is large, so totals alone do without it
            self.table = ledger.accounts
            self._hasher = blake2b(f"{name}\0".encode(), key=ledger.store.secret, digest_size=8)

    def key(self, who: bytes) -> float:
        hasher = self._hasher.copy()
        hasher.update(who)
        return float(int.from_bytes(hasher.digest()) >> _SPARE_BITS or 1)

    def figures(self, remaining: float, frees_in: float) -> RateFigures:
        return self.capacity, int(remaining), ceil(time() + frees_in)

    def refuses(self, wait: float) -> Standing:
        return wait, refusal_of(RATE_LIMIT, self.reply, ceil(wait), *self.figures(0, wait)), None


class Charge:
    """What is owed to one limit. It remembers its account, so a client's next request reuses it."""

    __slots__ = ("limit", "who", "cost", "key", "_meter", "_account")

    def __init__(self, limit: Limit, who: bytes, cost: int) -> None:
        """`who` is never shared or sent as it is."""
        self.limit, self.who, self.cost, self._meter = limit, who, float(cost), limit.meter
        self._account = limit.total or _NO_ACCOUNT
        self.key = 0.0 if limit.total else limit.key(who)

    @property
    def charges(self) -> Sequence["Charge"]:
        return (self,)

    def pay(self, now: float, caller: Caller, in_use: Container[float] = ()) -> Standing:
        if self._account[OWNER] != self.key and not self._find_account():
            # A newcomer gets no place in the table, and so takes nobody's, until it is admitted.
            if refusal := self._refusal(self._meter.check(_NO_ACCOUNT, now, self.cost), caller):
                return refusal
            self._account = self.limit.table.open(self.key, now, in_use)
        pace = 0.0
        spent = self._meter.spend(self._account, now, self.cost, pace)
        if spent is None:
            pace = self._meter.check(self._account, now, self.cost)
            if refusal := self._refusal(pace, caller):
                return refusal
            spent = self._meter.spend(self._account, now, self.cost, pace)
            assert spent is not None
        return pace, None, self.limit.figures(spent[0], spent[1])

    def refusal(self, now: float, caller: Caller) -> Standing | None:
        """It spends nothing."""
        self._find_account()
        wait = self._meter.check(self._account, now, self.cost)
        return self._refusal(wait, caller) if wait else None

    def refund(self, spent_at: float) -> None:
        if self._find_account():
            self._meter.refund(self._account, spent_at, self.cost)

    def _find_account(self) -> bool:
        """The one that it remembers may have been given to another key since."""
        if self._account[OWNER] != self.key:
            self._account = self.limit.table.find(self.key) or _NO_ACCOUNT
        return self._account is not _NO_ACCOUNT

    def _refusal(self, wait: float, caller: Caller) -> Standing | None:
        max_wait, account = self._meter.max_wait, self._account
        excess = wait - max_wait if max_wait and caller.may_wait() else wait
        if excess <= 0 or not self.cost:
            return None
        account[REFUSED_UNTIL] = account[CLEAR_AT]
        return self.limit.refuses(excess)


class Charges:
    """What is owed to several limits."""

    __slots__ = ("charges",)

    def __init__(self, charges: Sequence[Charge]) -> None:
        self.charges = charges

    def pay(self, now: float, caller: Caller) -> Standing:
        if refusal := self.refusal(now, caller):
            return refusal
        keys = [charge.key for charge in self.charges]
        longest, tightest = 0.0, None
        for charge in self.charges:
            pace, _, figures = standing = charge.pay(now, caller, keys)
            if figures is None:  # it may no longer wait: the last free worker has just become busy
                return standing
            longest = max(longest, pace)
            if tightest is None or figures[1] < tightest[1]:
                tightest = figures
        return longest, None, tightest

    def refusal(self, now: float, caller: Caller) -> Standing | None:
        """That of the limit with the longest wait, if any would refuse."""
        longest = None
        for charge in self.charges:
            refusal = charge.refusal(now, caller)
            if refusal and (longest is None or refusal[0] > longest[0]):
                longest = refusal
        return longest

    def refund(self, spent_at: float) -> None:
        for charge in self.charges:
            charge.refund(spent_at)


Bill = Charge | Charges


class Remote(Protocol):
    """Counts for all hosts."""

    def is_usable(self) -> bool: ...

    def charge(self, charges: Sequence[Charge], may_wait: bool) -> tuple[Standing, object] | None:
        """Blocks. Returns the standing and a receipt, or None if the store failed."""

    def refund(self, receipt: Any) -> None:
        """Returns at once, and refunds in the background."""
