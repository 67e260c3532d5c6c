"""Responses that are no work of the handler's, and so give back what their request has spent."""

from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from guardrail._core.response import Headers

_PERMANENT = 308
_REPEAT = frozenset({301, 307, _PERMANENT})  # these ask for the same request at another URL
REDIRECTS = _REPEAT | {302}  # Django adds a language prefix with a 302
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

    `has_handler` is None where the framework has not said whether the request has one.
    """
    named = {name.lower(): value for name, value in headers}
    if status in PREFLIGHT_SUCCESSES:
        return "access-control-allow-methods" in named  # a CORS layer has answered
    try:
        target = urlsplit(named["location"])
        if target.hostname not in (None, urlsplit(f"//{url.host}").hostname):
            return False
    except (KeyError, ValueError):
        return False
    path = unquote(target.path)
    there, here = _segments(path), _segments(url.path)
    if has_handler is False:  # a slash or a language is added, or Werkzeug fills in a default
        return status == _PERMANENT or there[len(there) - len(here) :] == here
    is_same = there in (here, _segments(url.root) + here) and target.query == url.query
    is_upgrade = (url.scheme, target.scheme) == ("http", "https")
    is_respelt = has_handler is None and path not in (url.path, url.root + url.path)
    return status in _REPEAT and is_same and (is_upgrade or is_respelt)


def _segments(path: str) -> list[str]:
    return [each for each in path.split("/") if each]
