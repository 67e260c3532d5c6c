"""Which requests are equal. Nothing is normalised, as an app may tell any two spellings apart."""

import re
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple

from guardrail._core.request import Request

Lines = Mapping[str, Sequence[str]]  # a request's headers, by their names in lower case

# These choose the site or the resource, if a middleware inside the guard believes them. Few CORS
# layers name Origin in Vary when a request has none.
_ADDRESSING = re.compile(
    r"host|origin|x-(forwarded-(host|proto|protocol|scheme|ssl|port|prefix|path|uri)|host|scheme"
    r"|script-name|original-ur[il]|rewrite-url|(http-)?method(-override)?)"
)
_FORWARDED = re.compile(r"(?:host|proto)\s*=[^;,]*", re.IGNORECASE)  # but not its client's address
_CREDENTIALS = frozenset({"authorization", "cookie"})
# An app that goes by a header of its own should name it in Vary, but few do.
_LIKELY_CREDENTIAL = re.compile(
    r"auth|token|secret|session|passw|jwt|oidc|saml|cert|ssl|sign|credential|assertion|principal"
    r"|identity|subject|login|consumer|remote|tenant|mail|key|uid$|role|group|scope|access(?!-control)"
    r"|(^|-)(?<!sec-fetch-)(user|account|customer|member|org|team|client|app-id)(?!-agent|-ip)"
)
_FOR_THE_APP = frozenset({"if-match", "if-unmodified-since", "transfer-encoding", "upgrade"})
_PARTIAL = frozenset({"if-none-match", "if-modified-since", "range"})  # may get a 304 or a 206
_ADDRESS, _CREDENTIAL = 1, 2


class Asked(NamedTuple):
    """What the cache knows of a request."""

    path: str  # decoded, for a write to the same one
    resource: Hashable  # its method, URL and `per`
    lines: Lines
    credentials: bytes  # a digest of all that may say who it is; empty if nothing does
    is_signed_in: bool  # it has Authorization or a cookie
    may_lead: bool  # others can expect to use its response
    may_be_stored: bool

    def variant(self, vary: Sequence[str], is_public: bool) -> Hashable:
        """Returns its key among the responses that vary by those headers."""
        values = tuple([(name, *self.lines.get(name, ())) for name in vary]) if vary else ()
        return self.resource, values, None if is_public else self.credentials


def describe_request(request: Request, per: Hashable) -> Asked | None:
    """Returns None for a request that only the app can answer."""
    lines: dict[str, list[str]] = {}
    address, credentials = [], []
    for given_name, value in request.headers():
        name, kind = _classify(given_name)
        if name == "cookie" and not value:  # Django's test clients always send the header
            continue
        lines.setdefault(name, []).append(value)
        if kind == _ADDRESS:
            address.append((given_name, value))
        elif kind:
            credentials.append((given_name, value))
    has_a_body = any(each not in ("", "0") for each in lines.get("content-length", ()))
    if has_a_body or not _FOR_THE_APP.isdisjoint(lines):
        return None
    address += [("", x) for line in lines.get("forwarded", ()) for x in _FORWARDED.findall(line)]
    may_be_stored = not any("no-store" in each.lower() for each in lines.get("cache-control", ()))
    return Asked(
        request.path,
        (request.method, request.target(), *sorted(address, key=_name_of), per),
        lines,
        _digest(sorted(credentials, key=_name_of)) if credentials else b"",
        not _CREDENTIALS.isdisjoint(lines),
        may_be_stored and _PARTIAL.isdisjoint(lines),
        may_be_stored,
    )


@lru_cache(maxsize=512)
def _classify_short(given: str) -> tuple[str, int]:
    name = usual_name(given)
    if _ADDRESSING.fullmatch(name):
        return name, _ADDRESS
    return name, _CREDENTIAL if name in _CREDENTIALS or _LIKELY_CREDENTIAL.search(name) else 0


def _classify(given: str) -> tuple[str, int]:
    return (_classify_short if len(given) < 64 else _classify_short.__wrapped__)(given)


def usual_name(name: str) -> str:
    """Returns a header's name as one for all the spellings that some framework reads as one."""
    return name.strip().lower().replace("_", "-")


def _name_of(line: tuple[str, str]) -> str:
    return usual_name(line[0])


def _digest(lines: list[tuple[str, str]]) -> bytes:
    return blake2b(ascii(lines).encode(), digest_size=32).digest()
