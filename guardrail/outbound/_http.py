"""What HTTP adds to a call, whatever the client library: statuses, Retry-After and safe repeats."""

import time
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

from guardrail._config.dependency import Exceptions
from guardrail.outbound._attempt import Attempt
from guardrail.outbound._binding import Binding
from guardrail.outbound._call import Call

_IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE"})
_COME_BACK_LATER = (429, 503)


class HttpCall(Call):
    """One HTTP request. Its values are responses, with `status_code`, `headers` and `close`."""

    network_errors: Exceptions
    own_errors: Exceptions  # the request never left, so they say nothing of the dependency

    def __init__(self, binding: Binding, request: Any, can_replay_body: bool) -> None:
        super().__init__(binding, binding.settings.timeout)
        self.request, self._can_replay_body = request, can_replay_body

    def recorded(self) -> Exceptions:
        return (*self.network_errors, *(self.settings.record_exceptions or ()))

    def ignored(self) -> Exceptions:
        return (*self.own_errors, *super().ignored())

    def is_bad(self, attempt: Attempt, value: Any) -> bool:
        return value.status_code in attempt.permit.route.failure_statuses or super().is_bad(
            attempt, value
        )

    def asks_to_wait(self, value: Any) -> float | None:
        if value.status_code not in _COME_BACK_LATER:
            return None
        return _seconds(value.headers.get("Retry-After", ""))

    def may_repeat(self) -> bool:
        return self._can_replay_body and self.request.method.upper() in _IDEMPOTENT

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
