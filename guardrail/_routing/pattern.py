"""Reads "[METHODS ]/path" in Starlette's spelling and in Flask's."""

import re
from dataclasses import dataclass
from enum import IntEnum
from http import HTTPMethod
from typing import NamedTuple

from guardrail._config.errors import shown, suggestion

_LONGEST_PATTERN = 1000
_WEBDAV = ("PROPFIND", "PROPPATCH", "MKCOL", "COPY", "MOVE", "LOCK", "UNLOCK", "REPORT", "SEARCH")
METHODS = frozenset((*HTTPMethod.__members__, *_WEBDAV, "QUERY", "PURGE"))

_PARAMETER = re.compile(
    r"\{\s*+\w+\s*+(?::\s*+(?P<braced>\w+)\s*+)?\}"
    r"|<(?:(?P<angled>\w+)(?:\((?P<arguments>[^()<>]*)\))?:)?\w+>"
)
_ANY_TEXT = ".+"
# Where frameworks differ, each accepts what any of them does, so no request slips past its rule.
_CONVERTERS = {
    "str": _ANY_TEXT,
    "string": _ANY_TEXT,
    "int": r"\d++",
    "float": r"\d++(?:\.\d++)?",
    "uuid": r"[0-9a-fA-F]{8}(?:-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}",
    "slug": r"[-\w]+",
}


class Kind(IntEnum):
    """What a segment is, most specific first."""

    LITERAL = 0
    AFFIXED = 1  # {name}.json
    TYPED = 2  # {id:int}
    PARAMETER = 3  # {id}
    PATH = 4  # {name:path}
    END = 5
    WILDCARD = 6  # *


class Segment(NamedTuple):
    kind: Kind
    text: str = ""  # the literal, or the regular expression

    def includes(self, other: "Segment") -> bool:
        if self == other or (self.kind is Kind.PARAMETER and other.kind < Kind.PATH):
            return True
        is_tested = self.kind in (Kind.AFFIXED, Kind.TYPED) and other.kind is Kind.LITERAL
        return is_tested and bool(re.fullmatch(self.text, other.text))


@dataclass(frozen=True, slots=True)
class Pattern:
    path: str
    methods: frozenset[str]  # empty: any
    segments: tuple[Segment, ...]

    @property
    def name(self) -> str:
        return f"{','.join(sorted(self.methods))} {self.path}".lstrip()

    @property
    def key(self) -> str:
        """The same for all spellings of one pattern."""
        path = "/".join(
            text if kind is Kind.LITERAL else f"{{{kind.name}{text}}}"
            for kind, text in self.segments
        )
        return f"{','.join(sorted(self.methods))} /{path}"

    @property
    def shape(self) -> tuple[Kind, ...]:
        kinds = [segment.kind for segment in self.segments]
        # "/a" is narrower than "/a/{rest:path}", but "/{rest:path}/a" than "/{rest:path}".
        return (*kinds, Kind.END if Kind.PATH in kinds else Kind.LITERAL)

    @property
    def specificity(self) -> tuple[tuple[Kind, ...], int, bool, str]:
        """Sorts the most specific first, whatever the order written."""
        covered = len(self.methods) or len(METHODS) + 1
        return self.shape, covered, "GET" in self.methods, self.key

    @property
    def is_open_ended(self) -> bool:
        return any(segment.kind >= Kind.PATH for segment in self.segments)

    def takes(self, method: str) -> bool:
        methods = self.methods
        return not methods or method in methods or (method == "HEAD" and "GET" in methods)

    def includes(self, other: "Pattern") -> bool:
        """Whether every request that matches `other` is sure to match this too."""
        if self.methods and not (other.methods and all(map(self.takes, other.methods))):
            return False
        ours, theirs = self.segments, other.segments
        if ours and ours[-1].kind >= Kind.PATH:
            rest = theirs[len(ours) - 1 :]
            if ours[-1].kind is Kind.PATH and all(each.kind is Kind.WILDCARD for each in rest):
                return False
            ours, theirs = ours[:-1], theirs[: len(ours) - 1]
        return len(ours) == len(theirs) and all(map(Segment.includes, ours, theirs))

    def overlaps(self, other: "Pattern") -> bool:
        """Whether some request could match both. Converters are not compared."""
        if self.methods and not any(other.takes(method) for method in self.methods):
            return False
        for ours, theirs in zip(self.segments, other.segments, strict=False):
            if ours.kind >= Kind.PATH or theirs.kind >= Kind.PATH:
                return True
            if ours.kind is theirs.kind is Kind.LITERAL and ours.text != theirs.text:
                return False
        shorter, longer = sorted((self.segments, other.segments), key=len)
        return all(segment.kind is Kind.WILDCARD for segment in longer[len(shorter) :])


