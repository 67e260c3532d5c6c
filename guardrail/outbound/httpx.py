"""Transports that put every request of an httpx client through a `Dependency`."""

import weakref
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any

import httpx

from guardrail.outbound._attempt import Attempt
from guardrail.outbound._dependency import Dependency
from guardrail.outbound._http import HttpCall
from guardrail.outbound._running import check_blocking_use, run, run_async


class GuardedTransport(httpx.BaseTransport):
    """`httpx.Client(transport=GuardedTransport(payments))`

    httpx applies `verify`, `limits` and `http2` only to its own transport, so give those to an
    `httpx.HTTPTransport`, and pass that here.
    """

    def __init__(self, dependency: Dependency, transport: httpx.BaseTransport | None = None):
        self._binding = binding = dependency._binding
        check_blocking_use(binding.settings, binding.settings.timeout)
        self._inner = transport or httpx.HTTPTransport()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        call = _Call(self._binding, request, isinstance(request.stream, httpx.ByteStream))
        response: httpx.Response = run(call, partial(self._inner.handle_request, request))
        return response

    def close(self) -> None:
        self._inner.close()


class AsyncGuardedTransport(httpx.AsyncBaseTransport):
    """`httpx.AsyncClient(transport=AsyncGuardedTransport(payments))`"""

    def __init__(self, dependency: Dependency, transport: httpx.AsyncBaseTransport | None = None):
        self._binding = dependency._binding
        self._inner = transport or httpx.AsyncHTTPTransport()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        call = _Call(self._binding, request, isinstance(request.stream, httpx.ByteStream))
        send = partial(self._inner.handle_async_request, request)
        response: httpx.Response = await run_async(call, send)
        return response

    async def aclose(self) -> None:
        await self._inner.aclose()


class _Call(HttpCall):
    network_errors = (
        httpx.TimeoutException,
        httpx.NetworkError,
        httpx.RemoteProtocolError,
        httpx.ProxyError,
    )
    own_errors = (httpx.UnsupportedProtocol, httpx.LocalProtocolError)

    def timeout_error(self) -> Exception:
        return httpx.ReadTimeout(str(super().timeout_error()), request=self.request)

    def hand_over(self, attempt: Attempt, value: httpx.Response) -> None:
        if not value.is_closed:
            value.stream, attempt.kept = _Body(value.stream, attempt), True

    async def make_way_async(self, value: httpx.Response) -> None:
        self.forget_result()
        await value.aclose()


class _Body(httpx.SyncByteStream, httpx.AsyncByteStream):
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
