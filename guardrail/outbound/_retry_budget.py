"""When a failed call may be tried again, and how many retries a dependency can bear."""

from ctypes import Structure, c_int64

from guardrail.outbound._retry import Retry

_ONE_RETRY = 1_000_000  # whole numbers, so that ten tenths make exactly one


class RetryRecord(Structure):
    """What a dependency's retries have used of their budget."""

    _fields_ = [("debt", c_int64)]


class RetryBudget:
    """Each retry is a debt, which first attempts pay off.

    Time pays nothing, so the bound holds at any rate of calls and however long an outage lasts:
    retries <= budget_floor + budget * calls.
    """

    def __init__(self, config: Retry, record: RetryRecord) -> None:
        self.record = record
        self._payment = round(config.budget * _ONE_RETRY)
        self._most_debt = config.budget_floor * _ONE_RETRY

    def earn(self) -> None:
        self.record.debt = max(0, self.record.debt - self._payment)

    def spend(self) -> bool:
        if self.record.debt + _ONE_RETRY > self._most_debt:
            return False
        self.record.debt += _ONE_RETRY
        return True


def backoff(config: Retry, attempts_made: int, asked_for: float, chance: float) -> float | None:
    """Seconds until the next attempt, or None if there is to be none.

    `asked_for` is the dependency's own Retry-After, and `chance` is random, from 0 to 1. It comes
    on top, or all who were told the same would come back together.
    """
    if attempts_made >= config.attempts or asked_for > config.max_backoff:
        return None
    longest = min(config.backoff * 2.0 ** (attempts_made - 1), config.max_backoff)
    return asked_for + longest * (1 + chance) / 2
