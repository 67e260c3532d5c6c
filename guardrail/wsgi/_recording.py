"""A WSGI body on a route whose responses may be recorded, or replaced by a stand-in."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice

from guardrail.wsgi._exchange import Exchange
from guardrail.wsgi._protocol import close_body


class _ReadAhead:
    """A body of which a part has been read. Closing it closes the app's."""

    def __init__(self, result: Iterable[bytes], chunks: Iterable[bytes]) -> None:
        self._result, self._chunks = result, chunks
        self._callbacks = getattr(result, "_callbacks", ())  # see `_has_work_on_close`

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._chunks)

    def close(self) -> None:
        close_body(self._result)


def recorded_or_replaced(result: Iterable[bytes], exchange: Exchange) -> Iterable[bytes]:
    """Returns the body to send. One that is recorded is read now, so no slow client holds it up."""
    chunks, read = None, list[bytes]()
    try:
        if not exchange.permit.status:  # a generator starts its response with its first chunk
            read += islice(chunks := iter(result), 1)
            if exchange.escaped:
                raise exchange.escaped
        if (recorder := exchange.recorder) and recorder.is_recording:
            # Django's own responses have no length unless a middleware adds it.
            if isinstance(result, list | tuple) or getattr(result, "streaming", True) is False:
                read += (chunks := chunks or iter(result))
                recorder.add(b"".join(read), is_last=True)
            else:
                recorder.add(b"".join(read), is_last=False)
                while recorder.is_recording:
                    chunk = next(chunks := chunks or iter(result), None)
                    read += [chunk] if chunk else []
                    recorder.add(chunk or b"", is_last=chunk is None)
        if recorder:
            recorder.end(exchange.response_headers)
    except BaseException:
        close_body(result)
        raise
    if exchange.replacement:
        close_body(result)
        return exchange.replacement
    if chunks is None or type(result) in (list, tuple):
        return result
    return _ReadAhead(result, chain(read, chunks))
