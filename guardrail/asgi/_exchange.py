"""One ASGI request: watches the messages that pass, and changes none of them."""

from collections.abc import Awaitable

from guardrail._adapter.asgi import Message, Receive, Scope, Send, header, send_reply
from guardrail._admission.marks import CALLS, excuse
from guardrail._admission.permit import Permit
from guardrail._admission.refusal import RATE_HEADERS, Refusal
from guardrail._policies.overload.backlog import Wait
from guardrail.asgi._waits import WaitReader

_LIMIT, _REMAINING, _RESET = (name.lower().encode() for name in RATE_HEADERS)
_BODY = {"http.response.body", "http.response.zerocopysend", "http.response.pathsend"}


class Exchange(Permit):
    """The middleware sets these four."""

    __slots__ = ("scope", "from_server", "to_server", "waits")

    scope: Scope
    from_server: Receive
    to_server: Send
    waits: WaitReader

    def header(self, name: str) -> str | None:
        return header(self.scope, name)

    def peer(self) -> str | None:
        client = self.scope.get("client")
        return client[0] if client else None

    def wait(self) -> Wait | None:
        return self.waits.read(self.scope, self.from_server)

    def refuse(self, refusal: Refusal) -> Awaitable[None]:
        if CALLS in self.scope:
            excuse(self.scope[CALLS])
        return send_reply(self.scope, self.to_server, refusal.reply, self.cors_headers())

    async def receive(self) -> Message:
        if self.uploaded:
            message = await self.from_server()
        else:
            self.pause()
            try:
                message = await self.from_server()
            finally:
                self.resume()
            self.uploaded = not message.get("more_body")
        if message["type"] == "http.disconnect":
            self.client_left = True
        return message

    async def send(self, message: Message) -> None:
        to_server = self.to_server
        try:
            if message["type"] == "http.response.start":
                self.answered(message["status"])
                if self.rate_figures is not None and not self.route.shadow:
                    limit, remaining, reset = self.rate_figures
                    message = {**message}  # the app may send the same one again
                    message["headers"] = [
                        *message.get("headers", ()),
                        (_LIMIT, f"{limit}".encode()),
                        (_REMAINING, f"{remaining}".encode()),
                        (_RESET, f"{reset}".encode()),
                    ]
                await to_server(message)
            else:
                await to_server(message)
                if message["type"] in _BODY and not message.get("more_body"):
                    self.complete = True
        except OSError:  # how ASGI 2.4 tells of a disconnect
            self.client_left = True
            raise
