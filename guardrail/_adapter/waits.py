"""How long a request waited before it reached the guard, by the best signal that there is."""

import time
from typing import Generic, TypeVar

from guardrail._policies.overload.backlog import Wait
from guardrail._runtime.runtime import Runtime
from guardrail._signals.header import wait_from_stamp

Raw = TypeVar("Raw")
Reading = tuple[str, Wait | None]  # the signal's name, and what it says


class WaitReader(Generic[Raw]):
    """Prefers the proxy's header, and otherwise asks the server in its protocol's way."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def read(self, request: Raw) -> Reading:
        """Never raises: a signal that fails is left out, and every limit still holds."""
        runtime = self._runtime
        try:
            name = runtime.settings.request_start_header
            wait = name and wait_from_stamp(self._header(request, name.lower()) or "", time.time())
            reading = ("header", wait) if wait else self._ask_server(request)
        except Exception as error:
            runtime.reporter.once("a request's wait could not be read; limits still hold", error)
            reading = "none", None
        runtime.state.status.signal = reading[0].encode()
        return reading

    def _header(self, request: Raw, name: str) -> str | None:
        raise NotImplementedError

    def _ask_server(self, request: Raw) -> Reading:
        raise NotImplementedError
