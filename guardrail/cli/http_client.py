"""The load generator's HTTP/1.1 client, which sends one request many times through a pool."""

import asyncio
import socket
import ssl
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import quote, urlsplit

import h11

_DEFAULT_PORTS = {"http": 80, "https": 443}
_SPARE_DESCRIPTORS = 128
_END_OF_MESSAGE = h11.EndOfMessage()


class PreparedRequest:
    """A request with its host and port. Raises ValueError if it could never be sent."""

    def __init__(
        self, url: str, method: str, headers: Mapping[str, str], body: bytes, keep_alive: bool
    ) -> None:
        parts = urlsplit(url)
        if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
            raise ValueError(f"{url!r} is not a URL; write one like http://127.0.0.1:8000/path")
        if parts.username is not None:
            raise ValueError("a user in the URL is not sent; give an Authorization header")
        self.host, self.port = parts.hostname, parts.port or _DEFAULT_PORTS[parts.scheme]
        self.uses_tls, self.body = parts.scheme == "https", body
        all_headers = {"host": parts.netloc.encode("idna").decode(), "user-agent": "guardrail-load"}
        if body or method.upper() in ("POST", "PUT", "PATCH"):
            all_headers["content-length"] = str(len(body))
        if not keep_alive:
            all_headers["connection"] = "close"
        all_headers |= {name.lower(): value for name, value in headers.items()}
        path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        try:
            self.head = h11.Request(
                method=method.upper(),
                target=quote(path, safe="%/?:@!$&'()*+,;=[]"),
                headers=list(all_headers.items()),
            )
            self.encode(h11.Connection(h11.CLIENT))
        except (h11.LocalProtocolError, UnicodeError) as error:
            raise ValueError(f"this request cannot be sent: {error}") from None

    def encode(self, http: h11.Connection) -> bytes:
        """Returns the request's bytes, and advances the connection's h11 state past it."""
        data = http.send(self.head)
        if self.body:
            data += http.send(h11.Data(self.body))
        return data + http.send(_END_OF_MESSAGE)


class _Connection(asyncio.Protocol):
    """One HTTP/1.1 connection, which carries one request at a time and discards response bodies."""

    def __init__(self) -> None:
        self.http = h11.Connection(h11.CLIENT)
        self.is_open, self.has_received_data = True, False
        self._pending: asyncio.Future[h11.Response] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport: asyncio.Transport = transport  # type: ignore[assignment]

    def send(self, request: PreparedRequest) -> "asyncio.Future[h11.Response]":
        self._pending, self.has_received_data = asyncio.get_running_loop().create_future(), False
        self.transport.write(request.encode(self.http))
        return self._pending

    def data_received(self, data: bytes) -> None:
        pending = self._pending
        if pending is None or pending.done():  # unsolicited, such as a 408 to an idle connection
            self.close()
            return
        self.has_received_data |= bool(data)
        self.http.receive_data(data)
        try:
            while not isinstance(event := self.http.next_event(), h11.EndOfMessage):
                if isinstance(event, h11.Response):
                    self._response = event
                elif event is h11.NEED_DATA:
                    return
                elif not isinstance(event, h11.Data | h11.InformationalResponse):
                    raise h11.RemoteProtocolError("no response")
            pending.set_result(self._response)
        except h11.RemoteProtocolError:
            problem = "the response is not HTTP" if data else "connection closed early"
            pending.set_exception(ConnectionError(problem))

    def connection_lost(self, error: Exception | None) -> None:
        self.is_open = False
        if error and self._pending and not self._pending.done():
            self._pending.set_exception(error)
        else:
            self.data_received(b"")  # end of file completes a body that has no length

    def prepare_for_reuse(self) -> bool:
        """Readies the connection for another request, and returns whether it can take one."""
        if ready := self.is_open and self.http.our_state is self.http.their_state is h11.DONE:
            self.http.start_next_cycle()
        return ready

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self.transport.abort()


class ConnectionPool:
    """Keep-alive connections for sending one request repeatedly.

    Callers hold `semaphore` during `fetch`, which bounds the number of connections. Creating a pool
    raises OSError if the host is unknown.
    """

    def __init__(self, request: PreparedRequest, size: int, verify: bool) -> None:
        self._request = request
        self.semaphore = asyncio.Semaphore(_reserve_descriptors(size))
        self._idle: list[_Connection] = []
        # Looked up once, or each new connection would wait for a thread.
        address_info = socket.getaddrinfo(request.host, request.port, type=socket.SOCK_STREAM)
        self._addresses = [str(each[4][0]) for each in address_info]
        self._tls = ssl.create_default_context() if request.uses_tls else None
        if self._tls and not verify:
            self._tls.check_hostname, self._tls.verify_mode = False, ssl.CERT_NONE

    async def fetch(self) -> h11.Response:
        """Sends the request and waits for the whole response. Raises OSError if that fails."""
        while self._idle:
            if (connection := self._idle.pop()).is_open:
                try:
                    return await self._send_on(connection)
                except OSError:
                    # A server may close an idle connection just as it is used again.
                    if connection.has_received_data or self._request.head.method not in (
                        b"GET",
                        b"HEAD",
                    ):
                        raise
                    break
        return await self._send_on(await self._connect())

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def _send_on(self, connection: _Connection) -> h11.Response:
        try:
            response = await connection.send(self._request)
        except BaseException:
            connection.close()
            raise
        if connection.prepare_for_reuse():
            self._idle.append(connection)
        else:
            connection.close()
        return response

    async def _connect(self) -> _Connection:
        """Tries the host's addresses in turn. Later connections use the one that worked."""
        *others, last = self._addresses
        for address in others:
            with suppress(OSError):
                return await self._connect_to(address)
        return await self._connect_to(last)

    async def _connect_to(self, address: str) -> _Connection:
        name = self._request.host if self._tls else None
        _, connection = await asyncio.get_running_loop().create_connection(
            _Connection, address, self._request.port, ssl=self._tls, server_hostname=name
        )
        self._addresses = [address]
        return connection


def _reserve_descriptors(wanted: int) -> int:
    """Raises the open-file limit as far as needed and allowed. Returns how many connections fit."""
    try:
        import resource
    except ImportError:  # Windows
        return wanted
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = wanted + _SPARE_DESCRIPTORS
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return wanted
    with suppress(OSError, ValueError):
        raised = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    return max(1, soft - _SPARE_DESCRIPTORS)
