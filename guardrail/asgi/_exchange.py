"""One ASGI request's messages. They are watched for its permit, and passed on unchanged."""

from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress

import anyio

from guardrail._adapter import discarding
from guardrail._adapter.asgi import (
    BODIES,
    App,
    Message,
    Receive,
    Scope,
    Send,
    header,
    send_response,
)
from guardrail._adapter.exchange import EXCHANGE, BaseExchange, reset_current, set_current
from guardrail._cap.stalls import STALLED
from guardrail._clients import descriptors
from guardrail._core.permit import Permit
from guardrail._core.refusal import RATE_HEADERS, SERVER_ERROR, Refusal
from guardrail._core.request import CutOff
from guardrail._core.response import Response
from guardrail._core.route import Route
from guardrail._rate_limit.free_responses import Url
from guardrail._rate_limit.headers import SHOWN, rate_values, with_rate_headers
from guardrail.asgi._peers import connected_peer
from guardrail.asgi._streams import StreamUpload
from guardrail.asgi._waits import AsgiWaitReader

_LIMIT, _REMAINING, _RESET = (name.lower().encode() for name in RATE_HEADERS)
_START, _BODY = "http.response.start", "http.response.body"
_TARGET = "scheme", "root_path", "path", "raw_path", "query_string"


class Exchange(BaseExchange):
    """The `receive` and `send` that the app gets."""

    raw: Scope
    is_uploaded = False
    kept_back: list[Message] | None = None  # see `keep_start_back`
    _keepers = 0
    _start: Message  # as it was sent, if it took a closer look
    _stream: StreamUpload | None = None

    def __init__(
        self,
        route: Route,
        method: str,
        path: str,
        scope: Scope,
        receive: Receive,
        send: Send,
        waits: AsgiWaitReader,
    ) -> None:
        self.raw, self.method, self.path = scope, method, path  # a router may change the scope's
        self.from_server = self._from_socket = receive  # the first may come to read ahead
        self._to_server, self.waits = send, waits
        self.permit = Permit(self.choose_route(route) if route.preflight else route, self)
        self.is_special = self.is_watched = False
        self.outer, self.inner = scope.get(EXCHANGE), ()
        scope[EXCHANGE] = self

    def header(self, name: str) -> str | None:
        return header(self.raw, name)

    def header_lines(self, name: str) -> list[str]:
        exact = name.encode()
        wanted = exact.replace(b"_", b"-")  # some frameworks read both spellings as one
        lines = [
            (key, value.decode("latin-1"))
            for key, value in self.raw.get("headers", ())
            if len(key) == len(wanted) and key.lower().replace(b"_", b"-") == wanted
        ]
        if len(lines) > 2:
            own = [each for each in lines if each[0].lower() == exact]
            lines = [lines[0], lines[-1], *own[:1], *own[-1:]]
        return [value for _, value in lines]

    def headers(self) -> list[tuple[str, str]]:
        return _decoded(self.raw)

    def target(self) -> Hashable:
        return self.waits.site, *map(self.raw.get, _TARGET)

    def peer(self) -> str | None:
        client = self.raw.get("client")
        return client[0] if client else None

    def connected_peer(self) -> str | None:
        return connected_peer(self.raw, self._from_socket, self._to_server)

    def connection(self) -> tuple[Scope, Receive]:
        return self.raw, self._from_socket

    def descriptor(self) -> int | None:
        is_shared = descriptors.is_multiplexed(self.raw)
        return None if is_shared else descriptors.of_asgi(self._from_socket)

    def cut(self) -> None:
        super().cut()
        if self._stream:
            self._stream.cut()

    def url(self) -> Url:
        scope, host = self.raw, self.header("host") or ""
        root = scope.get("app_root_path", scope.get("root_path", ""))
        query = scope.get("query_string", b"").decode("latin-1")
        return Url(scope.get("scheme", "http"), host, root, self.path, query)

    def has_reached_handler(self) -> bool:
        return bool(self.permit.route.options.has_handler) and "endpoint" in self.raw  # Starlette

    def run(self, app: App) -> Awaitable[None]:
        if self.answer and (response := self.answer()):
            return send_response(self.raw, self.send, response)
        return app(self.raw, self.receive, self.send)

    async def receive(self) -> Message:
        message = await (self.from_server() if self.is_uploaded else self._receive_upload())
        if message["type"] == "http.disconnect":
            self.permit.client_left = True
        return message

    async def send(self, message: Message) -> None:
        permit, token = self.permit, None
        if message["type"] != _START:
            if self.is_special:
                if not (message := await self._amend(message)):
                    return
            elif permit.awaits_chunk:
                self._note_chunk(message)
            if message["type"] in BODIES and not message.get("more_body"):
                # With the last message a server starts its keep-alive timer, which copies the
                # context. That would keep the request in memory, and the collector busy.
                token = set_current(None)
        elif (status := message["status"]) in permit.route.plain_statuses and not self.is_special:
            permit.status = status
            permit.record()
            if self.inner or SHOWN in permit.tokens:
                message = self._with_rate_headers(message)
        elif not (message := await self._amend(message)):
            return
        try:
            if not self.is_watched:
                await self._to_server(message)
            else:
                if "body" in message and (size := len(message["body"])):
                    self.moved += size
                    if size > self.pending:  # or else it may wait for an earlier one
                        self.pending = size
                self.sending_since = permit.clock()
                await self._to_server(message)
                self.sending_since = None
                if self.is_cut:
                    raise CutOff
        except BaseException as error:
            self.sending_since = None
            permit.client_left |= isinstance(error, OSError)  # as ASGI 2.4 tells of a disconnect
            raise
        else:
            if token is not None:
                permit.is_complete = True
                if self.is_special and self.recorder:
                    self.recorder.end(_decoded(self._start))
        finally:
            if token is not None:
                reset_current(token)

    def keep_start_back(self) -> None:
        """Keeps the response's start until a body comes, so that another can take its place."""
        if not self.permit.status:
            self._keepers, self.kept_back = self._keepers + 1, self.kept_back or []
            self.is_special = True

    async def let_start_go(self, at_once: bool = False) -> None:
        """Ends one `keep_start_back`, or `at_once` all. The last sends what was kept."""
        self._keepers = 0 if at_once else max(0, self._keepers - 1)
        if not self._keepers:
            kept, self.kept_back = self.kept_back, None
            for message in kept or ():
                await self.send(message)

    async def end_response(self) -> None:
        """Acts on the app's return: raises a refusal that it hid, or sends what was kept back."""
        if self.escaped:
            raise self.escaped
        await self.let_start_go(at_once=True)

    async def end_cut_stream(self) -> None:
        """Answers an upload that was cut off but still has its connection, or a 500 would."""
        if self._stream and not self.permit.status:
            self.from_server = self._stream.from_server
            with suppress(OSError):
                await self.respond(STALLED, self._discard_body)

    def refuse(self, refusal: Refusal) -> Awaitable[None]:
        self.tell_outer_guards(refusal)
        discard = self._discard_body if self._has_unread_body() else None
        return self.respond(refusal.response, discard)

    def respond(
        self, response: Response, before_the_end: Callable[[], Awaitable[None]] | None = None
    ) -> Awaitable[None]:
        """Sends a response of the guard's own."""
        self.kept_back, self.own_status = None, response.status
        stand_in = self.stand_in_for(response.status, response.headers)
        extra = () if stand_in else self.own_headers()
        return send_response(self.raw, self._to_server, stand_in or response, extra, before_the_end)

    async def replace_error(self, error: Exception | None = None) -> bool:
        """Sends any stand-in as the app has failed. Returns whether the client has had one."""
        if response := self.stand_in_for_error(error):
            await send_response(self.raw, self._to_server, response)
        return self.is_replaced

    async def _amend(self, message: Message) -> Message:
        """Returns what to send for a message that needs more than recording. It may be empty."""
        if self.is_replaced or await self._is_withheld(message):
            return {}
        if message["type"] == _START:
            message = await self._settle(message)
            if self.escaped:
                return {}
            self.permit.respond(message["status"])
            if self.permit.route.stand_in and await self._is_replaced(message):
                return {}
            self._start = self._with_rate_headers(message)
            return self._start
        is_last = message["type"] in BODIES and not message.get("more_body")
        if self.recorder and message["type"] in BODIES:
            self.recorder.add(
                message.get("body", b"") if message["type"] == _BODY else None, is_last
            )
        if is_last and self.is_passed_on and self._has_unread_body():
            message = await self._discard_before(message)
        self._note_chunk(message)
        return message

    async def _is_replaced(self, start: Message) -> bool:
        headers = _decoded(start)
        if response := self.stand_in_for(start["status"], headers):
            self.permit.first_chunk(is_empty=True)
            await send_response(self.raw, self._to_server, response)
            self.permit.is_complete = True
        elif self.recorder:
            self.recorder.start(start["status"], headers)
            if start.get("trailers"):
                self.recorder.add(None, is_last=True)
        return self.is_replaced

    def _note_chunk(self, message: Message) -> None:
        kind, body = message["type"], message.get("body")
        if kind in BODIES and (body or not message.get("more_body")):
            self.permit.first_chunk(is_empty=kind == _BODY and not body)

    async def _is_withheld(self, message: Message) -> bool:
        kept, kind = self.kept_back, message["type"]
        if self.escaped or kept is None:
            return bool(self.escaped)
        if kind == _START and message["status"] == SERVER_ERROR:
            self.note_error()  # it can be seen only now
        elif kind == _BODY and not message.get("body") and message.get("more_body"):
            return True
        # An inner middleware may end a stream that a refusal has broken off, and only then raise.
        if kind == _START or (kind == _BODY and not message.get("body") and self.refused):
            kept.append(message)
            return True
        if kept:
            await self.let_start_go(at_once=True)
        return False

    async def _settle(self, start: Message) -> Message:
        """Makes any refund before the start is sent, as the client may ask again at once."""
        status, headers = start["status"], []
        if status == SERVER_ERROR:
            self.note_error()
            if self.escaped:
                return start
        start = {**start, "headers": list(start.get("headers", ()))}  # they may be an iterator
        if status in self.permit.route.options.free_statuses:
            headers = _decoded(start)
        if wait := self.settle(status, headers):
            await wait.wait()
        return start

    def _with_rate_headers(self, start: Message) -> Message:
        """Returns a copy, as the app may send the same message again."""
        if (values := rate_values(self.permit, self.inner)) is None:
            return start
        limit, left, reset = values
        ours = (_LIMIT, b"%d" % limit), (_REMAINING, b"%d" % left), (_RESET, b"%d" % reset)
        return {**start, "headers": with_rate_headers(start.get("headers", ()), ours)}

    async def _receive_upload(self) -> Message:
        if self.is_watched and not self._stream and descriptors.is_multiplexed(self.raw):
            self._stream = StreamUpload(self.from_server)
            self.from_server = self._stream.receive
        self.begin_read()
        message: Message = {}
        try:
            message = await self.from_server()
        finally:
            self.end_read(len(message.get("body", b"")))
        self.is_uploaded = not message.get("more_body")
        return {"type": "http.disconnect"} if self.is_cut else message

    def _has_unread_body(self) -> bool:
        return not self.is_uploaded and discarding.has_a_body_to_discard(self)

    async def _discard_before(self, last: Message) -> Message:
        """Sends a refusal's last chunk, discards the request's body, and returns a new end."""
        self.close()
        await self._to_server({**last, "more_body": True})
        await self._discard_body()
        return {"type": _BODY, "body": b""}

    async def _discard_body(self) -> None:
        left, is_shared = discarding.MOST_BYTES, descriptors.is_multiplexed(self.raw)
        with anyio.move_on_after(discarding.MOST_SECONDS) as limit, suppress(OSError):
            while left > 0 and (message := await self.from_server()).get("more_body"):
                left -= len(message.get("body", b""))
                if is_shared:  # it holds up no other request, and stopping may end them
                    limit.deadline = anyio.current_time() + discarding.MOST_SECONDS


def _decoded(message: Message) -> list[tuple[str, str]]:
    return [(k.decode("latin-1"), v.decode("latin-1")) for k, v in message.get("headers", ())]
