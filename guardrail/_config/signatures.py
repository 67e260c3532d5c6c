"""Lets type checkers and editors read the signature of a constructor from a model's fields.

Nothing here has an effect at run time.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, cast

P = ParamSpec("P")
T = TypeVar("T")
C = TypeVar("C")
A = TypeVar("A")
Written = TypeVar("Written")
Stored = TypeVar("Stored")

if TYPE_CHECKING:

    class Converted(Generic[Written, Stored]):
        """A field that is written as one type and stored as another, such as "2s" and 2.0."""

        def __get__(self, instance: object, owner: object = None) -> Stored: ...
        def __set__(self, instance: object, value: Written) -> None: ...

else:

    class Converted:
        """To pydantic, `Converted[Written, Stored]` is just `Stored`."""

        def __class_getitem__(cls, types):
            return types[1]


def default(value: object) -> Any:
    """Wraps the default of a `Converted` field, where a type checker would expect a descriptor."""
    return value


def takes(
    model: Callable[P, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Declares that an `__init__` takes the arguments of `model`."""
    return lambda method: method


def also_takes(
    model: Callable[P, object],
) -> Callable[[Callable[[C, A], T]], Callable[Concatenate[C, A, P], T]]:
    """Declares that a method takes one positional argument, and then those of `model`."""
    return lambda method: cast(Any, method)


def takes_only(
    model: Callable[P, object],
) -> Callable[[Callable[[C], T]], Callable[Concatenate[C, P], T]]:
    """Declares that a method takes the arguments of `model`."""
    return lambda method: cast(Any, method)
