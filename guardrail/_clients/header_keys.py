"""The keys that an app may read from a header, so that no way of writing one gets a new budget.

Frameworks disagree on which line of a repeated header they read, so its first and its last value
are both counted. For the same reason, "acme,alice" also counts against "acme".
"""

import re
from base64 import b64decode, b64encode
from collections.abc import Sequence
from contextlib import suppress

# Commas join repeated lines, but some values hold them, as Digest's does. No part of those is this.
_KEY = re.compile(r"\s*+(?:\w++\s++)?[\w.~+/:-]++=*+\s*+")
_SCHEMES = ("Bearer", "Basic", "Token")


def header_keys(name: str, lines: Sequence[str]) -> list[str]:
    """`lines` are what an app may read. It may also take the first of lines that were joined."""
    values = [*lines, *filter(_KEY.fullmatch, (x.partition(",")[0] for x in lines if "," in x))]
    plain = map(_plain_credentials if name == "authorization" else str.strip, values)
    return list(dict.fromkeys(filter(None, plain)))


def _plain_credentials(value: str) -> str:
    """Apps accept a scheme in any letter case, any spacing, and stray characters in Base64."""
    scheme, *rest = value.split() or [""]
    scheme = scheme.capitalize() if scheme.capitalize() in _SCHEMES else scheme
    if scheme == "Basic":
        with suppress(ValueError):
            rest = [b64encode(b64decode("".join(rest))).decode()]
    return " ".join([scheme, *rest])
