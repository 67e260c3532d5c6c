"""Finds every pattern that fits a path, at one dictionary look-up for each segment.

The patterns form a trie. A path can be at several of its nodes at once (a literal, a parameter,
a wildcard), so each such set of nodes becomes one `Place` the first time that a path reaches it.
Places depend on the patterns alone: made-up paths add none.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Generic, TypeVar
from urllib.parse import urlparse

from guardrail._routing.pattern import Kind, Pattern, Segment

T = TypeVar("T")


class _Node(Generic[T]):
    __slots__ = ("literals", "others", "values", "repeats")

    def __init__(self, repeats: bool = False) -> None:
        self.literals: dict[str, _Node[T]] = {}
        self.others: dict[Segment, _Node[T]] = {}
        self.values: list[T] = []
        self.repeats = repeats

    def child(self, segment: Segment) -> "_Node[T]":
        if segment.kind is Kind.LITERAL:
            return self.literals.setdefault(segment.text, _Node())
        return self.others.setdefault(segment, _Node(repeats=segment.kind >= Kind.PATH))


class Place(Generic[T]):
    """Where a path has got to. `values` belong to the patterns that end here."""

    __slots__ = ("nodes", "values", "literals", "tests", "otherwise", "after_slash")

    def __init__(self, nodes: frozenset[_Node[T]]) -> None:
        self.nodes = nodes
        self.values = [value for node in nodes for value in node.values]
        self.literals: dict[str, Place[T] | None] = {
            text: None for node in nodes for text in node.literals
        }
        expressions = {segment.text for node in nodes for segment in node.others if segment.text}
        self.tests: list[tuple[str, Callable[[str], object]]] = [
            (text, re.compile(text, re.DOTALL).fullmatch) for text in expressions
        ]
        self.otherwise: dict[tuple[str, ...], Place[T]] = {}
        self.after_slash: Place[T] | None = None


class Matcher(Generic[T]):
    def __init__(self, entries: Iterable[tuple[Pattern, T]]) -> None:
        root: _Node[T] = _Node()
        for pattern, value in entries:
            node = root
            for segment in pattern.segments:
                node = node.child(segment)
            node.values.append(value)
        self._places: dict[frozenset[_Node[T]], Place[T]] = {}
        self._start = self._place([root])

    def find(self, path: str, as_written: bool = False) -> Place[T]:
        """Empty segments are skipped, as routers merge or redirect "//a" and "/a/" to "/a"."""
        segments = path.split("/")
        if (segments.pop(0) or not segments or path[-1] == "\n") and not as_written:
            return self._find_every_reading(path)
        place = self._start
        for segment in segments:
            if not segment:
                place = place.after_slash or self._after_slash(place)
            elif segment in place.literals:
                place = place.literals[segment] or self._after_literal(place, segment)
            else:
                passed = self._passed(place, segment) if place.tests else ()
                place = place.otherwise.get(passed) or self._after_other(place, passed)
        return place

    def _find_every_reading(self, path: str) -> Place[T]:
        """Routers differ on an odd path, so it gets the rules of all that it could mean.

        Quart serves "http://host/a" as "/a". An expression that ends in "$" does so with "/a\\n".
        """
        readings = {path, path.removesuffix("\n")}
        if not path.startswith("/"):
            with suppress(ValueError):
                readings.add(urlparse(path).path)
        places = [self.find(f"/{each.removeprefix('/')}", as_written=True) for each in readings]
        return self._place([node for place in places for node in place.nodes])

    @staticmethod
    def _passed(place: Place[T], segment: str) -> tuple[str, ...]:
        return tuple([text for text, fits in place.tests if fits(segment)])

    def _after_literal(self, place: Place[T], text: str) -> Place[T]:
        nodes = [node.literals[text] for node in place.nodes if text in node.literals]
        following = self._place(nodes + self._non_literal(place, self._passed(place, text)))
        place.literals[text] = following
        return following

    def _after_other(self, place: Place[T], passed: tuple[str, ...]) -> Place[T]:
        return place.otherwise.setdefault(passed, self._place(self._non_literal(place, passed)))

    def _after_slash(self, place: Place[T]) -> Place[T]:
        """Starlette gives "/files/" to "/files/{name:path}", with an empty name."""
        empty_paths = self._children(place.nodes, Kind.PATH)
        place.after_slash = self._place([*place.nodes, *empty_paths])
        return place.after_slash

    @staticmethod
    def _non_literal(place: Place[T], passed: tuple[str, ...]) -> list[_Node[T]]:
        return [node for node in place.nodes if node.repeats] + [
            child
            for node in place.nodes
            for segment, child in node.others.items()
            if not segment.text or segment.text in passed
        ]

    @staticmethod
    def _children(nodes: Iterable[_Node[T]], kind: Kind) -> list[_Node[T]]:
        return [child for node in nodes if (child := node.others.get(Segment(kind)))]

    def _place(self, nodes: list[_Node[T]]) -> Place[T]:
        # A wildcard covers its bare prefix too.
        key = frozenset(nodes + self._children(nodes, Kind.WILDCARD))
        return self._places.get(key) or self._places.setdefault(key, Place(key))
