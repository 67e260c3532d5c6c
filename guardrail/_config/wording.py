"""Turns pydantic's errors into messages that name the field, the value and the remedy."""

from collections.abc import Iterator, Sized
from typing import Annotated, get_args

from pydantic import GetPydanticSchema, ValidationError
from pydantic_core import ErrorDetails, core_schema

from guardrail._config.errors import ConfigError, Problem, shown, suggestion

_MESSAGES = {
    # pydantic's own error types
    "bool_type": "{value} cannot be used; write true or false, without quotes",
    "callable_type": "{value} cannot be called; pass a function, in code",
    "dict_type": "{value} cannot be used; write {example}",
    "extra_forbidden": "{title} has no such setting; {hint}",
    "is_subclass_of": "{value} is not a subclass of {class}; pass one, like OSError",
    "missing": "{title} needs this setting; add it",
    # Those given with `refused_as`
    "address": '{value} is not an address; write "10.0.0.5", "10.0.0.0/8" or "unix"',
    "body": "{value} is not text or bytes; for data, use json",
    "choice": "{value} is not a choice; {hint}",
    "header_name": '{value} is not a header name; write one like "X-Request-Start"',
    "header_value": "{value} is not a header value; write one line of ASCII text",
    "name": "{value} cannot be used; write up to 64 of A-Z a-z 0-9 . _ -",
    "origin": '{value} is not an origin; write "https://app.example" or "*"',
    "path": '{value} is not a path; write one like "/metrics"',
    "ratio": "{value} is not a ratio; write a number above 0 and at most 1",
    "size": '{value} is not a size; write bytes, or one like "32MiB", from 64 KiB to 64 GiB',
    "whole_number": "{value} cannot be used; write a whole number from {ge} to {le:,}{hint}",
    # These two never quote the value, which may hold a password.
    "redis_url": "this is not a Redis URL; start it with redis://, rediss://, redis+cluster://, "
    "redis+sentinel:// or unix://",
    "secret": "this secret is too easy to guess; write text of at least 16 characters",
}
_TABLES = {
    "rules": '{"GET /path": Rule(...)}',
    "limits": '{"name": RateLimit(...)}',
    "functions": '{"name": function}',
}


def refused_as(error_type: str, *checks: object, **context: int) -> GetPydanticSchema:
    """An annotation that applies `checks`, and reports any failure as the one `error_type`.

    It covers the annotations before it too. pydantic's own error knows only the one constraint
    that failed, which is too little for a remedy. Each `error_type` is worded in `_MESSAGES`.
    """
    return GetPydanticSchema(
        lambda source, handler: core_schema.custom_error_schema(
            handler(Annotated[source, *checks] if checks else source),
            error_type,
            custom_error_message=f"not a valid {error_type}",
            custom_error_context={"choices": " ".join(map(str, get_args(source))), **context},
        )
    )


def problems(error: ValidationError, title: str, names: list[str]) -> Iterator[Problem]:
    """Words the errors of the model that users know as `title`, whose settings are `names`."""
    for detail in error.errors():
        # No position in a list is named, since a lone value counts as a list too.
        path = tuple(part for part in detail["loc"] if isinstance(part, str))
        cause = detail.get("ctx", {}).get("error")
        if isinstance(cause, ConfigError):
            yield from (Problem(path + inner.path, inner.message) for inner in cause.problems)
        else:
            yield Problem(path, str(cause) if cause else _message(detail, title, names))


def _message(detail: ErrorDetails, title: str, names: list[str]) -> str:
    value, context = detail["input"], detail.get("ctx", {})
    field, hint = str(detail["loc"][0]) if detail["loc"] else title, ""
    match detail["type"]:
        case "extra_forbidden":
            hint = suggestion(field, names)
        case "too_long" if isinstance(value, Sized):
            return f"{len(value):,} {field} are too many; keep at most {context['max_length']:,}"
        case "choice":
            hint = suggestion(str(value).strip(), context["choices"].split())
        case "whole_number" if isinstance(value, str):
            hint = ", without quotes"
        case "ratio" if isinstance(value, int | float) and 1 < value <= 100:
            return f"{value} is above 1; for {value:g}% write {value / 100:g}"
    template = _MESSAGES.get(detail["type"], "{value} cannot be used; {msg}")
    words = {
        "value": shown(value),
        "title": title,
        "hint": hint,
        "example": _TABLES.get(field, "a table"),
    }
    return template.format_map({**detail, **context, **words})
