"""Sorts paths into classes that no route or rule can tell apart, so that each is routed once.

Two paths are in one class if, segment by segment, they have the same word where an outline has a
word, and the same form where one has a parameter. "/users/1" and "/users/2" are, unless a rule or
a route names one of them. The classes form a tree, which grows as paths reach it. A path has no
class wherever the outlines do not prove that others are like it.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Generic, TypeVar

from guardrail._routing.outlines import Outline, outline_of_rule
from guardrail._routing.pattern import Kind, Pattern, Segment
from guardrail._routing.tables import Resolution, RouteTable

T = TypeVar("T")

# A built-in converter accepts all segments of a form or none. The first form that fits counts.
# What is left, such as "+1" or "1.0", may be a number or a UUID to one framework and not another.
_LETTER = r"(?=.*[^\W\d_])"
_FORM = re.compile(
    r"(?P<number>[1-9][0-9]{0,30}|0)"  # 32 digits could be a UUID
    r"|(?P<uuid>[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12})"
    r"|(?P<slug>(?!(?:-*+[0-9a-fA-FxX_]){32}-*+\Z)[0-9_-]*+[A-Za-z][A-Za-z0-9_-]*+)"
    r"|(?P<padded_number>0[0-9]{1,30})"
    r"|(?P<upper_uuid>[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12})"
    rf"|(?P<bare_uuid>{_LETTER}[0-9a-fA-F]{{32}})"
    rf"|(?P<dotted>{_LETTER}[^.]*+\..*)"
    rf"|(?P<unicode_slug>{_LETTER}[-\w]{{1,31}})"
    rf"|(?P<text>{_LETTER}.{{1,31}})"
).fullmatch
# Rules also see these forms as a converter rewrites them, which is into a number or a uuid.
_REWRITTEN = ("padded_number", "upper_uuid", "bare_uuid")

_MAX_ROOTS = 16
_BASE_SIZE, _SIZE_PER_OUTLINE = 8192, 16  # of the tree, in outlines and answers held


class PathClass(Generic[T]):
    """The paths that lead to one node of the tree, and the `answers` that are known for them."""

    __slots__ = ("answers", "by_form", "by_word", "is_unsure", "is_leaf", "reads_form", "rests")

    def __init__(self, outlines: Sequence[Outline]) -> None:
        """`outlines` are what remains of those that these paths have matched so far."""
        self.answers: dict[tuple[str, str | None, str], T] = {}  # by method, name and host
        self.by_word: dict[str, PathClass[T]] = {}
        self.by_form: dict[str | None, PathClass[T]] = {}
        self.is_leaf = not outlines  # no further segment makes a difference
        # What remains of the outlines after each word, and under None after a parameter.
        self.rests: dict[str | None, list[Outline]] = {"": []} if outlines else {}
        regexes, has_path = set(), False
        for outline in filter(None, outlines):
            kind, text = outline[0]
            if kind is Kind.AFFIXED:
                regexes.add(text)
            elif kind is Kind.PATH:
                has_path = True
            else:
                self.rests.setdefault(text or None, []).append(outline[1:])
        self.is_unsure = re.compile("|".join(regexes)).fullmatch if regexes else None
        # FastAPI converts a path parameter too, so "/files/01" must meet a rule for "/files/1".
        self.reads_form = None in self.rests or (has_path and bool(regexes or len(self.rests) > 1))


class PathClasses(Generic[T]):
    """The classes of paths for one app under one set of rules."""

    def __init__(self, table: RouteTable, rules: Sequence[Pattern]) -> None:
        self._table, self._rules = table, rules
        self._trees: dict[str, tuple[str, PathClass[T]]] = {}  # by root, with the prefix it means
        self._size = 0

    def find(self, path: str, root: str) -> PathClass[T] | None:
        """Returns the class of a path, or None if the path must be routed by itself."""
        if "//" in path or not path.isprintable():
            return None
        if not (tree := self._trees.get(root) or self._add_tree(root)):
            return None
        prefix, node = tree
        segments = path.split("/")
        if segments.pop(0) or not segments:
            return None
        if prefix and not path.startswith(f"{prefix}/") and prefix in path:
            return None  # some frameworks cut it out wherever it stands
        for segment in segments:
            if segment in node.rests:
                child = node.by_word.get(segment) or self._add_word(node, segment)
            elif node.is_leaf:
                break
            elif node.is_unsure and node.is_unsure(segment):
                return None
            elif not node.reads_form:
                child = node.by_form.get(None) or self._add_form(node, None)
            elif (
                segment.isdigit() and segment.isascii() and segment[0] != "0" and len(segment) < 32
            ):
                # The commonest form, spared the regex, which costs a request over a microsecond.
                child = node.by_form.get("number") or self._add_form(node, "number")
            elif form := _FORM(segment):
                child = node.by_form.get(form.lastgroup) or self._add_form(node, form.lastgroup)
            else:
                return None
            if child is None:
                return None
            node = child
        return node

    def is_typical(self, path: str, root: str, resolution: Resolution) -> bool:
        """Whether the resolution of one path holds for its whole class."""
        own, *plainer = map(_without_spelling, resolution.paths)
        is_in_place = all(each == own for each in plainer)  # or rules see segments elsewhere
        with suppress(Exception):  # only speed is lost
            return is_in_place and not resolution.error and self._table.follows_outlines(root, path)
        return False

    def remember(
        self, path_class: PathClass[T], key: tuple[str, str | None, str], answer: T
    ) -> None:
        """Stores an answer for all paths of a class."""
        path_class.answers[key] = answer
        self._grow(1)

    @cached_property
    def _outlines(self) -> list[Outline]:
        return [*self._table.outlines, *map(outline_of_rule, self._rules)]

    def _add_tree(self, root: str) -> tuple[str, PathClass[T]] | None:
        """Starts the tree for a root path, which a request's path may or may not begin with."""
        try:
            prefix, outlines = self._table.root_prefix(root), self._outlines
        except Exception:  # resolving the path fails likewise, and that is reported
            return None
        # A prefix that ends in a slash leaves a path without one, which routers read differently.
        if prefix.endswith("/") or len(self._trees) >= _MAX_ROOTS:
            return None
        if words := [Segment(Kind.LITERAL, word) for word in prefix.split("/") if word]:
            outlines = [*outlines, *((*words, *outline) for outline in outlines)]
        tree = self._trees[root] = prefix, self._new_class(outlines)
        return tree

    def _add_word(self, node: PathClass[T], word: str) -> PathClass[T] | None:
        if node.is_unsure and node.is_unsure(word):
            return None
        if word and node.reads_form and _form_of(word) in (None, *_REWRITTEN):
            return None
        child = node.by_word[word] = self._new_class(node.rests[word] + node.rests.get(None, []))
        return child

    def _add_form(self, node: PathClass[T], form: str | None) -> PathClass[T] | None:
        if form in _REWRITTEN:
            names_an_id = any(_form_of(word) in ("number", "uuid") for word in node.rests if word)
            if names_an_id or node.is_unsure:
                return None
        child = node.by_form[form] = self._new_class(node.rests.get(None, []))
        return child

    def _new_class(self, outlines: Sequence[Outline]) -> PathClass[T]:
        self._grow(1 + len(outlines))
        return PathClass(outlines)

    def _grow(self, size: int) -> None:
        """Counts what is added, and starts afresh once the trees have outgrown their bound."""
        self._size += size
        if self._size > _BASE_SIZE + _SIZE_PER_OUTLINE * len(self._outlines):
            self._trees, self._size = {}, 0


def _form_of(segment: str) -> str | None:
    form = _FORM(segment)
    return form.lastgroup if form else None


def _without_spelling(path: str) -> list[str]:
    """Returns a path's segments without the differences between spellings of one id."""
    return [each.replace("-", "").lstrip("0").lower() for each in path.split("/") if each]
