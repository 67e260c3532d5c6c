"""Finds every pattern that matches a path, with one dictionary look-up for each segment.

The patterns form a trie. A path can be at several of its nodes at once (a literal, a parameter, a
wildcard), so matching runs on a DFA whose states are sets of nodes. Each state is built the first
time that a path reaches it. The patterns alone bound the number of states, whatever paths come.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Generic, TypeVar
from urllib.parse import urlparse

from guardrail._routing.pattern import Kind, Pattern, Segment

T = TypeVar("T")


class _TrieNode(Generic[T]):
    """A node in the trie of patterns. `values` belong to the patterns that end at it."""

    __slots__ = ("literals", "dynamic", "values", "repeats")

    def __init__(self, repeats: bool = False) -> None:
        self.literals: dict[str, _TrieNode[T]] = {}
        self.dynamic: dict[Segment, _TrieNode[T]] = {}
        self.values: list[T] = []
        self.repeats = repeats  # a path parameter or wildcard consumes further segments too

    def child(self, segment: Segment) -> "_TrieNode[T]":
        """Returns the child for a segment, adding it if it is new."""
        if segment.kind is Kind.LITERAL:
            if not (child := self.literals.get(segment.text)):
                child = self.literals[segment.text] = _TrieNode()
        elif not (child := self.dynamic.get(segment)):
            child = self.dynamic[segment] = _TrieNode(segment.kind >= Kind.PATH)
        return child


class MatchState(Generic[T]):
    """A DFA state: the trie nodes that a path has reached, and the `values` of its matches."""

    __slots__ = ("nodes", "values", "regexes", "on_literal", "on_other", "on_empty")

    def __init__(self, nodes: frozenset[_TrieNode[T]]) -> None:
        self.nodes = nodes
        self.values = [value for node in nodes for value in node.values]
        expressions = {segment.text for node in nodes for segment in node.dynamic if segment.text}
        self.regexes: list[tuple[str, Callable[[str], object]]] = [
            (text, re.compile(text, re.DOTALL).fullmatch) for text in expressions
        ]
        # Transitions are filled in when first taken. `on_other` is keyed by the regexes that match.
        self.on_literal: dict[str, MatchState[T] | None] = {
            text: None for node in nodes for text in node.literals
        }
        self.on_other: dict[tuple[str, ...], MatchState[T]] = {}
        self.on_empty: MatchState[T] | None = None


class Matcher(Generic[T]):
    """Maps a path to the values of all the patterns that match it. Methods are not compared."""

    def __init__(self, entries: Iterable[tuple[Pattern, T]]) -> None:
        root: _TrieNode[T] = _TrieNode()
        for pattern, value in entries:
            node = root
            for segment in pattern.segments:
                node = node.child(segment)
            node.values.append(value)
        self._states: dict[frozenset[_TrieNode[T]], MatchState[T]] = {}
        self._start = self._state_for([root])

    def find(self, path: str, is_normalised: bool = False) -> MatchState[T]:
        """Returns the state in which a path ends, whose `values` are the matches.

        Empty segments are skipped, as routers merge or redirect "//a" and "/a/" to "/a".
        """
        segments = path.split("/")
        if (segments.pop(0) or not segments or path[-1] == "\n") and not is_normalised:
            return self._find_ambiguous(path)
        state = self._start
        for segment in segments:
            if not segment:
                state = state.on_empty or self._add_empty_transition(state)
            elif segment in state.on_literal:
                state = state.on_literal[segment] or self._add_literal_transition(state, segment)
            else:
                matched = self._matching_regexes(state, segment) if state.regexes else ()
                state = state.on_other.get(matched) or self._add_other_transition(state, matched)
        return state

    def _find_ambiguous(self, path: str) -> MatchState[T]:
        """Matches a path that routers disagree on, as the union of all that it could mean.

        Quart serves "http://host/a" as "/a". A route regex that ends in "$" does so with "/a\\n".
        """
        variants = {path, path.removesuffix("\n")}
        if not path.startswith("/"):
            with suppress(ValueError):
                variants.add(urlparse(path).path)
        states = [self.find(f"/{each.removeprefix('/')}", is_normalised=True) for each in variants]
        return self._state_for([node for state in states for node in state.nodes])

    @staticmethod
    def _matching_regexes(state: MatchState[T], segment: str) -> tuple[str, ...]:
        return tuple([text for text, fullmatch in state.regexes if fullmatch(segment)])

    def _add_literal_transition(self, state: MatchState[T], text: str) -> MatchState[T]:
        nodes = [node.literals[text] for node in state.nodes if text in node.literals]
        nodes += self._dynamic_successors(state, self._matching_regexes(state, text))
        target = state.on_literal[text] = self._state_for(nodes)
        return target

    def _add_other_transition(
        self, state: MatchState[T], matched: tuple[str, ...]
    ) -> MatchState[T]:
        target = self._state_for(self._dynamic_successors(state, matched))
        return state.on_other.setdefault(matched, target)

    def _add_empty_transition(self, state: MatchState[T]) -> MatchState[T]:
        """Lets an empty segment match a path parameter, as "/files/" does in Starlette."""
        empty_paths = self._children(state.nodes, Kind.PATH)
        state.on_empty = self._state_for([*state.nodes, *empty_paths])
        return state.on_empty

    @staticmethod
    def _dynamic_successors(state: MatchState[T], matched: tuple[str, ...]) -> list[_TrieNode[T]]:
        """Returns the nodes that a segment reaches through parameters and wildcards."""
        return [node for node in state.nodes if node.repeats] + [
            child
            for node in state.nodes
            for segment, child in node.dynamic.items()
            if not segment.text or segment.text in matched
        ]

    @staticmethod
    def _children(nodes: Iterable[_TrieNode[T]], kind: Kind) -> list[_TrieNode[T]]:
        return [child for node in nodes if (child := node.dynamic.get(Segment(kind)))]

    def _state_for(self, nodes: list[_TrieNode[T]]) -> MatchState[T]:
        """Returns the one state for a set of nodes, building it if it is new."""
        # A wildcard covers its bare prefix too.
        key = frozenset(nodes + self._children(nodes, Kind.WILDCARD))
        return self._states.get(key) or self._states.setdefault(key, MatchState(key))
