"""A WSGI response on its way out. The permit is held until the app is done, and no longer."""

from collections.abc import Iterable, Iterator, Sized
from types import SimpleNamespace
from typing import Any, cast

from guardrail._adapter.exchange import reset_current, set_current
from guardrail._core.counters import FAILURE
from guardrail._core.request import CutOff
from guardrail._core.response import Headers
from guardrail.wsgi._exchange import Exchange
from guardrail.wsgi._protocol import close_body
from guardrail.wsgi._recording import recorded_or_replaced


def watched_body(result: Iterable[bytes], exchange: Exchange, on_a_server: bool) -> Iterable[bytes]:
    """Returns what to give the server for the app's result, whose end releases the permit."""
    if exchange.permit.route.stand_in:
        result = recorded_or_replaced(result, exchange)
    if type(result) in (list, tuple):  # nothing is left to run
        _end(exchange, is_empty=False)
        exchange.close()
        return result
    wrapper = exchange.raw.get("wsgi.file_wrapper")
    if wrapper and _is_file(result, wrapper):
        exchange.permit.first_chunk()
        _begin_write(exchange, _content_length(exchange.response_headers))
        _release_on_close(result, exchange)
        return result
    return (SizedBody if hasattr(result, "__len__") else Body)(result, exchange, on_a_server)


def _end(exchange: Exchange, is_empty: bool) -> None:
    if not exchange.permit.status:
        exchange.permit.record(FAILURE)
    exchange.permit.first_chunk(is_empty)
    exchange.permit.is_complete = True


class Body:
    """A response body that releases its permit when it is closed, exhausted or fails.

    Test clients may read one chunk and never close, so reaching Content-Length releases it too.
    """

    __slots__ = ("_result", "_exchange", "_on_a_server", "_chunks", "_sent", "_length", "_closed")

    def __init__(self, result: Iterable[bytes], exchange: Exchange, on_a_server: bool) -> None:
        self._result, self._exchange, self._on_a_server = result, exchange, on_a_server
        self._chunks: Iterator[bytes] | None = None
        self._sent, self._closed = 0, False
        self._length: float | None = None

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        exchange, permit = self._exchange, self._exchange.permit
        token = set_current(exchange)  # the server may call from any context
        try:
            if exchange.sending_since is not None:
                exchange.sending_since, exchange.moved = None, exchange.moved + exchange.pending
            if exchange.is_cut:
                raise CutOff
            if self._chunks is None:
                self._chunks = iter(self._result)
            try:
                chunk = next(self._chunks)
            finally:
                if exchange.is_special and exchange.escaped:  # its start came only now
                    raise exchange.escaped
        except StopIteration:
            if not permit.is_complete:
                self._delivered()
            raise
        except BaseException as error:
            if (body := exchange.fail(error)) is None:
                raise
            self._chunks = iter(body)
            return next(self._chunks)
        finally:
            reset_current(token)
        if self._length is None and permit.status:
            self._length = _content_length(exchange.response_headers)
        if chunk and not self._sent:
            permit.first_chunk()
        self._sent += len(chunk)
        if self._length is not None and self._sent >= self._length:
            # Before the client has it, so that its next request finds the slot free.
            self._delivered()
        else:
            _begin_write(exchange, len(chunk))
        return chunk

    def close(self) -> None:
        if self._closed:
            return
        self._closed, exchange = True, self._exchange
        exchange.sending_since, token = None, set_current(exchange)
        try:
            close_body(self._result)
        finally:
            reset_current(token)
            if not exchange.permit.is_released:
                exchange.close()

    def __del__(self) -> None:
        # The collector can run while this very thread holds the lock, so it only queues.
        if not self._exchange.permit.is_released:
            self._exchange.permit.route.deferred.append(self._exchange.close)

    def _delivered(self) -> None:
        exchange = self._exchange
        if not exchange.permit.is_complete:
            _end(exchange, is_empty=True)
            holds_slots = exchange.permit.route.left or exchange.holds
            if not (holds_slots and self._on_a_server and _has_work_on_close(self._result)):
                exchange.close()


class SizedBody(Body):
    """A body that has a length. waitress derives Content-Length from a length of 1."""

    __slots__ = ()

    def __len__(self) -> int:
        assert isinstance(self._result, Sized)
        return len(self._result)


def _begin_write(exchange: Exchange, size: float) -> None:
    """Records that the server now sends that much, and waits for the client to take it."""
    if exchange.is_watched:
        exchange.pending, exchange.sending_since = size, exchange.permit.clock()


def _content_length(headers: Headers) -> float:
    for name, value in headers:
        if name.lower() == "content-length" and value.isdecimal():
            return int(value)
    return float("inf")


def _has_work_on_close(result: object) -> bool:
    """Returns whether Flask's `call_on_close` has work to do. Only Werkzeug's internals show it."""
    for callback in getattr(result, "_callbacks", ()):
        if getattr(getattr(callback, "__self__", None), "_on_close", None):
            return True
    return False


def _is_file(result: object, wrapper: object) -> bool:
    # uWSGI's wrapper is a function, which returns the file itself.
    return isinstance(result, wrapper) if isinstance(wrapper, type) else hasattr(result, "fileno")


def _release_on_close(result: Any, exchange: Exchange) -> None:
    """Replaces a file wrapper's `close`, as servers use sendfile only for their own object."""
    inner = SimpleNamespace(close=getattr(result, "close", None))
    body = Body(cast(Any, inner), exchange, on_a_server=True)
    try:
        result.close = body.close
    except AttributeError:
        exchange.close()
