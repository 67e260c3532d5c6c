"""The routes of Django, with those of REST framework and Channels."""

import io
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from itertools import product
from typing import Any, NamedTuple

from guardrail._routing.frameworks.django_regex import templates_of
from guardrail._routing.outlines import UNKNOWN
from guardrail._routing.pattern import Pattern, route_pattern
from guardrail._routing.tables import REDIRECTED, AppRoute, Found, RouteTable

_MOST_TEMPLATES = 16  # for one route; each optional part doubles their number
_ASGI = "django.core.handlers.asgi"


class _Entry(NamedTuple):
    pattern: Any  # the framework's
    may_convert: bool  # False for an app's own converters, which may query its database
    leads_to: "AppRoute | RouteTable | list[_Entry]"


class DjangoTable(RouteTable):
    """Asks each URL pattern in turn whether it matches, as the resolver does.

    A route is named without its language prefix and its format suffix, so that all of its URLs
    share one breaker.
    """

    def read(self) -> Iterable[AppRoute]:
        self._settings = sys.modules["django.conf"].settings
        self._translation = import_module("django.utils.translation")
        self._in_languages: dict[AppRoute, tuple[Any, ...]] = {}  # to their URL patterns
        self._is_translated = False
        routes: list[AppRoute] = []
        with self._translation.override(self._settings.LANGUAGE_CODE):
            self._entries = list(self._read(self._url_patterns(), (), routes))
        if (static := self._settings.STATIC_URL) and static.startswith("/"):
            self.other_patterns.append(route_pattern(f"{static}*", ()))
        return routes

    def find(self, method: str, path: str, host: str) -> Found | None:
        for language in self._languages(path):
            with language:
                if found := self._find(self._entries, method, path.removeprefix("/"), host):
                    return found
        return REDIRECTED if self._lacks_language(method, path, host) else None

    def route_path(self, root: str, path: str) -> str:
        if self._is_asgi() and self.root_prefix(root):
            return str(_asgi_request(root, path).path_info)
        return super().route_path(root, path)  # as the adapters from ASGI to WSGI do

    def root_prefix(self, root: str) -> str:
        return str(_asgi_request(root, "/").script_name) if self._is_asgi() else root

    def regexes(self) -> Iterable[str]:
        return [UNKNOWN] if self._in_languages else _regexes(self._entries, "/")

    def aliases(self, route: AppRoute) -> Iterator[Pattern]:
        yield from route.aliases
        if chain := self._in_languages.get(route):
            for code, _ in self._settings.LANGUAGES:
                with self._translation.override(code) if self._is_translated else nullcontext():
                    yield from [*self._patterns(chain, f"{code}/"), *self._patterns(chain, "")]

    def _is_asgi(self) -> bool:
        return _ASGI in sys.modules and isinstance(self.app, sys.modules[_ASGI].ASGIHandler)

    def _lacks_language(self, method: str, path: str, host: str) -> bool:
        """Whether `LocaleMiddleware` would redirect a path to one with a language prefix."""
        if not self._in_languages or self._translation.get_language_from_path(path):
            return False
        default = self._settings.LANGUAGE_CODE
        others = [code for code, _ in self._settings.LANGUAGES] if self._is_translated else []
        for code in default, *others:
            with self._translation.override(code):
                if self._find(self._entries, method, code + path, host):
                    return True
        return False

    def _url_patterns(self) -> Sequence[Any]:
        return list(import_module("django.urls").get_resolver().url_patterns)

    def _read(
        self, urls: Sequence[Any], above: tuple[Any, ...], routes: list[AppRoute], given: str = ""
    ) -> Iterator[_Entry]:
        last: AppRoute | None = None
        for url in urls:
            pattern, chain = url.pattern, (*above, url.pattern)
            may_convert = all(map(_is_djangos, pattern.converters.values()))
            if hasattr(url, "url_patterns"):
                inner = self._read(
                    url.url_patterns, chain, routes, given + _shown(url.default_kwargs)
                )
                yield _Entry(pattern, may_convert, list(inner))
            elif (
                last
                and last.handler is _view(url.callback)
                and "format" in pattern.regex.groupindex
            ):
                last.aliases += self._patterns(chain, "")  # REST framework's twin, as "a.json"
                yield _Entry(pattern, may_convert, last)
            else:
                leads_to = self._endpoint(url, chain, routes, given)
                last = leads_to if isinstance(leads_to, AppRoute) else None
                yield _Entry(pattern, may_convert, leads_to)

    def _endpoint(
        self, url: Any, chain: tuple[Any, ...], routes: list[AppRoute], given: str
    ) -> AppRoute | RouteTable:
        pattern, *others = self._patterns(chain, "")
        given += _shown(url.default_args) + _shown(getattr(url.callback, "view_initkwargs", {}))
        routes.append(route := AppRoute(pattern, _view(url.callback), given, others))
        route.callback = url.callback
        is_translated = any(map(_is_translated, chain))
        self._is_translated |= is_translated
        if is_translated or any(map(_is_language_prefix, chain)):
            self._in_languages[route] = chain
            route.aliases += self._patterns(chain, "<language>/")
        return route

    def _patterns(self, chain: tuple[Any, ...], language: str) -> list[Pattern]:
        """Returns the patterns that a chain of URL patterns can spell, the fullest first."""
        pieces = [
            [language] if _is_language_prefix(each) else _templates(each, each is chain[-1])
            for each in chain
        ]
        texts = zip(range(_MOST_TEMPLATES), product(*pieces), strict=False)
        return [route_pattern(f"{self._prefix}/{''.join(text)}", ()) for _, text in texts]

    def _languages(self, path: str) -> Iterator[AbstractContextManager[object]]:
        """Yields a context for each language that `LocaleMiddleware` may pick, likeliest first."""
        if not self._in_languages:
            yield nullcontext()
            return
        by_path = self._translation.get_language_from_path(path)
        yield self._translation.override(by_path or self._settings.LANGUAGE_CODE)
        if self._is_translated and not by_path:  # then a header or a cookie decides
            yield from (self._translation.override(code) for code, _ in self._settings.LANGUAGES)

    def _find(self, entries: list[_Entry], method: str, path: str, host: str) -> Found | None:
        for pattern, may_convert, leads_to in entries:
            if not (match := pattern.match(path) if may_convert else _match_text(pattern, path)):
                continue
            rest, unnamed, named = match
            found: Found | None
            if isinstance(leads_to, AppRoute):
                found = leads_to, {"*": rest}
            elif isinstance(leads_to, RouteTable):
                found = leads_to.find(method, f"/{rest}", host)
            else:
                found = self._find(leads_to, method, rest, host)
            if found:
                numbered = {f"_{number}": value for number, value in enumerate(unnamed)}
                return found[0], {**numbered, **named, **found[1]}
        return None