def parse_pattern(text: str, *, from_framework: bool = False) -> Pattern:
    """A framework's own routes may hold converters that a rule may not: they match any text."""
    if len(text) > _LONGEST_PATTERN:
        raise ValueError(f"the pattern is too long; keep it to {_LONGEST_PATTERN} characters")
    head, slash, tail = ("/*" if text.strip() == "*" else text.strip()).partition("/")
    if not slash or head[-1:].strip():
        raise ValueError(f'{shown(text)} is not a pattern; write "/path" or "GET /path"')
    if not tail.isprintable():
        raise ValueError(f"{shown(text)} holds an invisible character; remove it")
    methods = frozenset(head.upper().replace(",", " ").split())
    for method in methods - METHODS:
        hint = suggestion(method, sorted(METHODS))
        raise ValueError(f"{shown(method)} is not an HTTP method; {hint}")
    parts = [part for part in tail.split("/") if part]
    segments = [_segment(part, from_framework) for part in parts]
    if Segment(Kind.WILDCARD) in segments[:-1]:
        raise ValueError("* can only end a pattern; for one segment write {name}")
    return Pattern(f"/{tail}", methods, tuple(segments))


def _segment(part: str, from_framework: bool) -> Segment:
    if part == "*":
        return Segment(Kind.WILDCARD)
    literals = _PARAMETER.sub("/", part).split("/")
    if not from_framework:
        _check_literals(part, literals)
    parameters = list(_PARAMETER.finditer(part))
    if not parameters:
        return Segment(Kind.LITERAL, part)
    if not all(literals[1:-1]):
        raise ValueError(f"{shown(part)} has parameters side by side; make them one")
    if any((found["braced"] or found["angled"]) == "path" for found in parameters):
        if any(literals):
            raise ValueError(
                f"{shown(part)} adds text to a path parameter; give it its own segment"
            )
        return Segment(Kind.PATH)
    expressions = [_expression(found, from_framework) for found in parameters]
    if any(literals):
        return Segment(Kind.AFFIXED, _joined(literals, expressions))
    if expressions == [_ANY_TEXT]:
        return Segment(Kind.PARAMETER)
    return Segment(Kind.TYPED, expressions[0])


def _check_literals(part: str, literals: list[str]) -> None:
    text = "".join(literals)
    if "*" in text:
        raise ValueError(f'{shown(part)} mixes * with text; write "/prefix/*"')
    if "?" in text or "#" in text:
        raise ValueError(f"{shown(part)} is not part of a path; leave out the query")
    if any(bracket in text for bracket in "{}<>"):
        raise ValueError(f"{shown(part)} is not a parameter; write {{name}} or {{name:int}}")
    if re.fullmatch(r":\w+", part):
        raise ValueError(f"{shown(part)} would be matched as text; write {{{part[1:]}}}")


def _expression(parameter: re.Match[str], from_framework: bool) -> str:
    converter = parameter["braced"] or parameter["angled"] or "str"
    arguments = [each.strip(" '\"") for each in (parameter["arguments"] or "").split(",")]
    named = dict(each.replace(" ", "").partition("=")[::2] for each in arguments)
    if converter == "any":
        return f"(?:{'|'.join(map(re.escape, arguments))})"
    if converter not in _CONVERTERS:
        if from_framework:
            return _ANY_TEXT
        hint = suggestion(converter, (*_CONVERTERS, "path", "any"))
        raise ValueError(f"{shown(converter)} is not a converter; {hint}")
    if converter == "string" and (length := named.get("length", "")).isascii() and length.isdigit():
        return f".{{{min(int(length), _LONGEST_PATTERN)}}}"
    return ("-?" if named.get("signed") == "True" else "") + _CONVERTERS[converter]


def _joined(literals: list[str], expressions: list[str]) -> str:
    """Each free-text parameter but the last takes its first fit and keeps it.

    Backtracking through several of them would let a long path cost seconds. For the same reason
    a converter that could run on into the text beside it counts as free text.
    """
    stretches = [re.escape(literals[0])]
    for index, expression in enumerate(expressions):
        before, literal = literals[index] if index else "", literals[index + 1]
        if _may_run_on(expression, before, literal, is_alone=len(expressions) == 1):
            stretches.append(f"{_ANY_TEXT}?")
        else:
            stretches[-1] += expression
        stretches[-1] += re.escape(literal)
    return "".join(f"(?>{stretch})" for stretch in stretches[:-1]) + stretches[-1]


def _may_run_on(expression: str, before: str, after: str, is_alone: bool) -> bool:
    if expression.endswith(_CONVERTERS["float"]) and after.startswith(".") and not is_alone:
        return True
    if expression.endswith((_CONVERTERS["int"], _CONVERTERS["float"])):
        return before[-1:].isdigit() or after[:1].isdigit()
    return expression == _ANY_TEXT or (expression == _CONVERTERS["slug"] and not is_alone)
