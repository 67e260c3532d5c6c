"""Transports that put every request of an httpx or httpx2 client through a `Dependency`.

The two libraries have the same names, but each accepts only its own classes. So a transport goes by
the library whose requests it gets.
"""

import sys
import weakref
from collections.abc import AsyncIterator, Iterator
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from guardrail.outbound._attempt import Attempt
from guardrail.outbound._binding import Binding
from guardrail.outbound._dependency import Dependency
from guardrail.outbound._http import HttpCall
from guardrail.outbound._running import check_blocking_use, run, run_async

if TYPE_CHECKING:
    import httpx
else:
    httpx = import_module("httpx2" if find_spec("httpx2") and not find_spec("httpx") else "httpx")


class _Inner:
    """The transport that does the sending: the user's, or else the library's usual one."""

    def __init__(self, given: Any, usual: str) -> None:
        self._usual, self._given = usual, given
        # Made now, since loading certificates would hold up an event loop.
        loaded = (sys.modules.get(name) for name in ("httpx", "httpx2") if not given)
        self._by_library = {each: getattr(each, usual)() for each in loaded if each}

    def of(self, library: Any) -> Any:
        if not (found := self._given or self._by_library.get(library)):
            found = self._by_library.setdefault(library, getattr(library, self._usual)())
        return found

    def all(self) -> list[Any]:
        return [self._given] if self._given else [*self._by_library.values()]


class GuardedTransport(httpx.BaseTransport):
    """`httpx.Client(transport=GuardedTransport(payments))`

    httpx applies `verify`, `limits` and `http2` only to its own transport, so give those to an
    `httpx.HTTPTransport`, and pass that here.
    """

    def __init__(self, dependency: Dependency, transport: Any = None):
        self._binding = binding = dependency._binding.for_http()
        check_blocking_use(binding.settings, binding.settings.timeout)
        self._inner = _Inner(transport, "HTTPTransport")

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        call = _Call(self._binding, request)
        send = partial(self._inner.of(call.library).handle_request, request)
        response: httpx.Response = run(call, send)
        return response

    def close(self) -> None:
        for each in self._inner.all():
            each.close()


class AsyncGuardedTransport(httpx.AsyncBaseTransport):
    """`httpx.AsyncClient(transport=AsyncGuardedTransport(payments))`"""

    def __init__(self, dependency: Dependency, transport: Any = None):
        self._binding = dependency._binding.for_http()
        self._inner = _Inner(transport, "AsyncHTTPTransport")

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        call = _Call(self._binding, request)
        send = partial(self._inner.of(call.library).handle_async_request, request)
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
        )
        self.own_errors = library.UnsupportedProtocol, library.LocalProtocolError
        super().__init__(binding, request, isinstance(request.stream, library.ByteStream))

    def never_connected(self, error: Exception | None) -> bool:
        return isinstance(error, self.library.ConnectError | self.library.ConnectTimeout)

    def timeout_error(self) -> Exception:
        message = str(super().timeout_error())
        error: Exception = self.library.ReadTimeout(message, request=self.request)
        return error

    def hand_over(self, attempt: Attempt, value: httpx.Response) -> None:
        if not value.is_closed:
            value.stream, attempt.kept = _body_class(self.library)(value.stream, attempt), True

    async def make_way_async(self, value: httpx.Response) -> None:
        self.forget_result()
        await value.aclose()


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
