"""Keeps the ASGI or WSGI adapter around an app, for the guard and the URLs that are in force."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from django.conf import settings

from guardrail._adapter.asgi import header
from guardrail._adapter.exchange import EXCHANGE
from guardrail._middleware import Middleware
from guardrail._routing.tables import RouteTable
from guardrail._rules.settings import Settings
from guardrail.asgi import Guardrail
from guardrail.django._settings import get_guard
from guardrail.django._urlconfs import SeenUrlconfs, Urlconfs, UrlconfTable
from guardrail.wsgi import WSGIGuardrail


class _InDjango(Middleware):
    is_for_django = True
    urlconfs: Urlconfs

    def _table_of(self, *apps: object) -> RouteTable:
        return UrlconfTable(self.urlconfs, self.is_asgi)

    def _look_for_a_server(self, request: Any, where: object) -> None:
        # Only Django's test environment has an outbox. If the guard joined a live test server,
        # its counts would outlast the run, and later tests could not clear them.
        if not hasattr(sys.modules.get("django.core.mail"), "outbox"):
            super()._look_for_a_server(request, where)


class AsgiAdapter(_InDjango, Guardrail):
    pass


class WsgiAdapter(_InDjango, WSGIGuardrail):
    pass


class WsgiClientAdapter(WsgiAdapter):
    """Takes settings that only ASGI can obey, as ASGI projects are tested with `Client` too."""

    def _check_settings(self, settings: Settings) -> None:
        Middleware._check_settings(self, settings)


class Mount:
    """An app under the project's guard."""

    def __init__(self, kind: type[AsgiAdapter | WsgiAdapter], app: Callable[..., Any]) -> None:
        self._kind, self._app = kind, app
        self._adapters: dict[Urlconfs, Callable[..., Any]] = {}
        self._guard: object = None
        self.seen = SeenUrlconfs()

    def app_for(self, raw: Mapping[str, Any]) -> Callable[..., Any]:
        """Returns what to call with a scope or an environ. Raises ConfigError for bad settings."""
        guard = get_guard()
        if (outer := raw.get(EXCHANGE)) and outer.is_under(guard._runtime):
            return self._app
        if self.seen.root != getattr(settings, "ROOT_URLCONF", None):
            self.seen = SeenUrlconfs()
        if guard is not self._guard:
            self._adapters, self._guard = {}, guard
        if len(urlconfs := self.seen.all) > 1:
            host = header(raw, "host") if self._kind.is_asgi else raw.get("HTTP_HOST")
            urlconfs = self.seen.of_host(host or "")
        if (known := self._adapters.get(urlconfs)) is None:
            adapter = self._kind(self._app, guard=guard)
            adapter.urlconfs = urlconfs
            known = self._adapters.setdefault(urlconfs, adapter)
        return known
