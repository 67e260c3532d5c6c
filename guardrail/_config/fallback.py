"""The static answer that stands in for a refusal."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self, TypedDict, Unpack
from wsgiref.util import is_hop_by_hop

from pydantic import Field, PlainValidator, PrivateAttr, model_validator

from guardrail._config.errors import shown
from guardrail._config.model import Model
from guardrail._config.values import header_name, or_off, whole_number

_HEADER_VALUE = re.compile(r"[\x20-\x7e]*")
_SET_BY_THE_GUARD = {"content-length", "retry-after", "guardrail-reason", "cache-control"}
BODILESS_STATUSES = (204, 304)


class FallbackOptions(TypedDict, total=False):
    json: Any
    body: str | bytes
    content_type: str
    status: int
    headers: Mapping[str, str]


def _header_value(value: object) -> str:
    if not isinstance(value, str) or not _HEADER_VALUE.fullmatch(value):
        raise ValueError(f"{shown(value)} is not a header value; write one line of ASCII text")
    return value.strip()


def _headers(value: object) -> tuple[tuple[str, str], ...]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{shown(value)} cannot be used; write a table of names and values")
    headers = tuple((header_name(name), _header_value(text)) for name, text in value.items())
    for name, _ in headers:
        if name.lower() == "content-type":
            raise ValueError(f"{name!r} cannot be set here; use content_type")
        if name.lower() in _SET_BY_THE_GUARD or is_hop_by_hop(name):
            raise ValueError(f"{name!r} is set by the guard or the server; leave it out")
    return headers


def _body(value: object) -> str | bytes:
    if not isinstance(value, str | bytes):
        raise ValueError(f"{shown(value)} is not text or bytes; for data, use json")
    return value


def _json(value: object) -> bytes:
    try:
        return json.dumps(value, allow_nan=False, separators=(",", ":")).encode()
    except (TypeError, ValueError) as error:
        raise ValueError(f"{shown(value)} is not JSON ({error}); use plain data") from None


class Fallback(Model):
    """What a refused request gets: `Fallback(json={"items": []}, status=200)`.

    It is rendered once, here. A 2xx fallback answers only GET and HEAD, so a dropped write is
    never acknowledged.
    """

    # The name hides a deprecated method of pydantic's, so the field goes by an alias.
    rendered_json: Annotated[bytes | None, PlainValidator(_json), Field(alias="json")] = None
    body: Annotated[str | bytes | None, PlainValidator(or_off(_body))] = None
    content_type: Annotated[str | None, PlainValidator(or_off(_header_value))] = None
    status: Annotated[int, PlainValidator(whole_number(200, 599))] = 503
    headers: Annotated[tuple[tuple[str, str], ...], PlainValidator(_headers)] = ()

    _content: tuple[bytes, str] | None = PrivateAttr(None)

    def __init__(self, **options: Unpack[FallbackOptions]) -> None:
        super().__init__(**options)

    @property
    def content(self) -> tuple[bytes, str] | None:
        """The body and its media type, if one was given."""
        return self._content

    @model_validator(mode="after")
    def _render(self) -> Self:
        if self.rendered_json is not None:
            if self.body is not None:
                raise ValueError("json and body are both given; keep one of them")
            self._content = self.rendered_json, self.content_type or "application/json"
        elif isinstance(self.body, str):
            self._content = self.body.encode(), self.content_type or "text/plain; charset=utf-8"
        elif self.body is not None:
            self._content = self.body, self.content_type or "application/octet-stream"
        elif self.content_type:
            raise ValueError("content_type has no body to describe; add body or json")
        if self.status in BODILESS_STATUSES and self._content and self._content[0]:
            raise ValueError(f"status={self.status} has no body; drop the body or use 200")
        return self
