"""Responses that are no work of the handler's, and so give back what their request has spent."""

from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from guardrail._core.response import Headers

_PERMANENT = 308
_REPEAT = frozenset({301, 307, _PERMANENT})  # these ask for the same request at another URL
_FOUND = 302  # Django adds a language prefix with this one
REDIRECTS = _REPEAT | {_FOUND}
PREFLIGHT_SUCCESSES = frozenset({200, 204})


class Url(NamedTuple):
    """A request's URL, as the guard got it."""

    scheme: str
    host: str
    root: str
    path: str
    query: str


def is_free(status: int, headers: Headers, url: Url, has_handler: bool | None) -> bool:
    """Returns whether a redirect or a preflight's success was made without the handler.

    `has_handler` is None where the framework has not said, so that any redirect may be a handler's.
    """
    named = {name.lower(): value for name, value in headers}
    if status in PREFLIGHT_SUCCESSES:
        return "access-control-allow-methods" in named  # a CORS layer has answered
    if has_handler is None:
        return False
    try:
        target = urlsplit(named["location"])
        if target.hostname not in (None, urlsplit(f"//{url.host}").hostname):
            return False
    except (KeyError, ValueError):
        return False
    path = unquote(target.path)
    there, here = _segments(path), _segments(url.path)
    is_same = there in (here, _segments(url.root) + here)
    is_upgrade = (url.scheme, target.scheme) == ("http", "https")
    if has_handler or path in (url.path, url.root + url.path):
        return status in _REPEAT and is_same and is_upgrade and target.query == url.query
    # A slash or a language is added, or Werkzeug fills in a default.
    is_longer = there[len(there) - len(here) :] == here
    return status == _PERMANENT or (is_longer and not (is_same and status == _FOUND))


def _segments(path: str) -> list[str]:
    return [each for each in path.split("/") if each]
