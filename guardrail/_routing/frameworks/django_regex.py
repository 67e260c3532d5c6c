"""Writes the regular expression of a Django route as templates, to name it and bind its rules."""

import re
from importlib import import_module
from itertools import islice, product

_MOST = 16
_PLAIN = r"(?:[^()\\]|\\.)"
_INNERMOST = re.compile(rf"\({_PLAIN}*\)\??")
_CAPTURE = re.compile(rf"\((?:\?P<(\w+)>|(?!\?))((?:{_PLAIN}|\((?:{_PLAIN}|\([^()]*\))*\))*)\)")
_WORDS = re.compile(r"\(\?:([\w-]+(?:\|[\w-]+)+)\)(?![?*+{])")
_ANY_CASE = re.compile(r"\(\?i(?::([\w/-]+))?\)")
_ANCHORS = re.compile(r"^\^|(?:\$|\\Z)$")
_NO_SLASH = re.compile(r"\\\.|\[\^[^]]*/[^]]*\]|\[(?!\^)[^]/]*\]")  # parts that match no slash


def templates_of(regex: str, is_last: bool) -> list[str]:
    """Returns templates such as "tokens/<pk>/", fullest first. An `include` is not `is_last`."""
    is_open = is_last and not regex.endswith(("$", r"\Z"))
    regex = _ANY_CASE.sub(r"\1", regex)
    try:
        templates = [each for variant in _variants(regex) for each in _normalised(variant)]
    except (NotImplementedError, ValueError):
        start = re.split(r"[^\w/-]", regex.removeprefix("^"))[0]
        return [f"{start[: start.rfind('/') + 1]}<path:rest>"]
    templates.sort(key=lambda each: -each.count("<"))
    if is_open and not re.search(r"<path:\w+>$", fullest := templates[0]):
        return [f"{fullest.rstrip('/')}/*".lstrip("/"), *filter(None, templates)]
    return templates


def _variants(regex: str) -> list[str]:
    """Returns one regex for each choice among words, as in "(?:login|signin)"."""
    choices = [each.split("|") if n % 2 else [each] for n, each in enumerate(_WORDS.split(regex))]
    return ["".join(each) for each in islice(product(*choices), _MOST)]


def _normalised(regex: str) -> list[str]:
    """Returns the templates that `reverse` uses, or raises ValueError if they miss some paths."""
    outside, count = _ANCHORS.sub("", regex), 1
    while count:
        outside, count = _INNERMOST.subn("", outside)
    found = import_module("django.utils.regex_helper").normalize(regex)
    is_unread = found == [("", [])] and _ANCHORS.sub("", regex).strip("/?")
    if is_unread or re.search(r"[][|*+?{}\\]", re.sub(r"\\\W|/\?", "", outside)):
        raise ValueError(regex)
    parameters, unnamed = {}, 0
    for name, inside in _CAPTURE.findall(regex):
        name, unnamed = (name, unnamed) if name else (f"_{unnamed}", unnamed + 1)
        spans = re.search(r"[./]|\\[SDW]|\[\^", _NO_SLASH.sub("", inside))
        parameters[name] = f"<path:{name}>" if spans else f"<{name}>"
    return [
        re.sub(r"%\((\w+)\)s", lambda m: parameters.get(m[1], "<_>"), text) for text, _ in found
    ]
