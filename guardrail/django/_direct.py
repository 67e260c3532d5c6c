"""Takes a request through the adapters where no server calls Django, as under its test clients.

The caller wants the view's own response object, with its context and its cookies. So the adapter
is shown a copy of it, and what the adapter changes is put back.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import Any

from asgiref.sync import sync_to_async
from django.http import HttpResponse

from guardrail._adapter.asgi import Message, Receive, Scope, Send
from guardrail._adapter.exchange import EXCHANGE, BaseExchange, current, reset_current, set_current
from guardrail._core.counters import FAILURE
from guardrail._core.response import Headers, raw
from guardrail.django._mount import AsgiAdapter, Mount, WsgiClientAdapter
from guardrail.django._settings import get_guard

_APP = "guardrail.django.app"  # its key in a scope or an environ
_running = set[asyncio.Task[None]]()  # a loop holds its tasks only weakly


def _wsgi(environ: dict[str, Any], start_response: Any) -> Any:
    return environ.pop(_APP)(environ, start_response)


async def _asgi(scope: Scope, receive: Receive, send: Send) -> None:
    await scope.pop(_APP)(scope, receive, send)


class _Mounts(dict[bool, Mount]):
    """One for all handlers, by whether it is for ASGI, as each test has a handler of its own."""

    def __missing__(self, is_asgi: bool) -> Mount:
        mount = Mount(AsgiAdapter, _asgi) if is_asgi else Mount(WsgiClientAdapter, _wsgi)
        return self.setdefault(is_asgi, mount)


MOUNTS = _Mounts()


class _Call:
    """What the view has returned, and what the adapter has sent for it."""

    def __init__(self) -> None:
        self.response: Any = None
        self.exchange: Any = None
        self.is_passed = False  # the adapter has sent the view's response, and no other
        self.status, self.body = 0, b""
        self.headers: Headers = ()

    def start(self, status: str, headers: Headers, *exc_info: object) -> None:
        self.status, self.headers = int(status[:3]), headers

    def view_headers(self) -> list[tuple[str, str]]:
        cookies = self.response.cookies.values()
        return [*self.response.items(), *(("Set-Cookie", x.OutputString()) for x in cookies)]

    def note_start(self) -> None:
        exchange = self.exchange
        self.is_passed = not exchange or not (exchange.is_replaced or exchange.escaped)
        if exchange and exchange.recorder and self.response.streaming:
            exchange.recorder.add(None, is_last=True)

    def result(self, end: Callable[[], object]) -> Any:
        """Returns the response. A stream calls `end` when it is over."""
        response = self.response
        if self.is_passed and self.status == response.status_code:
            for name, value in self.headers:
                if name.lower() != "set-cookie" and response.get(name) != value:
                    response[name] = value
            if response.streaming and self.exchange:
                _Stream(self.exchange, end).follow(response)
            return response
        joined: dict[str, str] = {}
        for name, value in self.headers:
            joined[name] = f"{joined[name]}, {value}" if name in joined else value
        own = HttpResponse(self.body, status=self.status, headers=joined)
        if response is not None:  # closing it here would close a test's database connection
            own._resource_closers += response._resource_closers
        return own


class _Stream:
    """Keeps a request's permit until its caller has read the response's stream, or closed it."""

    def __init__(self, exchange: BaseExchange, end: Callable[[], object]) -> None:
        self._exchange, self._end = exchange, end

    def follow(self, response: Any) -> None:
        watched = self._async_chunks if response.is_async else self._chunks
        response.streaming_content = watched(response.streaming_content)
        response._resource_closers.append(self._close)

    def _chunks(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        while True:
            with self._reading():
                chunk = next(chunks, None)
            if chunk is None:
                return self._close(is_complete=True)
            yield chunk

    async def _async_chunks(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        while True:
            with self._reading():
                chunk = await anext(chunks, None)
            if chunk is None:
                self._close(is_complete=True)
                return
            yield chunk

    @contextmanager
    def _reading(self) -> Iterator[None]:
        exchange, token = self._exchange, set_current(self._exchange)
        try:
            yield
            exchange.permit.first_chunk()
        except Exception as error:
            exchange.pass_on(error)
            exchange.permit.record(FAILURE)
            self._close()
            raise
        finally:
            reset_current(token)

    def _close(self, is_complete: bool = False) -> None:
        self._exchange.permit.is_complete |= is_complete
        self._exchange.close()
        self._end()


def _is_guarded() -> bool:
    """Returns whether a view makes this request, as a page's preview does. It has been counted."""
    exchange = current.get()
    return bool(
        exchange and not exchange.permit.is_released and exchange.is_under(get_guard()._runtime)
    )


