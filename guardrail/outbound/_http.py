"""What HTTP adds to a call, whatever the client library: statuses, Retry-After and safe repeats."""

import time
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

from guardrail._adapter.exchange import current
from guardrail._core.counters import REASONS
from guardrail._core.route import Route
from guardrail._deadline.deadline import read_header, write_header
from guardrail.outbound._account import account_of
from guardrail.outbound._attempt import Attempt
from guardrail.outbound._binding import Binding
from guardrail.outbound._call import Call
from guardrail.outbound._judge import Judge
from guardrail.outbound._settings import Exceptions

_IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE"})
_COME_BACK_LATER = (429, 503)
_SHORTEST = 0.001  # a socket takes a time-out of 0 to mean that it must not block
# A guarded service that refuses one request for these reasons is still serving others.
_FOR_ONE_REQUEST = frozenset(REASONS) - {"rate_limit", "circuit_open"}


class _HttpAttempt(Attempt):
    def account(self) -> int:
        return account_of(str(self.raw.url), self.raw.headers.items())


class HttpCall(Call):
    """One HTTP request. Its values are responses, with `status_code`, `headers` and `close`."""

    network_errors: Exceptions
    own_errors: Exceptions

    def __init__(self, binding: Binding, request: Any, can_replay_body: bool) -> None:
        judge = Judge(binding.settings, self.network_errors, self.own_errors)
        super().__init__(binding, binding.settings.timeout, judge)
        self.request, self._can_replay_body = request, can_replay_body

    def new_attempt(self, route: Route, blocks_a_thread: bool) -> Attempt:
        attempt = _HttpAttempt(route, self._judge, blocks_a_thread)
        attempt.raw = self.request
        return attempt

    def returned(self, attempt: Attempt, value: Any) -> float | None:
        seconds = min(self.asks_to_wait(value) or 0.0, self.settings.max_retry_after or 0.0)
        reason = value.headers.get("Guardrail-Reason")
        if seconds and reason not in _FOR_ONE_REQUEST:
            self.binding.hold_off(attempt.account(), seconds)
        # If the header held the call's own time-out, it is the dependency that was too slow.
        if reason == "deadline" and (self.deadline or not self.has_deadline):
            attempt.is_cut_short = True
            self.miss_deadline()
        return super().returned(attempt, value)

    def deadline_headers(self) -> dict[str, str]:
        """Returns the header that tells the dependency how long this call will wait, if any."""
        exchange, left = current.get(), self.time_left()
        if left is None or not (name := exchange and exchange.deadline_header()):
            return {}
        own = read_header(self.request.headers.get(name))
        return {name: write_header(left if own is None else min(left, own))}

    def shortened(self, seconds: float | None) -> float | None:
        """Returns one of the client library's time-outs, so that it ends by the deadline."""
        if not self.deadline:
            return seconds
        left = max(_SHORTEST, self.time_left() or 0.0)
        return left if seconds is None else min(seconds, left)

    def is_bad(self, attempt: Attempt, value: Any) -> bool:
        return value.status_code in attempt.permit.route.options.failure_statuses or super().is_bad(
            attempt, value
        )

    def asks_to_wait(self, value: Any) -> float | None:
        if value.status_code not in _COME_BACK_LATER:
            return None
        return _seconds(value.headers.get("Retry-After", ""))

    def may_repeat(self, error: Exception | None) -> bool:
        is_safe = self.request.method.upper() in _IDEMPOTENT or self.never_connected(error)
        return self._can_replay_body and is_safe

    def never_connected(self, error: Exception | None) -> bool:
        raise NotImplementedError

    def close(self, value: Any) -> None:
        value.close()

    def make_way(self, value: Any) -> None:
        self.forget_result()
        value.close()


def _seconds(retry_after: str) -> float:
    """Retry-After in seconds, from a number or a date; 0 from anything else."""
    try:
        return max(0.0, float(retry_after))
    except ValueError:
        pass
    try:
        date = parsedate_to_datetime(retry_after)
        return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time())
    except (ValueError, OverflowError):
        return 0.0
