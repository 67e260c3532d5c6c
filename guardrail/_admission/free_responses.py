"""Responses that are no work of the handler's, and so give back what their request has spent."""

from urllib.parse import unquote, urlsplit

from guardrail._admission.refusal import Headers

_REPEAT = frozenset({301, 307, 308})  # these ask for the same request at another URL
REDIRECTS = _REPEAT | {302}  # Django adds a language prefix with a 302
PREFLIGHT_SUCCESSES = frozenset({200, 204})


def is_free(
    status: int, headers: Headers, urls: tuple[str, str, str], has_no_handler: bool
) -> bool:
    """`urls` are the request's root path, path and query. `status` is of the kinds above."""
    named = {name.lower(): value for name, value in headers}
    if status in PREFLIGHT_SUCCESSES:
        return "access-control-allow-methods" in named  # a CORS layer has answered
    try:
        target = urlsplit(named["location"])
    except (KeyError, ValueError):
        return False
    root, path, query = urls
    there, here = _segments(unquote(target.path)), _segments(path)
    if has_no_handler:
        return status in _REPEAT or there[len(there) - len(here) :] == here
    # Only the slashes, the scheme or the host differ, as in a redirect to HTTPS.
    is_same = there in (here, _segments(root) + here) and target.query == query
    return status in _REPEAT and is_same


def _segments(path: str) -> list[str]:
    return [each for each in path.split("/") if each]
