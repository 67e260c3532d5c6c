"""Tells the log and the listeners what happened. Call it with no lock held."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Protocol

from guardrail._config.values import Listener
from guardrail.events import (
    BreakerChanged,
    CountsDropped,
    Event,
    OverloadStarted,
    ReloadFailed,
    RequestRefused,
    RouteIsolated,
    StoreFailed,
)

_BAD_NEWS = OverloadStarted | RouteIsolated | ReloadFailed | StoreFailed | CountsDropped
_logger = logging.getLogger("guardrail")
_stderr = logging.StreamHandler()
_stderr.setFormatter(logging.Formatter("%(asctime)s guardrail[%(process)d] %(message)s"))


def log(
    level: int,
    message: str,
    error: BaseException | None = None,
    facts: Mapping[str, object] | None = None,
) -> None:
    """Logs a line: to stderr if there is no handler, as servers set up only their own loggers.

    `facts` become attributes of the record, which JSON formatters write as fields.
    """
    if _logger.level == logging.NOTSET:
        _logger.setLevel(logging.INFO)  # its few lines are all news to an operator
    if _logger.hasHandlers():
        with suppress(Exception):  # a handler that fails must not undo a refusal
            _logger.log(level, "%s", message, exc_info=error, extra=facts)
    elif _logger.isEnabledFor(level):
        details = (type(error), error, error.__traceback__) if error else None
        _stderr.handle(_logger.makeRecord(_logger.name, level, "", 0, message, (), details))


class Observer(Protocol):
    """An exporter that hears of each request, in the request's own context. Times are seconds."""

    def admitted(self, route: str, waited: float) -> None: ...

    def annotate(self, route: str, waited: float | None) -> None:
        """Its response is starting, by when a framework may have begun a span of its own."""

    def refused(self, route: str, reason: str, is_shadow: bool, waited: float | None) -> None: ...

    def ended(self, route: str, outcome: str | None, latency: float | None) -> None: ...


class Reporter:
    """One guard's way to its log and its listeners."""

    def __init__(self, listeners: Sequence[Listener] = ()) -> None:
        self.listeners = listeners
        self.observer: Observer | None = None
        self._told: set[str] = set()

    def emit(self, event: Event) -> None:
        """Passes an event to the listeners, and logs it unless it is a single refusal."""
        if not isinstance(event, RequestRefused):
            bad_news = isinstance(event, _BAD_NEWS) or (
                isinstance(event, BreakerChanged) and event.new == "open"
            )
            facts = {"guardrail_event": type(event).__name__, **asdict(event)}
            log(logging.WARNING if bad_news else logging.INFO, str(event), facts=facts)
        for number, listener in enumerate(self.listeners, 1):
            try:
                listener(event)
            except Exception as error:
                self.once(f"on_event listener {number} raised; serving goes on", error)

    def once(self, message: str, error: BaseException | None = None) -> None:
        """Logs a message the first time only. Each is remembered, so keep requests' text out."""
        if message not in self._told:
            self._told.add(message)
            log(logging.ERROR if error else logging.WARNING, message, error)
