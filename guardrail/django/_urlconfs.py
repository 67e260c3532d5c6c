"""Which URLconfs route a request.

A middleware sets `request.urlconf` only after admission, so earlier requests must tell. Until one
has, rules go by the path.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from django.conf import settings
from django.http.request import split_domain_port
from django.urls import get_resolver

from guardrail._routing.frameworks.django import DjangoTable

_MOST_URLCONFS, _MOST_HOSTS = 32, 10_000

Urlconfs = tuple[Hashable, ...]


class SeenUrlconfs:
    """The values that `request.urlconf` has had, and for which hosts."""

    def __init__(self) -> None:
        self.root = getattr(settings, "ROOT_URLCONF", None)
        self.all: Urlconfs = (self.root,)
        self._by_host: dict[str, Urlconfs | None] = {}  # None for one that has had several

    def note(self, request: Any) -> None:
        urlconf = getattr(request, "urlconf", None) or self.root
        if urlconf not in self.all and len(self.all) < _MOST_URLCONFS:
            self.all += (urlconf,)
        if len(self.all) > 1 and urlconf in self.all:
            host = split_domain_port(request.META.get("HTTP_HOST", ""))[0]
            is_full = len(self._by_host) >= _MOST_HOSTS and host not in self._by_host
            if not is_full and self._by_host.setdefault(host, (urlconf,)) != (urlconf,):
                self._by_host[host] = None

    def of_host(self, host: str) -> Urlconfs:
        """Returns the one that a host has always had, or else all of them, the root first."""
        return self._by_host.get(split_domain_port(host)[0]) or self.all


class UrlconfTable(DjangoTable):
    """The routes of some URLconfs, in their order."""

    def __init__(self, urlconfs: Urlconfs, is_asgi: bool) -> None:
        super().__init__(object())  # a guard keeps one table for each app
        self._urlconfs, self._serves_asgi = urlconfs, is_asgi

    def _is_asgi(self) -> bool:
        return self._serves_asgi

    def _url_patterns(self) -> Sequence[Any]:
        return [url for each in self._urlconfs for url in get_resolver(each).url_patterns]
