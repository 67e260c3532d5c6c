"""A WebSocket. Under a "WEBSOCKET /path" rule it holds its slots for as long as it is open."""

from guardrail._adapter.asgi import App, Message
from guardrail._core.counters import ABANDONED, SUCCESS
from guardrail._core.refusal import Refusal, refused_in
from guardrail.asgi._exchange import Exchange

_DENIAL = "websocket.http.response"
_STATUS_OF = {"websocket.accept": 101, "websocket.close": 403}
_REFUSED = 4429  # a close code. Daphne cannot send the standard one, 1013


class WebSocketExchange(Exchange):
    """An exchange whose response is the answer to the handshake."""

    _is_open = False

    async def run(self, app: App) -> None:
        try:
            await app(self.raw, self.from_server, self.send)
        except Exception as error:
            if not (self._is_open and refused_in(error)):
                raise
            await self._to_server({"type": "websocket.close", "code": _REFUSED})
        if self.permit.outcome is None:
            self.permit.record(SUCCESS if self.permit.status else ABANDONED)

    async def send(self, message: Message) -> None:
        permit = self.permit
        self._is_open = message["type"] in ("websocket.accept", "websocket.send")
        status = _STATUS_OF.get(message["type"]) or message.get("status")
        if status and not permit.status:
            if wait := self.settle(status, ()):
                await wait.wait()
            permit.respond(status)
            permit.is_complete = True  # how the connection ends says nothing of the route
        await self._to_server(message)

    def keep_start_back(self) -> None:
        """Does nothing: a refusal closes a WebSocket that is open."""

    async def refuse(self, refusal: Refusal) -> None:
        """Refuses with a real status where the server can. Otherwise the client gets a 403."""
        send, response = self._to_server, refusal.response
        if _DENIAL not in (self.raw.get("extensions") or ()):
            await send({"type": "websocket.close", "code": _REFUSED})
            return
        headers = response.raw_headers.copy()
        await send({"type": f"{_DENIAL}.start", "status": response.status, "headers": headers})
        await send({"type": f"{_DENIAL}.body", "body": response.body})
