"""A whole response of the guard's own, and the page that a browser gets in its place."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from http.client import responses as phrases
from math import ceil
from typing import Protocol

import mimeparse  # type: ignore[import-untyped, unused-ignore]

from guardrail._config.fallback import BODILESS_STATUSES

Headers = Sequence[tuple[str, str]]


class Recorder(Protocol):
    """Hears of a response as the app makes it. Call it with no lock held."""

    @property
    def is_recording(self) -> bool:
        """Whether it wants the rest of the body."""

    def start(self, status: int, headers: Headers) -> None: ...

    def add(self, chunk: bytes | None, is_last: bool) -> None:
        """Takes a part of the body, or None for one that cannot be read, such as a file's path."""

    def end(self, headers: Headers) -> None:
        """Takes the headers that were sent, with what outer middleware has added in place."""


Page = Callable[[int, int], str]  # from the status and Retry-After

_LONGEST_ACCEPT = 1000
_NOT_THE_PAGES = "Content-Type", "Content-Length", "Cache-Control"
_PAGE = (
    '<!doctype html><html lang="en"><meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta name="color-scheme" content="light dark">'
    "<title>{title}</title><h1>{title}</h1><p>{text} Please try again {when}.</p></html>\n"
)


class Response:
    """A whole response, in the forms that ASGI and WSGI want."""

    __slots__ = ("status", "status_line", "headers", "raw_headers", "body", "page")

    def __init__(
        self,
        status: int,
        body: bytes,
        content_type: str,
        headers: Headers = (),
        page: Page | None = None,
    ) -> None:
        self.status, self.body, self.page = status, body, page
        self.status_line = f"{status} {phrases.get(status, 'Unknown')}"
        content = [("Content-Type", content_type), ("Content-Length", str(len(body)))]
        if status in BODILESS_STATUSES:
            content, self.body = [], b""
        self.headers = [*content, ("Cache-Control", "no-store"), *headers]
        self.raw_headers = raw(self.headers)

    @classmethod
    def of(cls, status: int, headers: Headers, body: bytes) -> "Response":
        """An app's response, with its own headers and no others."""
        response = cls(status, b"", "")
        response.headers, response.raw_headers, response.body = [*headers], raw(headers), body
        return response

    def for_client(self, accept: str | None) -> "Response":
        """Its page, if it has one and the Accept header prefers HTML. Otherwise itself."""
        accept = (accept or "")[:_LONGEST_ACCEPT].lower()
        if not (self.page and "text/html" in accept and _prefers_html(accept)):
            return self
        headers = [each for each in self.headers if each[0] not in _NOT_THE_PAGES]
        html = self.page(self.status, int(dict(headers).get("Retry-After", 0)))
        return Response(
            self.status, html.encode(errors="replace"), "text/html; charset=utf-8", headers
        )

    def plus(self, headers: Headers) -> "Response":
        """A copy with more headers."""
        other = Response.__new__(Response)
        other.status, other.status_line = self.status, self.status_line
        other.body, other.page, other.headers = self.body, self.page, [*self.headers, *headers]
        other.raw_headers = self.raw_headers + raw(headers)
        return other


def raw(headers: Headers) -> list[tuple[bytes, bytes]]:
    """Headers as ASGI wants them."""
    return [(name.lower().encode("latin-1"), value.encode("latin-1")) for name, value in headers]


def usual_page(status: int, retry_after: int) -> str:
    title, text = "Service busy", "This service cannot take your request right now."
    if status == 429:
        title, text = "Too many requests", "You have sent more requests than this service allows."
    elif status == 504:
        title, text = "No answer in time", "This service took too long to answer."
    when = "in a few seconds" if retry_after < 10 else f"in {retry_after} seconds"
    for unit, seconds in ("minutes", 60), ("hours", 3600), ("days", 86_400):
        when = f"in {ceil(retry_after / seconds)} {unit}" if retry_after >= 2 * seconds else when
    return _PAGE.format(title=title, text=text, when=when)


@lru_cache(maxsize=64)
def _prefers_html(accept: str) -> bool:
    """For a header that names HTML. If it names JSON too, with the same weight, JSON wins."""
    try:
        others = "application/json", "application/problem+json"
        html, *json = (mimeparse.quality(each, accept) for each in ("text/html", *others))
    except ValueError:
        return False
    is_named = "json" in accept
    return bool(html > max(json) or (html == max(json) > 0 and not is_named))
