"""Parses and compares route patterns such as "GET /items/{id}", in Starlette or Flask syntax."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import lru_cache
from http import HTTPMethod
from itertools import takewhile
from typing import NamedTuple
from uuid import UUID

from guardrail._config.errors import shown, suggestion

_MAX_PATTERN_LENGTH = 1000
_WEBDAV_METHODS = (
    "PROPFIND",
    "PROPPATCH",
    "MKCOL",
    "COPY",
    "MOVE",
    "LOCK",
    "UNLOCK",
    "REPORT",
    "SEARCH",
)
WEBSOCKET = "WEBSOCKET"  # a WebSocket's method; only a pattern that names it matches one
METHODS = frozenset((*HTTPMethod.__members__, *_WEBDAV_METHODS, "QUERY", "PURGE", WEBSOCKET))

_PARAMETER = re.compile(
    r"\{\s*+(?P<braced_name>\w+)\s*+(?::\s*+(?P<braced>\w+)\s*+)?\}"
    r"|<(?:(?P<angled>\w+)(?:\((?P<arguments>[^()<>]*)\))?:)?(?P<angled_name>\w+)>"
)
_SPECIAL_CHARACTERS = frozenset("*?#{}<>:")
_ANY_TEXT = ".+"
# Where frameworks differ, each accepts what any of them does, so no request slips past its rule.
CONVERTERS = {
    "str": _ANY_TEXT,
    "string": _ANY_TEXT,
    "int": r"\d++",
    "float": r"\d++(?:\.\d++)?",
    "uuid": r"[0-9a-fA-F]{8}(?:-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}",
    "slug": r"[-\w]+",
}


class Kind(IntEnum):
    """The kinds of path segment, from the most specific to the least."""

    LITERAL = 0
    AFFIXED = 1  # {name}.json
    TYPED = 2  # {id:int}
    PARAMETER = 3  # {id}
    PATH = 4  # {name:path}
    END = 5  # never a segment: it only ends a `Pattern.shape`
    WILDCARD = 6  # *


class Segment(NamedTuple):
    """The part of a pattern between two slashes."""

    kind: Kind
    text: str = ""  # the literal, or the regular expression

    @property
    def takes_any_value(self) -> bool:
        """Whether the segment is one parameter, of any type, and not a choice among words."""
        return Kind.TYPED <= self.kind <= Kind.PATH and not self.text.startswith("(?:")

    def includes(self, other: "Segment") -> bool:
        """Whether all text that matches `other` is sure to match this segment too."""
        if self == other or (self.kind is Kind.PARAMETER and other.kind < Kind.PATH):
            return True
        has_regex = self.kind in (Kind.AFFIXED, Kind.TYPED) and other.kind is Kind.LITERAL
        return has_regex and bool(re.fullmatch(self.text, other.text))


@dataclass(frozen=True, slots=True)
class Pattern:
    """A parsed route pattern: the HTTP methods and the path segments that it matches."""

    path: str
    methods: frozenset[str]  # empty: any
    segments: tuple[Segment, ...]

    @property
    def name(self) -> str:
        """The pattern as it is shown to users, such as "GET /items/{id}"."""
        return f"{','.join(sorted(self.methods))} {self.path}".lstrip()

    @property
    def key(self) -> str:
        """An identifier that all spellings of one pattern share, such as "/{a}" and "/<b>"."""
        path = "/".join(
            text if kind is Kind.LITERAL else f"{{{kind.name}{text}}}"
            for kind, text in self.segments
        )
        return f"{','.join(sorted(self.methods))} /{path}"

    @property
    def shape(self) -> tuple[Kind, ...]:
        """The kinds of the segments, as a sort key that puts narrower paths first."""
        kinds = [segment.kind for segment in self.segments]
        # "/a" is narrower than "/a/{rest:path}", but "/{rest:path}/a" than "/{rest:path}".
        return (*kinds, Kind.END if Kind.PATH in kinds else Kind.LITERAL)

    @property
    def specificity(self) -> tuple[tuple[Kind, ...], int, bool, str]:
        """A sort key that puts the most specific pattern first, whatever the order written."""
        method_count = len(self.methods) or len(METHODS) + 1
        return self.shape, method_count, "GET" in self.methods, self.key

    @property
    def is_open_ended(self) -> bool:
        """Whether the pattern has a wildcard or a path parameter, and so matches at any depth."""
        return any(segment.kind >= Kind.PATH for segment in self.segments)

    def takes(self, method: str) -> bool:
        """Whether the pattern matches an HTTP method. A pattern for GET also matches HEAD."""
        methods = self.methods
        if not methods:
            return method != WEBSOCKET
        return method in methods or (method == "HEAD" and "GET" in methods)

    def includes(self, other: "Pattern") -> bool:
        """Whether every request that matches `other` is sure to match this pattern too."""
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
        """Whether some request could match both patterns. Converters are not compared."""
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
    """Parses "[METHODS ]/path", or raises ValueError with a message that says what to fix.

    `from_framework` is for the app's own routes. These may hold characters that a rule may not, and
    unknown converters, which match any text.
    """
    if len(text) > _MAX_PATTERN_LENGTH:
        raise ValueError(f"the pattern is too long; keep it to {_MAX_PATTERN_LENGTH} characters")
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
    segments = [
        Segment(Kind.LITERAL, part)
        if _SPECIAL_CHARACTERS.isdisjoint(part)
        else _parse_segment(part, from_framework)
        for part in parts
    ]
    if "*" in parts[:-1]:
        raise ValueError("* can only end a pattern; for one segment write {name}")
    return Pattern(f"/{tail}", methods, tuple(segments))


def route_pattern(path: str, methods: Iterable[str]) -> Pattern:
    """Returns the pattern of one of the app's routes. A part that cannot be parsed matches all."""
    path, own_methods = "/" + path.lstrip("/"), frozenset(method.upper() for method in methods)
    try:
        return replace(parse_pattern(path, from_framework=True), methods=own_methods)
    except ValueError:
        start = takewhile(_SPECIAL_CHARACTERS.isdisjoint, filter(None, path.split("/")))
        segments = *(Segment(Kind.LITERAL, each) for each in start), Segment(Kind.PATH)
        return Pattern(path, own_methods, segments)


