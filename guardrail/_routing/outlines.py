"""Reduces routes and rules to outlines, which say what each looks at in a path's segments.

An outline is a tuple of segments of four kinds:

    LITERAL    it compares the segment with this word
    PARAMETER  it tells at most which form the segment has: see `path_classes`
    PATH       it takes this segment and all that follow
    AFFIXED    nothing is known of the paths whose segment matches this regex; others never match

The last two end an outline. Whatever is not understood becomes AFFIXED, which is always safe.
"""

import re

from guardrail._routing.pattern import CONVERTERS, Kind, Pattern, Segment

Outline = tuple[Segment, ...]

# Pieces for writing the regex of a route.
UNKNOWN = "(?:.*)"  # from here on, only the framework can tell what matches
ANY_SEGMENT, ANY_REST = "[^/]+", ".*"

# Each of these matches either all segments of one form or none of them, and never a slash.
_PARAMETERS = {
    ANY_SEGMENT,
    "[^/.]+",
    "[0-9]+",
    r"\d+",
    r"[0-9]+(\.[0-9]+)?",
    r"\d+\.\d+",
    "[-a-zA-Z0-9_]+",
    r"[-\w]+",
    r"[\w-]+",
    "[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}",
    "[A-Fa-f0-9]{8}-[A-Fa-f0-9]{4}-[A-Fa-f0-9]{4}-[A-Fa-f0-9]{4}-[A-Fa-f0-9]{12}",
    "[0-9a-fA-F]{8}-?[0-9a-fA-F]{4}-?[0-9a-fA-F]{4}-?[0-9a-fA-F]{4}-?[0-9a-fA-F]{12}",
}
_ONCE = r"(?![?*+{])"
_END = r"(?:\$|\\Z)"
_TOKEN = re.compile(
    rf"(?P<end>(?:/\?)?{_END}\Z)"
    rf"|(?P<rest>(?:\(\?P<\w+>(?:\.[*+]|\[\^/\]\.\*\?)\)|\.[*+]){_END}?\Z|\Z)"
    rf"|(?P<text>(?:(?:[^][(){{}}.^$*+?|\\]|\\\W){_ONCE})+)"
    rf"|\(\?P<(?P<parameter>\w+)>(?:{'|'.join(map(re.escape, sorted(_PARAMETERS)))})\){_ONCE}"
    # The start of any other required group, so that its first characters are read as text.
    rf"|(?P<group>\(\?P<\w+>)(?=(?:[^[()|\\]|\\.|\[[^]\\]+\])*\){_ONCE})"
)
_ESCAPE_OR_SET = re.compile(r"\\.|\[\^?\]?(?:\\.|[^]\\])*\]")


def outline_of_rule(rule: Pattern) -> Outline:
    """Returns the outline of a rule's pattern."""
    outline = []
    for number, segment in enumerate(rule.segments, 1):
        if segment.kind is Kind.LITERAL:
            outline.append(segment)
        elif segment.kind >= Kind.PATH:
            is_last = number == len(rule.segments)
            return *outline, Segment(Kind.PATH) if is_last else Segment(Kind.AFFIXED, ".*")
        elif segment.kind is Kind.PARAMETER or segment.text in CONVERTERS.values():
            outline.append(Segment(Kind.PARAMETER))
        else:
            return *outline, Segment(Kind.AFFIXED, segment.text)
    return tuple(outline)


def outline_of_regex(regex: str) -> Outline:
    """Returns the outline of a route's regex, which is matched from the path's first slash."""
    if not regex.startswith("/") or _has_outer_choice(regex):
        return (_beginning_with([""]),)
    outline: list[Segment] = []
    texts = [""]  # of the current segment: before, between and after its parameters
    names, position = set(), 0
    while token := _TOKEN.match(regex, position):
        position = token.end()
        if token.lastgroup == "text":
            first, *others = re.sub(r"\\(.)", r"\1", token[0]).split("/")
            texts[-1] += first
            for text in others:
                if (segments := _whole_segment(texts)) is None:
                    return *outline, _beginning_with(texts)
                outline += segments
                texts = [text]
        elif token.lastgroup == "parameter" and token["parameter"] not in names:
            names.add(token["parameter"])  # a repeated name would hide one of the two values
            texts.append("")
        elif token.lastgroup == "end" and (segments := _whole_segment(texts)) is not None:
            return *outline, *segments
        elif token.lastgroup == "rest" and texts == [""]:
            return *outline, Segment(Kind.PATH)
        elif token.lastgroup != "group":
            break
    return *outline, _beginning_with(texts)


def _whole_segment(texts: list[str]) -> Outline | None:
    """Returns one word, one parameter or nothing, or None for a mix of text and parameters."""
    if len(texts) == 1:
        return (Segment(Kind.LITERAL, texts[0]),) if texts[0] else ()
    return (Segment(Kind.PARAMETER),) if texts == ["", ""] else None


def _beginning_with(texts: list[str]) -> Segment:
    """Returns a segment that starts with the first text and holds the others, in order."""
    first, *others = map(re.escape, texts)
    return Segment(Kind.AFFIXED, first + "".join(f"(?>.*?{text})" for text in others) + ".*")


def _has_outer_choice(regex: str) -> bool:
    """Whether a regex has a "|" outside all groups, so that even its start is optional."""
    depth = 0
    for character in _ESCAPE_OR_SET.sub("", regex) if "|" in regex else "":
        if character == "|" and depth == 0:
            return True
        depth += {"(": 1, ")": -1}.get(character, 0)
    return False
