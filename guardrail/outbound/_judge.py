"""What an exception says about a dependency's health."""

import sys
from typing import Any, NamedTuple

from guardrail._core.counters import FAILURE, IGNORED, SUCCESS
from guardrail.outbound._binding import Binding
from guardrail.outbound._settings import Exceptions


class Judge(NamedTuple):
    """It goes by the dependency's settings, and by what an HTTP client adds to them."""

    binding: Binding
    network_errors: Exceptions | None
    own_errors: Exceptions

    def outcome_of(self, error: Exception) -> int:
        settings = self.binding.settings
        if isinstance(error, (*self.own_errors, *_full_pools())):
            return IGNORED
        if self._is_among(error, settings.ignore_exceptions, if_unsure=False):
            return IGNORED
        if settings.record_exceptions is None:
            return FAILURE if isinstance(error, self.network_errors or Exception) else SUCCESS
        is_recorded = isinstance(error, self.network_errors or ()) or self._is_among(
            error, settings.record_exceptions, if_unsure=True
        )
        return FAILURE if is_recorded else SUCCESS

    def _is_among(self, error: Exception, which: Any, if_unsure: bool) -> bool:
        """`which` is classes, or a function."""
        try:
            return bool(which(error)) if callable(which) else isinstance(error, which)
        except Exception as problem:
            message = f"a test of exceptions of {self.binding.key!r} raised; the call has failed"
            self.binding.runtime().reporter.once(message, problem)
            return if_unsure


def _full_pools() -> list[type]:
    """What httpx raises when all of the caller's own connections are in use."""
    return [sys.modules[name].PoolTimeout for name in ("httpx", "httpx2") if name in sys.modules]
