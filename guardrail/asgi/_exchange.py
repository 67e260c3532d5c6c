"""One ASGI request's messages. They are watched for its permit, and passed on unchanged."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio

from guardrail._adapter import discarding
from guardrail._adapter.asgi import Message, Receive, Scope, Send, header, send_response
from guardrail._adapter.escaped import note_own_answer, refusal_behind, tell_outer_guards
from guardrail._adapter.taking_steps import take_async
from guardrail._cap.stalls import CutOff, Transfer
from guardrail._clients import descriptors
from guardrail._core.permit import Permit
from guardrail._core.refusal import RATE_HEADERS, SERVER_ERROR, Refusal
from guardrail._core.response import Response
from guardrail._overload.signals.wait import QueueWait
from guardrail._rate_limit.free_responses import Url, is_free
from guardrail._rate_limit.headers import with_rate_headers
from guardrail._routing.pattern import WEBSOCKET
from guardrail.asgi._peers import connected_peer
from guardrail.asgi._waits import AsgiWaitReader

_LIMIT, _REMAINING, _RESET = (name.lower().encode() for name in RATE_HEADERS)
_BODY = {"http.response.body", "http.response.zerocopysend", "http.response.pathsend"}


class Exchange:
    """The `Request` that the permit sees, and the `receive` and `send` that the app gets."""

    blocks_a_thread, has_client = False, True
    transfer: Transfer | None = None
    escaped: BaseException | None = None
    _wait: QueueWait | None = None

    def __init__(
        self, permit: Permit, scope: Scope, receive: Receive, send: Send, waits: AsgiWaitReader
    ) -> None:
        self.permit = permit
        self.scope, self._path = scope, scope["path"]  # a router may change the scope's
        self.from_server = self._from_socket = receive  # the first may come to read ahead
        self.is_uploaded = False
        self._to_server = send
        self._waits = waits
        if permit.route.cuts_stalls:
            self.transfer = Transfer(descriptors.of_asgi, receive)

    @property
    def raw(self) -> Scope:
        return self.scope

    def target(self) -> tuple[str, str]:
        return self.scope.get("method", WEBSOCKET), self._path

    def header(self, name: str) -> str | None:
        return header(self.scope, name)

    def header_lines(self, name: str) -> list[str]:
        exact = name.encode()
        wanted = exact.replace(b"_", b"-")  # some frameworks read both spellings as one
        lines = [
            (key, value.decode("latin-1"))
            for key, value in self.scope.get("headers", ())
            if len(key) == len(wanted) and key.lower().replace(b"_", b"-") == wanted
        ]
        if len(lines) > 2:
            own = [each for each in lines if each[0].lower() == exact]
            lines = [lines[0], lines[-1], *own[:1], *own[-1:]]
        return [value for _, value in lines]

    def peer(self) -> str | None:
        client = self.scope.get("client")
        return client[0] if client else None

    def connected_peer(self) -> str | None:
        return connected_peer(self.scope, self._from_socket, self._to_server)

    def wait(self) -> QueueWait | None:
        self._wait = self._wait or self._waits.read((self.scope, self._from_socket))[1]
        return self._wait

    def has_left(self) -> bool:
        return self._waits.has_left((self.scope, self._from_socket))

    def may_wait(self) -> bool:
        return True

    async def receive(self) -> Message:
        message = await (self.from_server() if self.is_uploaded else self._receive_upload())
        if message["type"] == "http.disconnect":
            self.permit.client_left = True
        return message

    async def send(self, message: Message) -> None:
        permit, transfer, kind = self.permit, self.transfer, message["type"]
        is_last = kind in _BODY and not message.get("more_body")
        if self.escaped:
            return
        if is_last and permit.is_passed_on and self._has_unread_body():
            permit.release()
            await self._to_server({**message, "more_body": True})
            await self._discard_body()
            message = {"type": "http.response.body", "body": b""}
        if kind == "http.response.start":
            if message["status"] == SERVER_ERROR:
                self.escaped = refusal_behind()
            if self.escaped:
                return
            if permit.saw_a_refusal:
                note_own_answer(permit, message["status"])
            if message["status"] in permit.route.free_statuses:
                message = await self._refund_if_free(message)
            if permit.counts_by_status:
                await self.settle(message["status"])
            permit.record(status=message["status"])
            if permit.rate_values:
                limit, left, reset = permit.rate_values
                ours = (_LIMIT, b"%d" % limit), (_REMAINING, b"%d" % left), (_RESET, b"%d" % reset)
                # A copy, as the app may send the same one again.
                message = {
                    **message,
                    "headers": with_rate_headers(message.get("headers", ()), ours),
                }
        elif is_last or message.get("body"):
            permit.first_chunk(
                self, is_empty=kind == "http.response.body" and not message.get("body")
            )
        try:
            if transfer and permit.slots:
                transfer.moved += (size := len(message.get("body", b"")))
                transfer.pending = max(size, transfer.pending)  # it may wait for an earlier one
                transfer.sending_since = permit.clock()
            await self._to_server(message)
            if transfer and transfer.is_cut:
                raise CutOff
        except OSError:  # how ASGI 2.4 tells of a disconnect
            permit.client_left = True
            raise
        finally:
            if transfer:
                transfer.sending_since = None
        if is_last:
            permit.response_is_complete = True

    async def settle(self, status: int) -> None:
        """Gives back what that status does not count, before the client can ask again."""
        if step := self.permit.refund(is_awaited=True, status=status):
            await take_async(step, self.scope)

    def refuse(self, refusal: Refusal) -> Awaitable[None]:
        tell_outer_guards(self.scope)
        return self.respond(
            refusal.response, self._discard_body if self._has_unread_body() else None
        )

    def respond(
        self, response: Response, before_the_end: Callable[[], Awaitable[None]] | None = None
    ) -> Awaitable[None]:
        """Sends a response of the guard's own."""
        cors = self.permit.route.state.cors
        headers = cors.headers(self.header("origin")) if cors else ()
        if values := self.permit.rate_values:  # it was counted, as one that times out is
            headers = [*headers, *zip(RATE_HEADERS, map(str, values), strict=True)]
        return send_response(self.scope, self._to_server, response, headers, before_the_end)

    async def _receive_upload(self) -> Message:
        permit, transfer = self.permit, self.transfer
        permit.pause()
        if transfer and permit.slots:
            transfer.begin_read(permit.clock())
        message: Message = {}
        try:
            message = await self.from_server()
        finally:
            if transfer:
                transfer.end_read(permit.clock, len(message.get("body", b"")))
            permit.resume()
        self.is_uploaded = not message.get("more_body")
        return {"type": "http.disconnect"} if transfer and transfer.is_cut else message

    async def _refund_if_free(self, start: Message) -> Message:
        """The client may follow a redirect at once, so the refund must be complete first."""
        scope, headers = self.scope, list(start.get("headers", ()))
        decoded = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers]
        root = scope.get("app_root_path", scope.get("root_path", ""))
        query = scope.get("query_string", b"").decode("latin-1")
        url = Url(scope.get("scheme", "http"), self.header("host") or "", root, self._path, query)
        has_handler = self.permit.route.has_handler
        has_run = has_handler and "endpoint" in scope  # Starlette's router has been reached
        is_so = not has_run and is_free(start["status"], decoded, url, has_handler)
        if is_so and (step := self.permit.refund(is_awaited=True)):
            await take_async(step, self.scope)
        return {**start, "headers": headers}

    def _has_unread_body(self) -> bool:
        return not self.is_uploaded and discarding.has_a_body_to_discard(self)

    async def _discard_body(self) -> None:
        left = discarding.MOST_BYTES
        with anyio.move_on_after(discarding.MOST_SECONDS), suppress(OSError):
            while left > 0 and (message := await self.from_server()).get("more_body"):
                left -= len(message.get("body", b""))
