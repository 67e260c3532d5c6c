"""Who a request counts as under one rate limit or cap: the keys of its budgets."""

from collections.abc import Mapping, Sequence
from inspect import isawaitable, isroutine
from typing import Any, NamedTuple

from guardrail._clients.addresses import Clients, Networks, key_of_address, packed
from guardrail._clients.functions import Function, function_of, result_of
from guardrail._clients.header_keys import header_keys
from guardrail._config.counted import is_a_function
from guardrail._config.owner import NAMED
from guardrail._core.gate import Passage
from guardrail._core.refusal import Cause
from guardrail._core.request import Request
from guardrail._reporter import Reporter

EVERYBODY = b""


class KeySources(NamedTuple):
    """What one guard's limits need in order to tell who a request comes from."""

    clients: Clients
    functions: Mapping[str, Function]  # by the names that a rules file uses
    reporter: Reporter


class KeyResolver:
    """Finds the keys that a request counts under, for one rate limit or cap."""

    def __init__(self, per: object, exempt: Any, sources: KeySources) -> None:
        self._per, self._clients, self._log = per, sources.clients, sources.reporter.once
        self._per_function = function_of(per, sources.functions)
        self._exempt_function = function_of(exempt, sources.functions)
        self._exempt_networks = Networks(exempt) if exempt and isinstance(exempt, tuple) else None
        self._has_exemptions = bool(exempt)
        is_a_header = isinstance(per, str) and per.startswith("header:")
        self._header = str(per).removeprefix("header:") if is_a_header else None
        self.has_functions = bool(self._per_function or self._exempt_function)
        self.is_same_for_all = per == "all" and not exempt

    def functions(self, request: Request) -> list[Function | None]:
        """Returns the functions whose results `keys` needs."""
        exempt = self._exempt_function if _may_be_exempt(request) else None
        return [self._per_function if request.key is None else None, exempt]

    def keys(self, permit: Passage) -> Sequence[bytes]:
        """Returns none if the request is exempt, and usually one.

        A missing name must not mean an unlimited one, so the address stands in for it.
        """
        request, per = permit.request, self._per
        if self._has_exemptions and _may_be_exempt(request) and self._is_exempt(permit):
            return ()
        if per == "all":
            return (EVERYBODY,)
        if (key := request.key) is not None:
            return keys_to_look_up(per, key) if request.looks_up else (given_key(per, key),)
        names = None
        if self._per_function:
            names = self._names_from_function(permit)
        elif self._header:
            names = [*map(_encoded, header_keys(self._header, request.header_lines(self._header)))]
        return names or (b"@" + self._clients.identify(request),)

    def _is_exempt(self, permit: Passage) -> bool:
        try:
            if self._exempt_networks:
                return self._clients.address(permit.request)[0] in self._exempt_networks
            return bool(result_of(permit, self._exempt_function))
        except Exception as error:
            self._log("a limit's exempt= function failed; nobody is exempt", error)
            return False

    def _names_from_function(self, permit: Passage) -> list[bytes]:
        try:
            if is_a_name(result := result_of(permit, self._per_function)):
                return [] if result in (None, "", b"") else [_encoded(result)]
            self._log("a limit's per= function gave no name; counting by address", None)
        except Exception as error:
            self._log("a limit's per= function failed; counting by address", error)
        return []


def cause_of(owner: str, named_by: Mapping[str, str], text: str, per: object, key: bytes) -> Cause:
    """Returns the cause of a limit's refusal. `named_by` maps named limits to their rules."""
    name = key[1:].decode(errors="replace") if is_a_function(per) and key[:1] == b"=" else None
    if not owner.startswith(NAMED):
        return Cause(owner, text, name)
    limit = owner.removeprefix(NAMED).partition(" ")[0]
    return Cause(named_by.get(limit), limit, name)


def _may_be_exempt(request: Request) -> bool:
    """A request that looks a key up may be an operator's, whose exemption is not that key's."""
    return request.has_client and not (request.looks_up and request.key is not None)


def given_key(per: object, key: object) -> bytes:
    """Returns the key that a request has if its address, header or function gives this value."""
    if per == "all":
        return EVERYBODY
    if isinstance(key, str):
        if per in (None, "client") and (address := packed(key)):
            return b"@" + key_of_address(address)
        if isinstance(per, str) and per.startswith("header:"):
            key = next(iter(header_keys(per.removeprefix("header:"), [key])), key)
    return _encoded(key)


def keys_to_look_up(per: object, key: object) -> list[bytes]:
    """Returns the keys that a value may have been counted under: as a name, or as an address."""
    return [*{given_key(per, key), given_key("all" if per == "all" else "client", key)}]


def is_a_name(value: object) -> bool:
    """Returns whether a value can be a key. One that prints as its place in memory cannot."""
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
