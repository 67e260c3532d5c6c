"""Calls a function of a view's arguments with those that it takes."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from inspect import Parameter
from typing import Any

_POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
_Source = int | str  # an argument's position, or its name
_Choice = tuple[list[_Source], dict[str, _Source]]


def fitted(function: Callable[..., Any], view: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that takes all of the view's arguments, as `lambda request:` does not."""

    @lru_cache(maxsize=32)
    def choice(count: int, names: tuple[str, ...]) -> _Choice | None:
        return _choose(function, view, count, names)

    def call(*arguments: Any, **named: Any) -> Any:
        if (chosen := choice(len(arguments), tuple(named))) is None:
            return function(*arguments, **named)
        given: dict[Any, Any] = dict(enumerate(arguments)) | named
        return function(*map(given.get, chosen[0]), **{k: given[v] for k, v in chosen[1].items()})

    return call


def _choose(
    function: Callable[..., Any], view: Callable[..., Any], count: int, names: Sequence[str]
) -> _Choice | None:
    """Matches parameters by name, and the rest in order. None means to pass all as they come."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    with suppress(TypeError):
        signature.bind(*range(count), **dict.fromkeys(names))
        return None
    own, parameters = _positional_names(view)[:count], signature.parameters
    by_name: dict[str, _Source] = {name: index for index, name in enumerate(own)}
    by_name |= {name: name for name in names}
    taken = {by_name.get(name) for name in (*parameters, "self", "cls")}
    spare = [index for index in range(count) if index not in taken]
    positional: list[_Source] = []
    named: dict[str, _Source] = {}
    for name, each in parameters.items():
        is_required = each.default is each.empty
        if each.kind is Parameter.VAR_POSITIONAL:
            positional += [] if named else spare
        elif each.kind is Parameter.VAR_KEYWORD:
            named |= {other: other for other in names if other not in parameters}
        elif each.kind not in _POSITIONAL or not is_required:
            named |= {name: by_name[name]} if name in by_name else {}
        elif name in by_name or spare:
            positional.append(by_name[name] if name in by_name else spare.pop(0))
        else:
            known = ", ".join(by_name)
            raise TypeError(f"a function given to protect takes {name!r}; the view has: {known}")
    return positional, named


def _positional_names(view: Callable[..., Any]) -> list[str]:
    # The wrapper's own come first: that of Django's `method_decorator` has no `self`.
    for follows in False, True:
        with suppress(TypeError, ValueError):
            parameters = inspect.signature(view, follow_wrapped=follows).parameters.values()
            if names := [each.name for each in parameters if each.kind in _POSITIONAL]:
                return names
    return []