def filled(route: Pattern, values: Mapping[str, object]) -> str:
    """Returns a route's path with its parameters filled in: "/users/1" for "/users/+01"."""

    def value(parameter: re.Match[str]) -> str:
        found = values.get(parameter["braced_name"] or parameter["angled_name"])
        return str(found) if isinstance(found, str | int | UUID) else parameter[0]

    path, rest = route.path, ""
    if path.endswith("/*"):
        path, rest = path[:-1], str(values.get("*", ""))
    return (_PARAMETER.sub(value, path) if values else path) + rest


@lru_cache(maxsize=256)  # a route table repeats a few parameters, such as "<int:id>"
def _parse_segment(part: str, from_framework: bool) -> Segment:
    """Parses a segment that may hold parameters or a wildcard."""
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
    if any((parameter["braced"] or parameter["angled"]) == "path" for parameter in parameters):
        if any(literals):
            raise ValueError(
                f"{shown(part)} adds text to a path parameter; give it its own segment"
            )
        return Segment(Kind.PATH)
    regexes = [_parameter_regex(parameter, from_framework) for parameter in parameters]
    if any(literals):
        return Segment(Kind.AFFIXED, _affixed_regex(literals, regexes))
    if regexes == [_ANY_TEXT]:
        return Segment(Kind.PARAMETER)
    return Segment(Kind.TYPED, regexes[0])


def _check_literals(part: str, literals: list[str]) -> None:
    """Raises ValueError if the text around a segment's parameters looks like a mistake."""
    text = "".join(literals)
    if "*" in text:
        raise ValueError(f'{shown(part)} mixes * with text; write "/prefix/*"')
    if "?" in text or "#" in text:
        raise ValueError(f"{shown(part)} is not part of a path; leave out the query")
    if any(bracket in text for bracket in "{}<>"):
        raise ValueError(f"{shown(part)} is not a parameter; write {{name}} or {{name:int}}")
    if re.fullmatch(r":\w+", part):
        raise ValueError(f"{shown(part)} would be matched as text; write {{{part[1:]}}}")


def _parameter_regex(parameter: re.Match[str], from_framework: bool) -> str:
    """Returns the regular expression for the text that a parameter's converter accepts."""
    converter = parameter["braced"] or parameter["angled"] or "str"
    arguments = [each.strip(" '\"") for each in (parameter["arguments"] or "").split(",")]
    named = dict(each.replace(" ", "").partition("=")[::2] for each in arguments)
    if converter == "any":
        return f"(?:{'|'.join(map(re.escape, arguments))})"
    if converter not in CONVERTERS:
        if from_framework:
            return _ANY_TEXT
        hint = suggestion(converter, (*CONVERTERS, "path", "any"))
        raise ValueError(f"{shown(converter)} is not a converter; {hint}")
    if converter == "string" and (length := named.get("length", "")).isascii() and length.isdigit():
        return f".{{{min(int(length), _MAX_PATTERN_LENGTH)}}}"
    return ("-?" if named.get("signed") == "True" else "") + CONVERTERS[converter]


def _affixed_regex(literals: list[str], regexes: list[str]) -> str:
    """Builds the regex for a segment that mixes text and parameters, such as "{name}.json".

    Each free-text parameter but the last is in an atomic group, because backtracking through
    several would let a long path cost seconds. For the same reason, a converter that could consume
    the text beside it counts as free text.
    """
    groups = [re.escape(literals[0])]
    for index, regex in enumerate(regexes):
        before, literal = literals[index] if index else "", literals[index + 1]
        if _may_consume_neighbour(regex, before, literal, is_alone=len(regexes) == 1):
            groups.append(f"{_ANY_TEXT}?")
        else:
            groups[-1] += regex
        groups[-1] += re.escape(literal)
    return "".join(f"(?>{stretch})" for stretch in groups[:-1]) + groups[-1]


def _may_consume_neighbour(regex: str, before: str, after: str, is_alone: bool) -> bool:
    """Whether a parameter's regex could also match the literal text before or after it."""
    if regex.endswith(CONVERTERS["float"]) and after.startswith(".") and not is_alone:
        return True
    if regex.endswith((CONVERTERS["int"], CONVERTERS["float"])):
        return before[-1:].isdigit() or after[:1].isdigit()
    return regex == _ANY_TEXT or (regex == CONVERTERS["slug"] and not is_alone)
