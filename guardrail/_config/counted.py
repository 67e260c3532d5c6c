"""Who a rate limit or a cap counts, and who is exempt from it."""

import re
from collections.abc import Awaitable, Callable, Sequence
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PlainValidator

from guardrail._config.errors import shown, suggestion
from guardrail._config.signatures import Converted
from guardrail._config.values import TOKEN, listed, lowercase

# It gets the ASGI scope or the WSGI environ. In a file it is written "function:NAME".
Function = Callable[[Any], object | Awaitable[object]]
FUNCTION = "function:"
PER = '"client", "all", "header:NAME" or a function'
Network = IPv4Network | IPv6Network
Proxy = Network | Literal["unix"]


def function_or_its_name(value: object) -> object:
    kind, colon, name = str(value).partition(":")
    if callable(value) or value is None:
        return value
    if kind.strip().lower() == "function" and colon and name.strip():
        return FUNCTION + name.strip()
    raise ValueError(f'{shown(value)} is not a function; pass one, or write "function:NAME"')


def is_a_function(setting: object) -> bool:
    return callable(setting) or (isinstance(setting, str) and setting.startswith(FUNCTION))


def describe_per(per: object) -> str:
    if per == "all" or per is None:
        return " for each key" if per is None else ""
    return (
        " for each key" if is_a_function(per) else f" for each {str(per).removeprefix('header:')}"
    )


def _per(value: object) -> object:
    kind, colon, name = str(value).partition(":")
    kind = kind.strip().lower()
    if callable(value) or value is None or (kind == "function" and colon):
        return function_or_its_name(value)
    if kind == "header" and colon:
        if not re.fullmatch(TOKEN, name.strip()):
            raise ValueError(f'{shown(name)} is not a header name; write one like "X-API-Key"')
        return f"header:{name.strip().lower()}"
    if kind in ("client", "all") and not colon:
        return kind
    hint = suggestion(kind, ("client", "all", "header:NAME", "function:NAME"))
    raise ValueError(f"{shown(value)} is not {PER}; {hint}")


def _exempt(value: Any) -> object:
    if callable(value) or lowercase(value).startswith("function"):
        return function_or_its_name(value)
    try:
        networks: Any = listed(value)
        return tuple(ip_network(lowercase(each), strict=False) for each in networks)
    except ValueError:
        raise ValueError(
            f'{shown(value)} is not networks or a function; write ["10.0.0.0/8", "192.0.2.7"]'
        ) from None


Per = Annotated[str | Function | None, BeforeValidator(_per)]
NamedFunction = Annotated[str | Function | None, BeforeValidator(function_or_its_name)]
Exempt = Converted[
    str | Sequence[str] | Function | None,
    Annotated[tuple[Network, ...] | str | Function, PlainValidator(_exempt)],
]
