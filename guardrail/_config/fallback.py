"""The static response that stands in for a refusal."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Self
from wsgiref.util import is_hop_by_hop

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictBool,
    StrictBytes,
    StrictStr,
    model_validator,
)

from guardrail._config.errors import shown
from guardrail._config.model import Model
from guardrail._config.signatures import Converted, default
from guardrail._config.values import STRIPPED, HeaderName, OrOff, between
from guardrail._config.wording import refused_as

_SET_BY_THE_GUARD = {"content-length", "retry-after", "guardrail-reason", "cache-control"}
BODILESS_STATUSES = (204, 304)


def _pairs(value: object) -> object:
    if not isinstance(value, Mapping):
        raise ValueError(f"{shown(value)} cannot be used; write a table of names and values")
    return value.items()


def _not_reserved(name: str) -> str:
    if name.lower() == "content-type":
        raise ValueError(f"{name!r} cannot be set here; use content_type")
    if name.lower() in _SET_BY_THE_GUARD or is_hop_by_hop(name):
        raise ValueError(f"{name!r} is set by the guard or the server; leave it out")
    return name


def _json(value: object) -> bytes:
    try:
        return json.dumps(value, allow_nan=False, separators=(",", ":")).encode()
    except (TypeError, ValueError) as error:
        raise ValueError(f"{shown(value)} is not JSON ({error}); use plain data") from None


_Json = Converted[Any, Annotated[bytes | None, BeforeValidator(_json)]]
_ONE_LINE = Field(strict=True, pattern="^[ -~]*$")
_HeaderValue = Annotated[str, refused_as("header_value", _ONE_LINE, STRIPPED)]
_Header = tuple[Annotated[HeaderName, AfterValidator(_not_reserved)], _HeaderValue]
_Headers = Annotated[tuple[_Header, ...], BeforeValidator(_pairs)]


class Fallback(Model):
    """What a refused request gets: `Fallback(json={"items": []}, status=200)`.

    It is rendered once, here. A 2xx fallback answers only GET and HEAD, so a dropped write is
    never acknowledged.
    """

    # The name hides a deprecated method of pydantic's, so the field goes by an alias.
    rendered_json: _Json = Field(default=default(None), alias="json")
    body: OrOff[Annotated[StrictStr | StrictBytes, refused_as("body")]] = None
    html: OrOff[StrictStr] = None  # for browsers, in place of either
    content_type: OrOff[_HeaderValue] = None
    status: Annotated[int, between(200, 599)] = 503
    headers: Converted[Mapping[str, str], _Headers] = default(())
    on_error: StrictBool = False  # it also replaces the route's own 5xx, exceptions and time-outs

    @cached_property
    def content(self) -> tuple[bytes, str] | None:
        """The body and its media type, if one was given."""
        if self.rendered_json is not None:
            return self.rendered_json, self.content_type or "application/json"
        if isinstance(self.body, str):
            return self.body.encode(), self.content_type or "text/plain; charset=utf-8"
        if self.body is not None:
            return self.body, self.content_type or "application/octet-stream"
        return None

    @model_validator(mode="after")
    def _can_be_sent(self) -> Self:
        if self.rendered_json is not None and self.body is not None:
            raise ValueError("json and body are both given; keep one of them")
        if self.content is None and self.content_type:
            raise ValueError("content_type has no body to describe; add body or json")
        if self.status in BODILESS_STATUSES and (self.html or (self.content and self.content[0])):
            raise ValueError(f"status={self.status} has no body; drop the body or use 200")
        return self