def respond(get_response: Callable[[Any], Any], request: Any) -> Any:
    """Calls `get_response` under the WSGI adapter."""
    if _is_guarded():
        return get_response(request)
    call, environ, path = _Call(), request.META, request.path_info

    def app(environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        environ["PATH_INFO"], call.exchange = path, environ.get(EXCHANGE)
        call.response = response = get_response(request)
        start_response(f"{response.status_code} {response.reason_phrase}", call.view_headers())
        call.note_start()
        return iter(()) if response.streaming else [response.content]

    environ.update({_APP: app, "PATH_INFO": path.encode().decode("latin-1")})  # as WSGI has it
    body = MOUNTS[False].app_for(environ)(environ, call.start)
    environ["PATH_INFO"] = path
    environ.pop(_APP, None)
    end = getattr(body, "close", lambda: None)
    if not (call.is_passed and call.response.streaming):
        call.body = b"".join(body)
        end()
    return call.result(end)


async def respond_async(get_response: Callable[[Any], Awaitable[Any]], request: Any) -> Any:
    """Calls `get_response` under the ASGI adapter, in a task that lasts as long as any stream."""
    if _is_guarded():
        return await get_response(request)
    call, scope, loop = _Call(), request.scope, asyncio.get_running_loop()
    is_ready, is_read = asyncio.Event(), asyncio.Event()
    messages: list[Message] = [{"type": "http.request"}]

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        call.exchange = exchange = scope.get(EXCHANGE)
        await receive()
        call.response = response = await get_response(request)
        headers = raw(call.view_headers())
        await send(
            {"type": "http.response.start", "status": response.status_code, "headers": headers}
        )
        if exchange and exchange.kept_back and response.streaming:
            await _read_first_chunk(response)  # a refusal or a time-out may still take its place
            await exchange.let_start_go(at_once=True)
        if not response.streaming:
            await send({"type": "http.response.body", "body": response.content})
        call.note_start()
        if call.is_passed and response.streaming:
            is_ready.set()
            await is_read.wait()

    async def receive() -> Message:
        return messages.pop() if messages else await loop.create_future()  # it never leaves

    async def send(message: Message) -> None:
        if message["type"] == "http.response.start":
            call.status = message["status"]
            call.headers = [
                (k.decode("latin-1"), v.decode("latin-1")) for k, v in message["headers"]
            ]
        else:
            call.body += message.get("body", b"")
            if call.exchange and call.response is None:  # a time-out, which the view may outlast
                is_ready.set()

    def end() -> None:
        with suppress(RuntimeError):  # the loop has closed, and so ended the task
            loop.call_soon_threadsafe(is_read.set)

    if isinstance(query := scope.get("query_string"), str):  # as the test client has it
        scope["query_string"] = query.encode()
    scope[_APP] = app
    _running.add(task := loop.create_task(MOUNTS[True].app_for(scope)(scope, receive, send)))
    task.add_done_callback(_running.discard)
    task.add_done_callback(lambda task: is_ready.set())
    try:
        await is_ready.wait()
    except asyncio.CancelledError:
        task.cancel()
        await asyncio.wait([task])
        raise
    scope.pop(_APP, None)
    if task.done():
        task.result()
    return call.result(end)


async def _read_first_chunk(response: Any) -> None:
    """Runs a response's stream as far as its first chunk, which stays in it."""
    chunks = response.streaming_content
    if not response.is_async:
        read = await sync_to_async(lambda: [*islice(chunks, 1)])()
        response.streaming_content = chain(read, chunks)
        return

    async def whole(chunk: bytes | None) -> AsyncIterator[bytes]:
        while chunk is not None:
            yield chunk
            chunk = await anext(chunks, None)

    response.streaming_content = whole(await anext(chunks, None))
