"""What an exception says about a dependency's health."""

import sys
from typing import Any, NamedTuple

from guardrail._core.counters import FAILURE, IGNORED, SUCCESS
from guardrail._core.refusal import refused_behind
from guardrail._reporter import Reporter
from guardrail.outbound._settings import DependencySettings, Exceptions
from guardrail.outbound._statuses import is_a_rejected_request, is_about_the_client


class Judge(NamedTuple):
    """Judges errors by the dependency's settings, and by what an HTTP client adds to them."""

    settings: DependencySettings
    network_errors: Exceptions | None = None  # if given, no others are failures by default
    own_errors: Exceptions = ()  # the request never left, so they say nothing of the dependency

    def outcome_of(self, error: Exception, reporter: Reporter) -> int:
        def is_among(which: Any, if_unsure: bool) -> bool:
            try:
                return bool(which(error)) if callable(which) else isinstance(error, which)
            except Exception as problem:
                name = f"dependency:{self.settings.name}"
                reporter.once(
                    f"a test of exceptions of {name!r} raised; the call has failed", problem
                )
                return if_unsure

        recorded, ignored = self.settings.record_exceptions, self.settings.ignore_exceptions
        is_network_error = isinstance(error, self.network_errors or ())
        # Not by context: a second provider is often called while the first's refusal is handled.
        if refused_behind(error, by_context=False) or isinstance(error, _full_pools()):
            return IGNORED
        if isinstance(error, self.own_errors) and not is_network_error:
            return IGNORED
        if is_among(ignored, if_unsure=False):
            return IGNORED
        if isinstance(error, ExceptionGroup):
            outcomes = {self.outcome_of(each, reporter) for each in error.exceptions}
            return next(each for each in (FAILURE, IGNORED, SUCCESS) if each in outcomes)
        if is_about_the_client(error):
            named = recorded if isinstance(recorded, tuple) else ()
            is_failure = any(isinstance(error, each) for each in named if each is not Exception)
        elif recorded is not None:
            is_failure = is_network_error or is_among(recorded, True)
        elif self.network_errors:
            is_failure = is_network_error
        else:
            is_failure = not self.excuses_as_rejected(error)
        return FAILURE if is_failure else SUCCESS

    def excuses_as_rejected(self, error: Exception) -> bool:
        """Returns whether it is a provider's 4xx: no failure, though a fallback may stand in."""
        is_by_default = self.settings.record_exceptions is None
        return is_by_default and is_a_rejected_request(error) and not is_about_the_client(error)


def _full_pools() -> tuple[type, ...]:
    """Returns what httpx raises when all of the caller's own connections are in use."""
    imported = (sys.modules[name] for name in ("httpx", "httpx2") if name in sys.modules)
    return tuple(module.PoolTimeout for module in imported)
