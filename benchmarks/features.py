"""The time that each optional feature adds, through each interface, on few inputs and on many.

Arguments, if there are any, name the sections to run.
"""

import asyncio
import itertools
import logging
import sys
from types import ModuleType

import django
import sqlalchemy
from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse
from django.test import override_settings
from django.urls import path
from fastapi import FastAPI
from flask import Flask

from benchmarks.timing import Connection, asgi_requests, empty_asgi, microseconds, wsgi_requests
from guardrail import (
    Dependency,
    Fallback,
    Guard,
    Guardrail,
    RateLimit,
    ResponseCache,
    Rule,
    WSGIGuardrail,
)
from guardrail.sqlalchemy import watch

SIZES = 10, 1000
PLENTY = f"{10**9}/minute"
FEATURES = {
    "a cap": {"rules": {"/*": Rule(max_concurrency=100)}},
    "a cap that has warmed up": {"rules": {"/*": Rule(max_concurrency=100, warm_up="1ms")}},
    "a cap that is warming up": {"rules": {"/*": Rule(max_concurrency=100, warm_up="1h")}},
    "count_statuses": {"rate_limit": RateLimit(PLENTY, per="client", count_statuses=[401])},
    "deadline_header": {"deadline_header": "X-Timeout-Ms"},
    "on_error": {"fallback": Fallback(json=[], on_error=True)},
    "a cache hit": {"rules": {"GET /*": Rule(cache=ResponseCache(per="all", fresh_for="1h"))}},
    "a cache miss": {"rules": {"GET /*": Rule(cache=ResponseCache(per="all", stale_for="1h"))}},
}


def empty_wsgi(environ, start_response):
    start_response("200 OK", [("Content-Length", "2")])
    return [b"ok"]


async def show(connection, title, contenders):
    """Prints what each contender adds to the first."""
    for run in contenders.values():
        for _ in range(max(SIZES) // 50):  # each route is bound, and each key seen
            connection.refresh()
            await run(50)
    (first, base), *rest = (await microseconds(connection, contenders)).items()
    print(f"\n{title}; {first}: {base:.1f} us")
    for name, time in rest:
        print(f"  {name:32}{time - base:+7.1f} us", flush=True)


def over_asgi(connection, app, paths):
    scopes = [connection.scope(each) for each in paths]
    for scope in scopes:
        scope["headers"].append((b"x-timeout-ms", b"5000"))
    return asgi_requests(connection, app, scopes)


def over_wsgi(connection, app, paths):
    return wsgi_requests(
        connection, app, [{"PATH_INFO": each, "HTTP_X_TIMEOUT_MS": "5000"} for each in paths]
    )


async def rules(connection):
    adapters = (Guardrail, empty_asgi, over_asgi), (WSGIGuardrail, empty_wsgi, over_wsgi)
    for (wrap, app, over), size in itertools.product(adapters, SIZES):
        paths = [f"/items/{number}" for number in range(size)]
        contenders = {
            name: over(connection, wrap(app, **options), paths)
            for name, options in ({"the defaults": {}} | FEATURES).items()
        }
        await show(connection, f"{wrap.__name__}, {size} URLs", contenders)


async def decorator(connection):
    def fastapi_view():
        async def view():
            return None

        return view

    frameworks = (
        (FastAPI, fastapi_view, "name", Guardrail, over_asgi),
        (lambda: Flask(__name__), lambda: lambda: "", "endpoint", WSGIGuardrail, over_wsgi),
    )
    for (new_app, new_view, name, wrap, over), size in itertools.product(frameworks, SIZES):
        paths, contenders = [f"/area{number}" for number in range(size)], {}
        for way in "rules", "@guard.rule":
            listed = {each: Rule(max_concurrency=100) for each in paths if way == "rules"}
            app, guard = new_app(), Guard(rules=listed)
            for each in paths:
                view = new_view() if listed else guard.rule(max_concurrency=100)(new_view())
                app.get(each, **{name: each})(view)
            contenders[way] = over(connection, wrap(app, guard=guard), paths[:10])
        await show(connection, f"{type(app).__name__}, {size} routes", contenders)


async def django_site(connection):
    urls = sys.modules["urls"] = ModuleType("urls")
    settings.configure(ROOT_URLCONF="urls", ALLOWED_HOSTS=["*"], SECRET_KEY="benchmark")
    django.setup()
    # REST framework reads the settings as it is imported.
    from rest_framework.response import Response
    from rest_framework.throttling import AnonRateThrottle
    from rest_framework.views import APIView

    from guardrail.drf import Throttle

    class Api(APIView):
        authentication_classes, throttle_scope = (), "api"

        def perform_authentication(self, request):
            request.user = None

        def get(self, request):
            return Response()

    class Own(AnonRateThrottle):
        rate = PLENTY
        clients = itertools.cycle(range(250))  # it keeps each request's time, for each client

        def get_cache_key(self, request, view):
            return str(next(self.clients))

    throttles = {"no throttle": [], "guardrail's": [Throttle], "its own": [Own]}
    urls.urlpatterns = [
        path("", lambda request: HttpResponse()),
        *(path(name, Api.as_view(throttle_classes=each)) for name, each in throttles.items()),
    ]
    apps = {"bare": WSGIHandler(), "wrapped": WSGIGuardrail(WSGIHandler())}
    with override_settings(
        MIDDLEWARE=["guardrail.django.GuardrailMiddleware"],
        GUARDRAIL={"limits": {"api": RateLimit(PLENTY)}},
    ):
        apps["in MIDDLEWARE"] = site = WSGIHandler()
        contenders = {name: over_wsgi(connection, app, ["/"]) for name, app in apps.items()}
        await show(connection, "Django", contenders)
        contenders = {name: over_wsgi(connection, site, [f"/{name}"]) for name in throttles}
        await show(connection, "REST framework", contenders)


def handling(connection, work):
    def app(environ, start_response):
        work()
        return empty_wsgi(environ, start_response)

    return wsgi_requests(connection, WSGIGuardrail(app))


async def calls(connection):
    for size in SIZES:
        options = {"a call": {}, "coalesce": {"coalesce": True}}
        contenders = {}
        for name, each in options.items():
            call = Dependency("service").protect(lambda text: 0, **each)
            contenders[name] = handling(connection, lambda f=call, text="x" * size: f(text))
        await show(connection, f"a dependency, with an argument of {size} bytes", contenders)


async def pool(connection):
    engines = {
        name: sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.QueuePool)
        for name in ("a checkout", "watch")
    }
    watch(engines["watch"])
    contenders = {
        name: handling(connection, lambda engine=engine: engine.connect().close())
        for name, engine in engines.items()
    }
    await show(connection, "SQLAlchemy", contenders)


async def main():
    logging.getLogger("guardrail").setLevel(logging.ERROR)
    for section in calls, pool, rules, decorator, django_site:
        if section.__name__ in sys.argv[1:] or not sys.argv[1:]:
            await section(Connection())


if __name__ == "__main__":
    asyncio.run(main())
