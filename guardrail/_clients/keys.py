"""Who a request counts as under one rate limit or cap: the keys of its budgets."""

from collections.abc import Callable, Mapping, Sequence
from inspect import isawaitable, isroutine
from typing import Any

from guardrail._admission.state import GuardState
from guardrail._cap.settings import Cap
from guardrail._clients.addresses import Networks, key_of_address, packed
from guardrail._clients.header_keys import header_keys
from guardrail._config.counted import FUNCTION, is_a_function
from guardrail._core.waits import Request
from guardrail._rate_limit.settings import RateLimit

Function = Callable[[Any], object]
Results = Mapping[int, object]  # of the user's functions, by their ids; an exception if it raised
EVERYBODY = b""


class KeyResolver:
    def __init__(self, config: RateLimit | Cap, state: GuardState) -> None:
        self._clients, self._complain = state.clients, state.reporter.once
        self._per = config.per or "client"
        self.per_function = function_of(config.per, state)
        self.exempt_function = function_of(config.exempt, state)
        has_networks = isinstance(config.exempt, tuple) and config.exempt
        self._exempt = Networks(config.exempt) if has_networks else None  # type: ignore[arg-type]
        self.has_exemptions = bool(config.exempt)

    def is_exempt(self, request: Request, results: Results) -> bool:
        if self._exempt:
            return self._clients.address(request)[0] in self._exempt
        if isinstance(result := results.get(id(self.exempt_function)), Exception):
            self._complain("a limit's exempt= function failed; nobody is exempt", result)
            return False
        return bool(result)

    def keys(self, request: Request, results: Results) -> Sequence[bytes]:
        """Mostly one. A missing name must not mean an unlimited one, so the address stands in."""
        per, names = self._per, []
        if per == "all":
            return (EVERYBODY,)
        if self.per_function:
            names = self._names_from(results[id(self.per_function)])
        elif per != "client":
            name = str(per).removeprefix("header:")
            names = [*map(_encoded, header_keys(name, request.header_lines(name)))]
        return names or (b"@" + self._clients.identify(request),)

    def _names_from(self, result: object) -> list[bytes]:
        try:
            if isinstance(result, Exception):
                raise result
            if is_a_name(result):
                return [] if result in (None, "", b"") else [_encoded(result)]
            self._complain("a rate limit's per= function gave no name; counting by address", None)
        except Exception as error:
            self._complain("a rate limit's per= function failed; counting by address", error)
        return []


def given_key(per: object, key: object) -> bytes:
    """The key that a request has if its address, header or function gives this value."""
    if per == "all":
        return EVERYBODY
    if isinstance(key, str):
        if per in (None, "client") and (address := packed(key)):
            return b"@" + key_of_address(address)
        if isinstance(per, str) and per.startswith("header:"):
            key = next(iter(header_keys(per.removeprefix("header:"), [key])), key)
    return _encoded(key)


def name_in(key: bytes) -> str | None:
    """What a function or a header gave, unless the key is an address."""
    return key[1:].decode(errors="replace") if key.startswith(b"=") else None


def keys_to_look_up(per: object, key: object) -> list[bytes]:
    """An address also stands in for a missing name, so it may have been counted as either."""
    return [*{given_key(per, key), given_key("all" if per == "all" else "client", key)}]


def function_of(setting: Any, state: GuardState) -> Function | None:
    """The function that a setting is, or names. A name from an override may be unknown."""
    if not is_a_function(setting):
        return None
    if callable(setting):
        return setting  # type: ignore[no-any-return]
    name = setting.removeprefix(FUNCTION)
    return state.functions.get(name) or (lambda request: LookupError(f"no function {name!r}"))


def is_a_name(value: object) -> bool:
    """An object that prints as its address in memory would be a new client every time."""
    if isinstance(value, str | int):
        return True
    if isinstance(value, tuple | list):
        return all(map(is_a_name, value))
    if isroutine(value) or isawaitable(value):
        return False
    kind: Any = type(value)
    return kind.__str__ is not object.__str__ or kind.__repr__ is not object.__repr__


def _encoded(name: object) -> bytes:
    return b"=" + (name if isinstance(name, bytes) else str(name).encode(errors="backslashreplace"))
