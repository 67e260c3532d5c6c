"""The routes of Flask and Quart, and of apps that Werkzeug's dispatcher has put together."""

import re
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any
from urllib.parse import urlparse

from guardrail._routing.outlines import UNKNOWN
from guardrail._routing.pattern import route_pattern
from guardrail._routing.tables import REDIRECTED, AppRoute, Found, RouteTable

_WRAPPERS_SEARCHED = 32
_PARAMETER = re.compile(r"<(?:(\w+):)?(\w+)>")  # one whose converter has no arguments


class FlaskTable(RouteTable):
    """Finds a Flask app's routes by asking its URL map."""

    def read(self) -> Iterator[AppRoute]:
        app = self.app
        self._map, self._by_rule = _without_own_conversions(app.url_map), {}
        self.reads_host = bool(app.url_map.host_matching or app.subdomain_matching)
        hosts = {
            (rule.host or "", None if self._map.host_matching else rule.subdomain)
            for rule in self._map.iter_rules()
        }
        self._hosts = sorted(hosts, key=str) if self.reads_host else []
        for rule in self._map.iter_rules():
            if rule.websocket:
                self.other_patterns.append(route_pattern(self._prefix + rule.rule, ()))
            else:
                view = app.view_functions.get(rule.endpoint, rule)
                name = str(rule.endpoint).rpartition(".")[2]  # without its blueprint's
                self._by_rule[id(rule)] = route = self._route(rule.rule, rule.methods, view, name)
                route.has_automatic_options = getattr(rule, "provide_automatic_options", False)
                yield route

    def find(self, method: str, path: str, host: str) -> Found | None:
        host, subdomain = host.lower().removesuffix(":80").removesuffix(":443"), None
        if self.reads_host and not self._map.host_matching:
            server_name = (self.app.config["SERVER_NAME"] or host).lower()
            subdomain = f".{host}".removesuffix(f".{server_name}").removeprefix(".")
        # Middleware inside the guard may still change the host, so the other hosts are tried too.
        redirect = None
        for each in (host, subdomain), *self._hosts:
            if (found := self._match(method, path, *each)) and found is not REDIRECTED:
                return found
            redirect = redirect or found
        return redirect

    def host_of(self, environ: Mapping[str, Any]) -> str:
        if self._forwarded_hosts and (forwarded := environ.get("HTTP_X_FORWARDED_HOST")):
            hosts = forwarded.split(",")
            if len(hosts) >= self._forwarded_hosts:
                return str(hosts[-self._forwarded_hosts].strip()) or super().host_of(environ)
        return super().host_of(environ)

    @cached_property
    def _forwarded_hosts(self) -> int:
        """How many values of X-Forwarded-Host the app's `ProxyFix` trusts, if it has one."""
        inner = getattr(self.app, "wsgi_app", None)
        for _ in range(_WRAPPERS_SEARCHED):
            if isinstance(count := getattr(inner, "x_host", None), int):
                return count
            inner = getattr(inner, "app", None)
        return 0

    def regexes(self) -> Iterator[str]:
        for rule in self._map.iter_rules():
            methods = type(self._map).bind, type(rule).compile
            is_stock = all(each.__module__.startswith("werkzeug.") for each in methods)
            yield self._regex_of(rule) if is_stock else UNKNOWN

    def _regex_of(self, rule: Any) -> str:
        """Returns a rule's regex, which is unknown from the first unusual parameter on."""
        # A value that equals another rule's default is redirected to that rule.
        siblings = self._map.iter_rules(rule.endpoint)
        with_default = {name for each in siblings for name in each.defaults or ()}
        regex, rest = "", str(rule.rule)
        while (start := rest.find("<")) >= 0:
            regex += re.escape(rest[:start])
            if not (parameter := _PARAMETER.match(rest, start)) or parameter[2] in with_default:
                return regex + UNKNOWN
            converter = self.app.url_map.converters[parameter[1] or "default"]
            if not converter.__module__.startswith("werkzeug."):
                return regex + UNKNOWN
            regex += f"(?P<{parameter[2]}>{converter.regex})"
            rest = rest[parameter.end() :]
        return f"{regex}{re.escape(rest)}$"

    def _match(self, method: str, path: str, host: str, subdomain: str | None) -> Found | None:
        try:
            adapter = self._map.bind(host, subdomain=subdomain)
            rule, values = adapter.match(path, method, return_rule=True)
        except sys.modules["werkzeug.routing"].RequestRedirect:
            return REDIRECTED
        except sys.modules["werkzeug.exceptions"].HTTPException:
            return None
        route = self._by_rule.get(id(rule))
        return (route, values) if route else None


class QuartTable(FlaskTable):
    def route_path(self, root: str, path: str) -> str:
        path = path if path.startswith("/") else urlparse(path).path
        if root and (ask := getattr(sys.modules["quart.asgi"], "_normalise_path", None)):
            return str(ask(path, root))
        return (path.partition(root)[2] or " ") if root else path  # as older versions do


class DispatcherTable(RouteTable):
    """The routes of `DispatcherMiddleware`: the longest matching mount's, or the default app's."""

    def read(self) -> Iterator[AppRoute]:
        self._tables: dict[str, RouteTable] = {}
        for path, app in sorted([*self.app.mounts.items(), ("", self.app.app)], key=_longest_first):
            self._tables[path], routes = self._mount(app, path)
            yield from routes

    def find(self, method: str, path: str, host: str) -> Found | None:
        start = next((each for each in self._tables if f"{path}/".startswith(f"{each}/")), "")
        return self._tables[start].find(method, path[len(start) :], host)

    def regexes(self) -> Iterator[str]:
        for start, table in self._tables.items():
            yield from table.regexes_under(re.escape(start))


def _longest_first(mount: tuple[str, object]) -> int:
    return -len(mount[0])


def _without_own_conversions(url_map: Any) -> Any:
    """Returns the URL map without the app's `to_python` methods, which may query its database."""
    own = {
        name: type(kind.__name__, (kind,), {"to_python": lambda self, value: value})
        for name, kind in url_map.converters.items()
        if not kind.to_python.__module__.startswith("werkzeug.")
    }
    if not own:
        return url_map
    options = ("default_subdomain", "strict_slashes", "merge_slashes", "host_matching")
    copy = type(url_map)(
        converters=url_map.converters | own, **{name: getattr(url_map, name) for name in options}
    )
    for rule in url_map.iter_rules():
        twin = rule.empty()
        twin.websocket, twin.merge_slashes = rule.websocket, rule.merge_slashes
        twin.provide_automatic_options = getattr(rule, "provide_automatic_options", False)
        copy.add(twin)
    return copy