class ChannelsTable(DjangoTable):
    """The routes of Channels' `URLRouter`, which lead to consumers, routers or Django."""

    def route_path(self, root: str, path: str) -> str:
        return path.removeprefix(root)

    def root_prefix(self, root: str) -> str:
        return root

    def _url_patterns(self) -> Sequence[Any]:
        return list(self.app.routes)

    def _endpoint(
        self, url: Any, chain: tuple[Any, ...], routes: list[AppRoute], given: str
    ) -> AppRoute | RouteTable:
        if hasattr(url.callback, "consumer_class"):
            return super()._endpoint(url, chain, routes, given)
        table, inner = self._mount(url.callback, "/" + _templates(url.pattern, False)[0])
        routes += inner
        return table


class ProtocolsTable(RouteTable):
    """The routes of the HTTP app in Channels' `ProtocolTypeRouter`."""

    def read(self) -> Iterable[AppRoute]:
        apps = self.app.application_mapping
        if "websocket" in apps:
            self.other_patterns += [each.pattern for each in self._mount(apps["websocket"], "")[1]]
        self._http, routes = self._mount(apps.get("http"), "")
        return routes

    def find(self, method: str, path: str, host: str) -> Found | None:
        return self._http.find(method, path, host)

    def route_path(self, root: str, path: str) -> str:
        return self._http.route_path(root, path)

    def aliases(self, route: AppRoute) -> Iterable[Pattern]:
        return self._http.aliases(route)

    def regexes(self) -> Iterable[str]:
        return self._http.regexes()

    def root_prefix(self, root: str) -> str:
        return self._http.root_prefix(root)

    def follows_outlines(self, root: str, path: str) -> bool:
        return self._http.follows_outlines(root, path)


def _asgi_request(root: str, path: str) -> Any:
    scope = {"path": path, "root_path": root, "method": "GET"}
    return sys.modules[_ASGI].ASGIRequest(scope, io.BytesIO())


def _regexes(entries: list[_Entry], above: str) -> Iterator[str]:
    """Yields the regex of each URL pattern, joined to those of the includes above it."""
    last = None
    for pattern, _, leads_to in entries:
        own = pattern.regex.pattern or "^"
        is_plain = type(pattern).__module__.startswith("django.") and not _is_translated(pattern)
        regex = above + (own[1:] if is_plain and own.startswith("^") else UNKNOWN)
        if isinstance(leads_to, list):
            yield from _regexes(leads_to, regex)
        elif isinstance(leads_to, RouteTable) and regex.endswith("/"):
            yield from leads_to.regexes_under(regex[:-1])
        elif isinstance(leads_to, RouteTable) or leads_to is last:  # a format suffix's twin
            yield regex + UNKNOWN
        else:
            yield regex
        last = leads_to


def _templates(pattern: Any, is_last: bool) -> list[str]:
    is_regex = type(pattern).__name__ == "RegexPattern"
    if is_regex:
        return templates_of(str(pattern), is_last)
    return [str(pattern).replace("<drf_format_suffix:", ".<")]  # that converter takes the dot too


def _view(callback: object) -> object:
    """Returns a view's class if it has one, since each `as_view` call makes a new function."""
    return getattr(callback, "view_class", callback)


def _shown(arguments: Mapping[str, object]) -> str:
    """Returns a view's arguments as text. Objects go by id, as printing a queryset runs it."""
    return "".join(f"{k}={v if isinstance(v, str | int) else id(v)} " for k, v in arguments.items())


def _is_djangos(converter: Any) -> bool:
    return bool(converter.to_python.__module__.startswith("django."))


def _match_text(pattern: Any, path: str) -> tuple[str, tuple[()], dict[str, object]] | None:
    """Matches like `pattern.match`, but runs only Django's own converters."""
    if not (match := pattern.regex.search(path)):
        return None
    own = {name: each for name, each in pattern.converters.items() if _is_djangos(each)}
    values = {k: own[k].to_python(v) if k in own else v for k, v in match.groupdict().items()}
    return path[match.end() :], (), values


def _is_language_prefix(pattern: Any) -> bool:
    return hasattr(pattern, "language_prefix")


def _is_translated(pattern: Any) -> bool:
    """Whether a URL pattern is translated, which makes its text a lazy string."""
    return not isinstance(getattr(pattern, "_route", getattr(pattern, "_regex", "")), str)
