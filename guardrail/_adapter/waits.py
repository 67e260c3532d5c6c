"""How long a request waited before it reached the guard, by the best signal that there is."""

import time
from typing import Generic, TypeVar

from guardrail._core.request import QueueWait
from guardrail._overload.signals.header import wait_from_stamp
from guardrail._runtime.runtime import Runtime

Raw = TypeVar("Raw")
Reading = tuple[str, QueueWait | None]  # the signal's name, and what it says

_FAILED = "a request's wait could not be read; limits still hold"


class WaitReader(Generic[Raw]):
    """Prefers the proxy's header, and otherwise asks the server in its protocol's way."""

    site = 0  # the app that it serves, of those that a guard may have

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def read(self, request: Raw) -> Reading:
        """Returns the signal and the wait. One that fails is left out, and limits still hold."""
        runtime = self.runtime
        signal, wait = "none", None
        try:
            name = runtime.settings.request_start_header
            stamp = name and wait_from_stamp(self._header(request, name.lower()) or "", time.time())
            if stamp:
                signal, wait = "header", stamp
            # Asked even so: it knows whether the client has left, and must keep its count.
            reading = self._ask_server(request)
            signal, wait = (signal, _with_departure(stamp, reading[1])) if stamp else reading
        except Exception as error:
            runtime.reporter.once(_FAILED, error)
        runtime.wait_signal.note(signal)
        return signal, wait

    def has_left(self, request: Raw) -> bool:
        """Returns whether the client has surely gone. It never raises, and can be asked again."""
        try:
            return self._has_left(request)
        except Exception as error:
            self.runtime.reporter.once(_FAILED, error)
            return False

    def _header(self, request: Raw, name: str) -> str | None:
        raise NotImplementedError

    def _ask_server(self, request: Raw) -> Reading:
        raise NotImplementedError

    def _has_left(self, request: Raw) -> bool:
        raise NotImplementedError


def _with_departure(stamp: QueueWait, own: QueueWait | None) -> QueueWait:
    if own is None or own.left_after is None:
        return stamp
    # A signal that does not know when the client left gives its whole wait.
    is_known = own.left_after != own.seconds
    return stamp._replace(left_after=own.left_after if is_known else stamp.seconds)
