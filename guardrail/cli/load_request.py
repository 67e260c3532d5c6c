"""Sends the load generator's one request through aiohttp, and names what went wrong with it."""

import os
import re
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t -~]*")
_LONGEST_RESPONSE_HEADER = 65_536

# The status and the Guardrail-Reason header, or else why there is no whole response.
Reply = tuple[int | None, str | None, str | None]


class LoadRequest:
    """The request that a run repeats.

    Raises ValueError if it could never be sent, and OSError if its host is unknown.
    """

    def __init__(
        self, url: str, method: str, headers: Mapping[str, str], body: bytes, verify: bool
    ) -> None:
        self._url, self._method, self._body = _parse_url(url), method.upper(), body
        self._headers = {"user-agent": "guardrail-load"}
        self._headers |= {name.lower(): value for name, value in headers.items()}
        _check_sendable(self._method, self._headers, body)
        socket.getaddrinfo(self._url.raw_host, self._url.port)
        self._tls = verify and self._url.scheme == "https" and ssl.create_default_context()

    @asynccontextmanager
    async def sender(self, keep_alive: bool) -> AsyncIterator[Callable[[], Awaitable[Reply]]]:
        """Yields a function that sends the request once. Closes its connections on exit."""
        tracing = aiohttp.TraceConfig()
        tracing.on_connection_reuseconn.append(_record_reuse)
        async with self._session(keep_alive, [tracing]) as usual, self._session(False, []) as fresh:
            yield partial(self._send, usual, fresh)

    def _session(
        self, keep_alive: bool, tracing: list[aiohttp.TraceConfig]
    ) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, force_close=not keep_alive, ssl=self._tls, ttl_dns_cache=None
            ),
            headers=self._headers,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type"),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None),
            auto_decompress=False,
            trust_env=False,
            max_field_size=_LONGEST_RESPONSE_HEADER,
            middlewares=[_prevent_retry],
            trace_configs=tracing,
        )

    async def _send(self, session: aiohttp.ClientSession, fresh: aiohttp.ClientSession) -> Reply:
        connection = {"is_reused": False}
        try:
            async with session.request(
                self._method,
                self._url,
                data=self._body or None,
                allow_redirects=False,
                trace_request_ctx=connection,
            ) as response:
                while await response.content.readany():
                    pass
            return response.status, response.headers.get("Guardrail-Reason") or None, None
        except _NoResponse as failure:
            # A server may close an idle connection just as it is used again.
            if connection["is_reused"] and self._method in ("GET", "HEAD"):
                return await self._send(fresh, fresh)
            return None, None, str(failure)
        except (aiohttp.ClientError, HttpProcessingError) as error:
            return None, None, _describe_error(error)


class _NoResponse(Exception):
    """The connection failed before a response began."""


async def _prevent_retry(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Replaces the errors on which aiohttp would send the request again, and double the load."""
    try:
        return await send(request)
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise _NoResponse(_describe_error(error)) from None


async def _record_reuse(session: object, trace: SimpleNamespace, event: Any) -> None:
    trace.trace_request_ctx["is_reused"] = True


def _describe_error(error: Exception) -> str:
    cause = error.__cause__ if isinstance(error.__cause__, OSError) else error
    if isinstance(cause, ssl.SSLError):
        return f"TLS: {getattr(cause, 'verify_message', None) or cause.reason}"
    if isinstance(cause, OSError) and cause.errno:
        return os.strerror(cause.errno).lower()
    if isinstance(error, aiohttp.ClientResponseError | HttpProcessingError):
        return "the response is not HTTP"
    return "connection closed early"


def _parse_url(url: str) -> URL:
    """Returns the URL with its path as it was written, which aiohttp would normalise."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(f"{url!r} is not a URL; write one like http://127.0.0.1:8000/path")
    if parts.username is not None:
        raise ValueError("a user in the URL is not sent; give an Authorization header")
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    return URL(str(URL(url).origin()) + quote(target, safe="%/?:@!$&'()*+,;=[]"), encoded=True)


def _check_sendable(method: str, headers: Mapping[str, str], body: bytes) -> None:
    """Raises ValueError for a bad method or header, which aiohttp finds only once connected."""
    if not _TOKEN.fullmatch(method):
        raise ValueError(f"this request cannot be sent: {method!r} is not a method")
    for name, value in headers.items():
        if not (_TOKEN.fullmatch(name) and _HEADER_VALUE.fullmatch(value)):
            raise ValueError(f"this request cannot be sent: {name!r} has an illegal character")
        if name == "transfer-encoding" or (name == "content-length" and value != str(len(body))):
            raise ValueError(f"this request cannot be sent: leave {name!r} to the command")
