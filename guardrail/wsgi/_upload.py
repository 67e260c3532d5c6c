"""`wsgi.input`, with the time spent waiting for the client kept out of the route's latency."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from guardrail._core.request import CutOff
from guardrail.wsgi._exchange import Exchange


class Upload:
    """Wraps the server's stream, and tells the exchange of each read."""

    def __init__(self, stream: Any, exchange: Exchange, length: str | None) -> None:
        self._stream, self._exchange = stream, exchange
        self._expected = int(length) if length and length.isdecimal() and len(length) < 20 else 0

    def read(self, *size: Any, **named: Any) -> Any:
        return self._timed(self._stream.read, *size, **named)

    def readline(self, *size: Any, **named: Any) -> Any:
        return self._timed(self._stream.readline, *size, **named)

    def readlines(self, *hint: Any, **named: Any) -> list[bytes]:
        lines: list[bytes] = self._timed(self._stream.readlines, *hint, **named)
        return lines

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        line: bytes = self.readline()
        if not line:
            raise StopIteration
        return line

    def __getattr__(self, name: str) -> Any:
        """Gives an optional method only if the stream has it, since apps test for those."""
        found = getattr(self._stream, name)
        return partial(self._timed, found) if name in ("readinto", "read1", "readall") else found

    def _timed(self, read: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        exchange, size = self._exchange, 0
        asked = arguments[0] if arguments and isinstance(arguments[0], int) else -1
        exchange.begin_read(self._expected if asked < 0 else asked)
        try:
            got = read(*arguments, **named)
            if exchange.is_cut:
                raise CutOff
            pieces = got if isinstance(got, list) else [got or b""]
            size = got if isinstance(got, int) else sum(map(len, pieces))
        except Exception:
            exchange.permit.client_left = True
            raise
        finally:
            exchange.end_read(size)
        self._expected -= size
        if not size and self._expected > 0 and 0 not in arguments:
            exchange.permit.client_left = True  # the body ended early
        return got
