"""Everything that `Guard` takes: the outermost rule, the other rules, and how the guard runs."""

import re
from collections.abc import Callable, Mapping, Sequence
from inspect import iscoroutinefunction
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, model_validator

from guardrail._config.errors import ConfigError, Problem, shown
from guardrail._config.rule import LimitOptions, Limits, Rule
from guardrail._config.values import (
    OptionalRatio,
    function,
    header_name,
    one_of,
    or_off,
    plain_name,
    several,
    whole_number,
)

Clock = Callable[[], float]
Listener = Callable[[Any], object]
Proxy = IPv4Network | IPv6Network | Literal["unix"]

MOST_RULES = 10_000
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+")
_REDIS_URL = re.compile(r"(?:rediss?(?:\+cluster)?|unix)://.*")


class GuardOptions(LimitOptions, total=False):
    rules: Mapping[str, Rule]
    name: str | None
    share: Literal["workers", "process"]
    redis: str | None
    secret: str | None
    rate_table_size: int
    trusted_proxies: str | Sequence[str] | None
    request_start_header: str | None
    max_cpu: float | None
    cors_origins: str | Sequence[str] | None
    metrics_path: str | None
    on_event: Listener | Sequence[Listener] | None
    clock: Clock | None


def _rules(value: object) -> dict[str, Rule]:
    if not isinstance(value, Mapping):
        raise ValueError(f'{shown(value)} cannot be used; write {{"GET /path": Rule(...)}}')
    if len(value) > MOST_RULES:
        raise ValueError(f"{len(value):,} rules are too many; keep at most {MOST_RULES:,}")
    rules, problems = {}, list[Problem]()
    for pattern, rule in value.items():
        try:
            rules[str(pattern)] = Rule.read(rule)
        except ConfigError as error:
            problems += (Problem((str(pattern), *p.path), p.message) for p in error.problems)
        except ValueError as error:
            problems.append(Problem((str(pattern),), str(error)))
    if problems:
        raise ConfigError(*problems)
    return rules


def _redis_url(value: object) -> str:
    # The value is not quoted back: it may hold a password.
    if not isinstance(value, str) or not _REDIS_URL.fullmatch(value.strip()):
        raise ValueError(
            "this is not a Redis URL; start it with redis://, rediss://, redis+cluster://, "
            "rediss+cluster:// or unix://"
        )
    return value.strip()


def _secret(value: object) -> str:
    if not isinstance(value, str) or len(value) < 16:
        raise ValueError("this secret is too easy to guess; write text of at least 16 characters")
    return value


def _proxy(value: object) -> Proxy:
    if (text := str(value).strip().lower()) == "unix":
        return "unix"
    try:
        return ip_network(text, strict=False)
    except ValueError:
        raise ValueError(
            f'{shown(value)} is not an address; write "10.0.0.5", "10.0.0.0/8" or "unix"'
        ) from None


def _origin(value: object) -> str:
    if not _ORIGIN.fullmatch(origin := str(value).strip().lower().removesuffix("/")):
        raise ValueError(f'{shown(value)} is not an origin; write "https://app.example" or "*"')
    return origin


def _path(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"/[\w./-]*", value.strip()):
        raise ValueError(f'{shown(value)} is not a path; write one like "/metrics"')
    return value.strip()


def _listener(value: Any) -> Any:
    if iscoroutinefunction(value):
        raise ValueError(f"{shown(value)} is async and would never run; pass a plain function")
    return function(value)


class Settings(Limits):
    model_config = {"title": "Guard"}

    rules: Annotated[dict[str, Rule], PlainValidator(_rules)] = {}
    name: Annotated[str | None, PlainValidator(plain_name)] = None
    share: Annotated[Literal["workers", "process"], one_of("workers", "process")] = "workers"
    redis: Annotated[str | None, PlainValidator(or_off(_redis_url)), Field(repr=False)] = None
    secret: Annotated[str | None, PlainValidator(_secret), Field(repr=False)] = None
    rate_table_size: Annotated[int, PlainValidator(whole_number(64, 4_000_000))] = 65_536
    trusted_proxies: Annotated[tuple[Proxy, ...], PlainValidator(several(_proxy))] = ()
    request_start_header: Annotated[str | None, PlainValidator(or_off(header_name))] = None
    max_cpu: OptionalRatio = None
    cors_origins: Annotated[tuple[str, ...], PlainValidator(several(_origin))] = ()
    metrics_path: Annotated[str | None, PlainValidator(or_off(_path))] = None
    on_event: Annotated[tuple[Listener, ...], PlainValidator(several(_listener))] = ()
    clock: Annotated[Clock | None, PlainValidator(function)] = None

    @model_validator(mode="after")
    def _redis_has_a_name(self) -> Self:
        if self.redis and not self.name:
            raise ValueError(
                'redis needs a name, so that services on one Redis count apart; add name="shop"'
            )
        return self
