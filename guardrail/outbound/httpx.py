"""Transports that put every request of an httpx or httpx2 client through a `Dependency`.

The two libraries have the same names, but each accepts only its own classes. So a transport goes by
the library whose requests it gets.
"""

import copy
import ssl
import sys
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self

from guardrail.outbound._attempt import Attempt
from guardrail.outbound._binding import Binding
from guardrail.outbound._dependency import Dependency
from guardrail.outbound._http import HttpCall
from guardrail.outbound._httpx_clients import Wrapper, adapt
from guardrail.outbound._running import check_blocking_use, run, run_async

if TYPE_CHECKING:
    import httpx
else:
    httpx = import_module("httpx2" if find_spec("httpx2") and not find_spec("httpx") else "httpx")

_PHASES = "connect", "read", "write", "pool"


class _Inner:
    """The transport that does the sending: the user's, or else the library's usual one."""

    def __init__(self, given: Any, usual: str) -> None:
        self._usual, self._given = usual, given
        # Made now, since loading certificates would hold up an event loop.
        self._by_library = {each: getattr(each, usual)() for each in _libraries() if not given}

    def of(self, library: Any) -> Any:
        if not (found := self._given or self._by_library.get(library)):
            found = self._by_library.setdefault(library, getattr(library, self._usual)())
        return found

    def all(self) -> list[Any]:
        return [self._given] if self._given else [*self._by_library.values()]


class _Guarded(Wrapper):
    def __init__(self, dependency: Dependency, transport: Any, usual: str, client: str) -> None:
        self._binding = dependency._binding.for_http()
        self._inner, self.has_own_transport = _Inner(transport, usual), transport is not None
        for library in _libraries():
            adapt(getattr(library, client))

    def around(self, transport: Any) -> Self:
        other = copy.copy(self)
        other._inner, other.has_own_transport = _Inner(transport, ""), True
        return other


class GuardedTransport(_Guarded, httpx.BaseTransport):
    """`httpx.Client(transport=GuardedTransport(payments))`

    The client's `proxy`, `verify`, `limits` and `http2` apply, and so do the environment's proxies.
    A `transport` that you pass here does the sending instead, by its own settings.
    """

    def __init__(self, dependency: Dependency, transport: Any = None):
        settings = dependency._binding.settings
        check_blocking_use(settings, settings.timeout)
        super().__init__(dependency, transport, "HTTPTransport", "Client")

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        call = _Call(self._binding, request)
        send = partial(call.send_with, self._inner.of(call.library).handle_request)
        response: httpx.Response = run(call, send)
        return response

    def close(self) -> None:
        for each in self._inner.all():
            each.close()


class AsyncGuardedTransport(_Guarded, httpx.AsyncBaseTransport):
    """`httpx.AsyncClient(transport=AsyncGuardedTransport(payments))`"""

    def __init__(self, dependency: Dependency, transport: Any = None):
        super().__init__(dependency, transport, "AsyncHTTPTransport", "AsyncClient")

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        call = _Call(self._binding, request)
        send = partial(call.send_with, self._inner.of(call.library).handle_async_request)
        response: httpx.Response = await run_async(call, send)
        return response

    async def aclose(self) -> None:
        for each in self._inner.all():
            await each.aclose()


class _Call(HttpCall):
    def __init__(self, binding: Binding, request: httpx.Request) -> None:
        self.library = library = _library_of(type(request))
        self.network_errors = (
            library.TimeoutException,
            library.NetworkError,
            library.RemoteProtocolError,
            library.ProxyError,
            ssl.SSLError,  # httpcore lets it through from an async read
        )
        self.own_errors = library.UnsupportedProtocol, library.LocalProtocolError
        super().__init__(binding, request, isinstance(request.stream, library.ByteStream))

    def never_connected(self, error: Exception | None) -> bool:
        return isinstance(error, self.library.ConnectError | self.library.ConnectTimeout)

    def send_with(self, handle: Callable[[Any], Any]) -> Any:
        """Sends the request. Under a deadline it is a copy, as the caller may send it again."""
        if not self.has_deadline:
            return handle(self.request)
        request = object.__new__(type(self.request))  # `copy` would drop its stream
        vars(request).update(vars(self.request), headers=self.request.headers.copy())
        request.headers.update(self.deadline_headers())
        given = request.extensions.get("timeout", {})
        timeouts = {phase: self.shortened(given.get(phase)) for phase in _PHASES}
        request.extensions = {**request.extensions, "timeout": timeouts}
        return handle(request)

    def new_timeout(self, message: str) -> Exception:
        error: Exception = self.library.ReadTimeout(message, request=self.request)
        return error

    def is_a_timeout(self, error: Exception) -> bool:
        return isinstance(error, self.library.TimeoutException)

    def hand_over(self, attempt: Attempt, value: httpx.Response) -> None:
        if not value.is_closed:
            value.stream, attempt.kept = _body_class(self.library)(value.stream, attempt), True

    async def make_way_async(self, value: httpx.Response) -> None:
        self.forget_result()
        await value.aclose()


def _libraries() -> list[Any]:
    return [sys.modules[name] for name in ("httpx", "httpx2") if sys.modules.get(name)]


def _library_of(request: type) -> Any:
    other = sys.modules.get("httpx2")
    return other if other and issubclass(request, other.Request) else httpx


@cache
def _body_class(library: Any) -> Any:
    return type("Body", (_Body, library.SyncByteStream, library.AsyncByteStream), {})


class _Body:
    """Holds the slot until it is closed or dropped. If it breaks off, the call has failed."""

    def __init__(self, inner: Any, attempt: Attempt) -> None:
        self._inner, self._attempt = inner, attempt
        self._release = weakref.finalize(self, attempt.release)

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self._inner
        except Exception as error:
            self._broke_off(error)
            raise

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._inner:
                yield chunk
        except Exception as error:
            self._broke_off(error)
            raise

    def close(self) -> None:
        try:
            self._inner.close()
        finally:
            self._release()

    async def aclose(self) -> None:
        try:
            await self._inner.aclose()
        finally:
            self._release()

    def _broke_off(self, error: Exception) -> None:
        self._attempt.raised(error)
        self._release()
