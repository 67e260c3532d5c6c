"""An adapter that puts the requests of a `requests.Session` through a `Dependency`."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import requests
import urllib3
from requests.adapters import HTTPAdapter

from guardrail.outbound._attempt import Attempt
from guardrail.outbound._dependency import Dependency
from guardrail.outbound._http import HttpCall
from guardrail.outbound._running import check_blocking_use, run


class GuardedAdapter(HTTPAdapter):
    """`session.mount("https://payments.example/", GuardedAdapter(payments))`

    `options` are those of `HTTPAdapter`.
    """

    __attrs__ = [*HTTPAdapter.__attrs__, "_binding"]  # what a copy keeps

    def __init__(self, dependency: Dependency, **options: Any) -> None:
        self._binding = binding = dependency._binding.for_http()
        check_blocking_use(binding.settings, binding.settings.timeout)
        super().__init__(**options)

    def send(
        self, request: requests.PreparedRequest, *args: Any, **kwargs: Any
    ) -> requests.Response:
        call = _Call(self._binding, request, isinstance(request.body, bytes | str | None))
        response: requests.Response = run(call, partial(super().send, request, *args, **kwargs))
        return response


class _Call(HttpCall):
    network_errors = (
        requests.ConnectionError,
        requests.Timeout,
        requests.exceptions.RetryError,
        # requests translates these only after they have left the body.
        urllib3.exceptions.ProtocolError,
        urllib3.exceptions.TimeoutError,
        urllib3.exceptions.SSLError,
    )
    own_errors = (ValueError,)  # a bad URL or header

    def never_connected(self, error: Exception | None) -> bool:
        # A refused connection and an unknown name are kinds of this error too.
        cause = (
            error.args[0] if isinstance(error, requests.ConnectionError) and error.args else None
        )
        return isinstance(getattr(cause, "reason", None), urllib3.exceptions.ConnectTimeoutError)

    def timeout_error(self) -> Exception:
        return requests.ReadTimeout(str(super().timeout_error()), request=self.request)

    def hand_over(self, attempt: Attempt, value: requests.Response) -> None:
        # The same object, since users read it and set its attributes.
        if type(value.raw) is urllib3.HTTPResponse and not value.raw.isclosed():
            body = cast(_Body, value.raw)
            body.attempt, body.__class__, attempt.kept = attempt, _Body, True


class _Body(urllib3.HTTPResponse):
    """Holds the slot until it is read, closed or dropped. If it breaks off, the call has failed."""

    attempt: Attempt
    _reads = 0  # urllib3 closes a broken body before it raises, and the error must count first

    def read(self, *args: Any, **kwargs: Any) -> bytes:
        with self._reading():
            return super().read(*args, **kwargs)

    def stream(self, *args: Any, **kwargs: Any) -> Generator[bytes, None, None]:
        chunks = super().stream(*args, **kwargs)
        while True:
            with self._reading():
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk

    def close(self) -> None:
        try:
            super().close()
        finally:
            if not self._reads:
                self.attempt.release()

    def __del__(self) -> None:
        self.close()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        self._reads += 1
        try:
            yield
        except Exception as error:
            self.attempt.raised(error)
            raise
        finally:
            self._reads -= 1
            if not self._reads and self.isclosed():
                self.attempt.release()
