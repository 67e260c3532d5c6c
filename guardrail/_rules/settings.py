"""Everything that `Guard` takes: the outermost rule, the other rules, and how the guard runs."""

from collections.abc import Mapping, Sequence
from inspect import iscoroutinefunction
from ipaddress import ip_network
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    InstanceOf,
    PlainValidator,
    model_validator,
)

from guardrail._cap.settings import Cap
from guardrail._config.counted import Function, Proxy
from guardrail._config.errors import ConfigError, shown
from guardrail._config.signatures import Converted, default
from guardrail._config.values import (
    Choice,
    Clock,
    HeaderName,
    Listener,
    Name,
    OrOff,
    Ratio,
    Several,
    between,
    lowercase,
    matching,
)
from guardrail._config.wording import refused_as
from guardrail._rate_limit.settings import RateLimit
from guardrail._rules.references import DEFAULT_RULE, unknown_limits, without_rules_prefix
from guardrail._rules.rule import Limits, Rule

MOST_RULES = 10_000


def _network(value: object) -> Proxy:
    # pydantic's own network types refuse host bits, as in "10.0.0.5/8".
    return "unix" if (text := lowercase(value)) == "unix" else ip_network(text, strict=False)


def _not_async(listener: Listener) -> Listener:
    if iscoroutinefunction(listener):
        raise ValueError(f"{shown(listener)} is async and would never run; pass a plain function")
    return listener


def _named_limit(value: object) -> RateLimit | Cap:
    if isinstance(value, str):
        return RateLimit(value)
    is_cap = isinstance(value, Cap) or (isinstance(value, Mapping) and "limit" in value)
    return Cap.read(value) if is_cap else RateLimit.read(value)


_NamedLimit = Annotated[RateLimit | Cap, PlainValidator(_named_limit)]
_Named = Annotated[dict[Name, _NamedLimit], Field(max_length=MOST_RULES)]
_Texts = str | Sequence[str] | None
_Pattern = Annotated[str, BeforeValidator(lambda key: str(key))]
_Rules = Annotated[dict[_Pattern, Rule], Field(max_length=MOST_RULES)]
_RedisUrl = Annotated[str, matching(r"(rediss?(\+cluster|\+sentinel)?|unix)://.*", "redis_url")]
# A strict str would refuse a secret from the environment that is not valid UTF-8.
_Secret = Annotated[InstanceOf[str], Field(min_length=16), refused_as("secret")]
_Proxy = Annotated[Proxy, refused_as("address", BeforeValidator(_network))]
_ORIGIN = Field(pattern=r"^(\*|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+)$")
_AS_BROWSERS_SEND = BeforeValidator(lambda origin: lowercase(origin).removesuffix("/"))
_Origin = Annotated[str, refused_as("origin", _ORIGIN, _AS_BROWSERS_SEND)]
_Plain = Annotated[Listener, AfterValidator(_not_async)]


class Settings(Limits):
    """The arguments of `Guard`, which are also the top level of a rules file."""

    model_config = {"title": "Guard"}

    rules: Converted[Mapping[str, Rule], _Rules] = default({})
    default_rule: Rule | None = None
    limits: Converted[Mapping[str, RateLimit | Cap], _Named] = default({})
    functions: Converted[Mapping[str, Function], dict[str, Function]] = default({})
    name: Name | None = None
    share: Choice[Literal["workers", "process"]] = "workers"
    redis: OrOff[_RedisUrl] = Field(default=None, repr=False)
    secret: _Secret | None = Field(default=None, repr=False)
    rate_table_size: Annotated[int, between(64, 4_000_000)] = 524_288
    trusted_proxies: Converted[_Texts, Several[_Proxy]] = default(())
    client_address_header: OrOff[HeaderName] = None
    request_start_header: OrOff[HeaderName] = None
    max_cpu: OrOff[Ratio] = None
    cors_origins: Converted[_Texts, Several[_Origin]] = default(())
    metrics_path: OrOff[Annotated[str, matching(r"/[\w./-]*", "path")]] = None
    metrics_detailed_routes: Annotated[int, between(0)] = 150
    on_event: Converted[Listener | Sequence[Listener] | None, Several[_Plain]] = default(())
    route_name: _Plain | None = None
    clock: Clock | None = None

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        if self.redis and not self.name:
            raise ValueError(
                'redis needs a name, so that services on one Redis count apart; add name="shop"'
            )
        if self.client_address_header and not self.trusted_proxies:
            raise ValueError(
                "client_address_header is believed only from a proxy; add trusted_proxies"
            )
        if problems := list(unknown_limits(self.every_rule(), self.limits)):
            raise ConfigError(*map(without_rules_prefix, problems))
        return self

    def every_rule(self) -> dict[str, Rule]:
        """Returns the rules by their patterns, and the default by the name of its setting."""
        return self.rules | ({DEFAULT_RULE: self.default_rule} if self.default_rule else {})
