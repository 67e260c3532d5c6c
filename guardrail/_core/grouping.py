"""Which requests are judged together: a route's, or else those to like paths."""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Generic, TypeVar

T = TypeVar("T")

_LONGEST_PATH = 200  # a longer one is cut short, so that the caches are bounded in bytes too
_MOST_PATHS = 512  # the latest; one that is asked for often enough to matter stays among them
_A_WORD = r"(?![0-9](?:/|\Z))[a-z_-]*+[0-9][a-z_-]*+(?:/|\Z)"  # such as "v1", "oauth2" or "2fa"
_AN_ID = re.compile(rf"(?<![^/])(?!{_A_WORD})[^/0-9]*+[0-9][^/]*+")  # any other with a digit


def without_ids(path: str) -> str:
    """Returns a path with "{id}" for each segment that looks like one."""
    return _AN_ID.sub("{id}", path)


class Groups(Generic[T]):
    """One object for each route. A catch-all has one for each path, as it hides many routes."""

    def __init__(self, make: Callable[[str], T]) -> None:
        """`make` gets the route's name, or the path without its ids."""
        self._by_route, by_shape = cache(make), lru_cache(_MOST_PATHS)(make)
        self._by_path = lru_cache(_MOST_PATHS)(lambda path: by_shape(without_ids(path)))

    def of(self, route: str, is_catch_all: bool) -> Callable[[str], T]:
        """Returns a function from the path of a request on that route to its group's object."""
        if is_catch_all:
            by_path = self._by_path
            return lambda path: by_path(path[:_LONGEST_PATH])
        own = self._by_route(route)
        return lambda path: own
