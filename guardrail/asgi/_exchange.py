"""One ASGI request's messages. They are watched for its permit, and passed on unchanged."""

from collections.abc import Awaitable

from guardrail._adapter.asgi import Message, Receive, Scope, Send, header, send_response
from guardrail._admission.marks import PERMITS, mark_ignored
from guardrail._admission.permit import Permit
from guardrail._admission.refusal import RATE_HEADERS, Refusal, Response
from guardrail._signals.wait import Wait
from guardrail.asgi._waits import AsgiWaitReader

_LIMIT, _REMAINING, _RESET = (name.lower().encode() for name in RATE_HEADERS)
_BODY = {"http.response.body", "http.response.zerocopysend", "http.response.pathsend"}


class Exchange:
    """The `Request` that the permit sees, and the `receive` and `send` that the app gets."""

    blocks_a_thread = False

    def __init__(
        self, permit: Permit, scope: Scope, receive: Receive, send: Send, waits: AsgiWaitReader
    ) -> None:
        self.permit = permit
        self.scope = scope
        self.from_server = self._from_socket = receive  # the first may come to read ahead
        self.is_uploaded = False
        self._to_server = send
        self._waits = waits

    def header(self, name: str) -> str | None:
        return header(self.scope, name)

    def peer(self) -> str | None:
        client = self.scope.get("client")
        return client[0] if client else None

    def wait(self) -> Wait | None:
        return self._waits.read((self.scope, self._from_socket))[1]

    def has_left(self) -> bool:
        return self._waits.has_left((self.scope, self._from_socket))

    def may_wait(self) -> bool:
        return True

    async def receive(self) -> Message:
        if self.is_uploaded:
            message = await self.from_server()
        else:
            self.permit.pause()
            try:
                message = await self.from_server()
            finally:
                self.permit.resume()
            self.is_uploaded = not message.get("more_body")
        if message["type"] == "http.disconnect":
            self.permit.client_left = True
        return message

    async def send(self, message: Message) -> None:
        permit, kind = self.permit, message["type"]
        is_last = kind in _BODY and not message.get("more_body")
        if kind == "http.response.start":
            permit.record(status=message["status"])
            if permit.rate_values:
                limit, remaining, reset = permit.rate_values
                message = {**message}  # the app may send the same one again
                message["headers"] = [
                    *message.get("headers", ()),
                    (_LIMIT, b"%d" % limit),
                    (_REMAINING, b"%d" % remaining),
                    (_RESET, b"%d" % reset),
                ]
        elif is_last or message.get("body"):
            permit.first_chunk(
                self, is_empty=kind == "http.response.body" and not message.get("body")
            )
        try:
            await self._to_server(message)
        except OSError:  # how ASGI 2.4 tells of a disconnect
            permit.client_left = True
            raise
        if is_last:
            permit.response_is_complete = True

    def refuse(self, refusal: Refusal) -> Awaitable[None]:
        if PERMITS in self.scope:
            mark_ignored(self.scope)  # it is no failure to the guards around this one
        return self.respond(refusal.response)

    def respond(self, response: Response) -> Awaitable[None]:
        """Sends a response of the guard's own."""
        cors = self.permit.route.state.cors
        headers = cors.headers(self.header("origin")) if cors else ()
        return send_response(self.scope, self._to_server, response, headers)
