"""Which responses others may get, and for how long. It follows RFC 9111 for a shared cache."""

import time
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from math import inf
from typing import NamedTuple
from urllib.request import parse_http_list
from wsgiref.util import is_hop_by_hop

from guardrail._cache.keys import usual_name
from guardrail._core.refusal import RATE_HEADERS
from guardrail._core.response import Headers

# Those that any cache may keep by default. Only a 200 outlasts the requests that wait for it.
_SHARED_STATUSES = frozenset({200, 203, 204, 300, 301, 308, 404, 405, 410, 414})
_NOT_HERE_OR_NOT_FOR_ALL = frozenset({301, 302, 303, 307, 308, 401, 403, 404, 410})
_PERSONAL = {"set-cookie", "set-cookie2", "authentication-info", "clear-site-data"}
_FORBIDDING = "private", "no-store", "no-cache"
_NOT_KEPT = {"age", "ratelimit", *map(str.lower, RATE_HEADERS)}


class Terms(NamedTuple):
    """On what terms a response may be shared."""

    headers: Headers  # those to send with it
    vary: tuple[str, ...]
    is_public: bool  # so a request's credentials make no difference
    age: int  # when it came
    max_age: float
    may_be_stale: bool


def terms_of(status: int, headers: Headers) -> Terms | None:
    """Returns None for a response that is only for its own request."""
    joined = _joined(headers)
    control = joined.get("cache-control", "").lower()
    vary = {usual_name(each) for each in joined.get("vary", "").split(",")} - {""}
    if (
        status not in _SHARED_STATUSES
        or not _PERSONAL.isdisjoint(joined)
        or any(word in control for word in _FORBIDDING)  # so that no stray quote can hide one
        or "*" in vary
        or joined.get("content-type", "").lower().startswith("text/event-stream")
    ):
        return None
    parts = (each.partition("=") for each in parse_http_list(control))
    directives = {name.strip(): value.strip(' "') for name, _, value in reversed([*parts])}
    max_age = directives.get("s-maxage", directives.get("max-age"))
    dropped = _NOT_KEPT.union(map(str.strip, joined.get("connection", "").lower().split(",")))
    return Terms(
        [each for each in headers if not (each[0].lower() in dropped or is_hop_by_hop(each[0]))],
        tuple(sorted(vary)),
        "public" in directives,
        _seconds(joined.get("age", "")),
        _lifetime_by_date(joined) if max_age is None else _seconds(max_age),
        directives.keys().isdisjoint({"must-revalidate", "proxy-revalidate"}),
    )


def withdraws(status: int, headers: Headers) -> bool:
    """Returns whether a response that is not shared says that no earlier one may be either."""
    control = _joined(headers).get("cache-control", "").lower()
    is_private = status == HTTPStatus.OK and any(word in control for word in _FORBIDDING)
    return is_private or status in _NOT_HERE_OR_NOT_FOR_ALL


def _joined(headers: Headers) -> dict[str, str]:
    joined: dict[str, str] = {}
    for name, value in headers:
        name = name.lower()
        joined[name] = f"{joined[name]},{value}" if name in joined else value
    return joined


def _lifetime_by_date(headers: dict[str, str]) -> float:
    if "expires" not in headers:
        return inf
    try:
        return parsedate_to_datetime(headers["expires"]).timestamp() - time.time()
    except (ValueError, OverflowError):  # such as "0", which means the past
        return 0.0


def _seconds(text: str) -> int:
    return int(text[:10]) if text.isascii() and text.isdecimal() else 0
