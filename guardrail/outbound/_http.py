"""What HTTP adds to a call, whatever the client library: statuses, Retry-After and safe repeats."""

import time
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

from guardrail._core.counters import REASONS
from guardrail._core.route import Route
from guardrail.outbound._account import account_of
from guardrail.outbound._attempt import Attempt
from guardrail.outbound._binding import Binding
from guardrail.outbound._call import Call
from guardrail.outbound._judge import Judge
from guardrail.outbound._settings import Exceptions

_IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE"})
_COME_BACK_LATER = (429, 503)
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
        if seconds and value.headers.get("Guardrail-Reason") not in _FOR_ONE_REQUEST:
            self.binding.hold_off(attempt.account(), seconds)
        return super().returned(attempt, value)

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
