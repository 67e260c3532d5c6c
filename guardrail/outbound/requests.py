"""An adapter that puts the requests of a `requests.Session` through a `Dependency`."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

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
        self,
        request: requests.PreparedRequest,
        stream: bool = False,
        timeout: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> requests.Response:
        call = _Call(self._binding, request, isinstance(request.body, bytes | str | None))
        send = super().send

        def attempt() -> requests.Response:
            return send(call.to_send(), stream, call.timeouts(timeout), *args, **kwargs)

        response: requests.Response = run(call, attempt)
        return response


class _Call(HttpCall):
    network_errors = (
        requests.ConnectionError,
        requests.Timeout,
        requests.exceptions.RetryError,
        requests.exceptions.InvalidHeader,  # the response's: a request's were checked before
        # requests translates these only after they have left the body.
        urllib3.exceptions.ProtocolError,
        urllib3.exceptions.TimeoutError,
        urllib3.exceptions.SSLError,
        urllib3.exceptions.DecodeError,
    )
    own_errors = (ValueError,)  # a bad URL or header

    def never_connected(self, error: Exception | None) -> bool:
        # A refused connection and an unknown name are kinds of this error too.
        cause = (
            error.args[0] if isinstance(error, requests.ConnectionError) and error.args else None
        )
        return isinstance(getattr(cause, "reason", None), urllib3.exceptions.ConnectTimeoutError)

    def to_send(self) -> Any:
        """Returns the request. Under a deadline it is a copy, as the caller may send it again."""
        if not self.has_deadline:
            return self.request
        request = self.request.copy()
        request.headers.update(self.deadline_headers())
        return request

    def timeouts(self, given: Any) -> Any:
        """Returns a time-out of any form that requests takes, so that it ends by the deadline."""
        if not self.deadline:
            return given
        if not isinstance(given, urllib3.Timeout):
            connect, read = given if isinstance(given, tuple) else (given, given)
            given = urllib3.Timeout(connect=connect, read=read)
        timeouts = given.clone()
        timeouts.total = self.shortened(given.total)
        return timeouts

    def new_timeout(self, message: str) -> Exception:
        return requests.ReadTimeout(message, request=self.request)

    def is_a_timeout(self, error: Exception) -> bool:
        return isinstance(error, requests.Timeout)

    def hand_over(self, attempt: Attempt, value: requests.Response) -> None:
        if type(value.raw) is urllib3.HTTPResponse and not value.raw.isclosed():
            value.raw, attempt.kept = _Body(value.raw, attempt), True


class _Body(urllib3.HTTPResponse):
    """A proxy for `response.raw` that holds the slot until the body is read, closed or dropped.

    If the body breaks off, the call has failed. The inherited methods, such as `readinto`, read
    through those below, and all their state stays in the original.
    """

    __slots__ = ("_raw", "_attempt", "_reads")

    def __init__(self, raw: urllib3.HTTPResponse, attempt: Attempt) -> None:
        self._raw, self._attempt = raw, attempt
        self._reads = 0  # urllib3 closes a broken body before it raises; the error must count first

    def __getattr__(self, name: str) -> Any:
        return getattr(self._raw, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(_Body, name):  # a slot, a property, or a method that the user replaces
            super().__setattr__(name, value)
        else:
            setattr(self._raw, name, value)

    def read(self, *args: Any, **kwargs: Any) -> bytes:
        with self._reading():
            return super().read(*args, **kwargs)

    if hasattr(urllib3.HTTPResponse, "read1"):  # from urllib3 2.2

        def read1(self, *args: Any, **kwargs: Any) -> bytes:
            with self._reading():
                return super().read1(*args, **kwargs)

    def stream(self, *args: Any, **kwargs: Any) -> Generator[bytes, None, None]:
        return self._watched(super().stream(*args, **kwargs))

    def read_chunked(self, *args: Any, **kwargs: Any) -> Generator[bytes, None, None]:
        return self._watched(super().read_chunked(*args, **kwargs))

    def close(self) -> None:
        try:
            super().close()
        finally:
            if not self._reads:
                self._attempt.release()

    def __del__(self) -> None:
        self.close()

    def _watched(self, chunks: Iterator[bytes]) -> Generator[bytes, None, None]:
        while True:
            with self._reading():
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk

    @contextmanager
    def _reading(self) -> Iterator[None]:
        self._reads += 1
        try:
            yield
        except Exception as error:
            self._attempt.raised(error)
            raise
        finally:
            self._reads -= 1
            if not self._reads and self.isclosed():
                self._attempt.release()
