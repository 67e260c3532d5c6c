"""Tells apart the accounts that a provider limits: each is a host and a credential."""

import re
from collections.abc import Iterable
from hashlib import blake2b
from urllib.parse import parse_qsl, urlsplit

# Names of headers, cookies and query parameters.
_CREDENTIAL = re.compile(
    r"^(key|appid|sid)$|(authorization|auth|token|secret|jwt|session|sess(ion)?.?id"
    r"|(api|app|access|auth|subscription|client|functions|license|secret).?key)$"
)
_DIFFERS_BY_REQUEST = re.compile(r"page|next|continu|cursor|sync|skip|[cx]srf|idempot|request")
# A signed Authorization is new each time, but names its signer: AWS, OAuth 1, Digest and others.
_SIGNER = re.compile(r'\b(?:Credential|oauth_consumer_key|oauth_token|username|keyId)="?([^",\s]+)')


def account_of(url: str, headers: Iterable[tuple[str, str | bytes]]) -> int:
    """Returns a number, never 0, on which all servers agree and which shows no credential."""
    parts, fields = urlsplit(url), []
    for name, value in headers:
        text = value.decode("latin-1") if isinstance(value, bytes) else value
        if name.lower() == "cookie":
            fields += [each.strip().partition("=")[::2] for each in text.split(";")]
        else:
            fields.append((name, " ".join(_SIGNER.findall(text)) or text))
    credentials = sorted(
        (name.lower(), value)
        for name, value in (*fields, *parse_qsl(parts.query))
        if _CREDENTIAL.search(name.lower()) and not _DIFFERS_BY_REQUEST.search(name.lower())
    )
    port = parts.port or (443 if parts.scheme == "https" else 80)
    digest = blake2b(ascii((parts.hostname, port, credentials)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) or 1
