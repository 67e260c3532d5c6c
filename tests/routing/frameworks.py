"""Builds the same generated routes in each framework. Every handler notes that it ran."""

import inspect
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import flask
import litestar
import quart
from fastapi import APIRouter, FastAPI
from litestar.middleware import DefineMiddleware
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount, Route

from guardrail import Guardrail, WSGIGuardrail
from tests.support.django_site import django_urls, set_up_django
from tests.support.raw_requests import call_asgi, call_wsgi


class Spec(NamedTuple):
    """`segments` are literals, or ":str", ":int" and ":path"."""

    method: str
    segments: tuple
    has_slash: bool
    is_nested: bool  # under "/v1": in a router, a mount, a blueprint or an include

    def text(self, spell, nested=False):
        parts = [
            spell(each[1:], f"p{n}") if each.startswith(":") else each
            for n, each in enumerate(self.segments)
        ]
        slash = "/" if self.has_slash and self.segments[-1] != ":path" else ""
        return ("/v1/" if nested and self.is_nested else "/") + "/".join(parts) + slash

    @property
    def rule(self):
        return f"{self.method} {self.text(braced, nested=True)}"


def braced(kind, name):
    return f"{{{name}:{kind}}}"


def angled(kind, name):
    return f"<{kind}:{name}>"


def as_in_werkzeug(kind, name):
    return angled("string" if kind == "str" else kind, name)


@contextmanager
def in_starlette(specs, ran, guard):
    def route(spec):
        async def handler(request):
            return ran(spec) or Response()

        return Route(spec.text(braced), handler, methods=[spec.method])

    nested = Mount("/v1", routes=[route(each) for each in specs if each.is_nested])
    app = Starlette(routes=[nested, *(route(each) for each in specs if not each.is_nested)])
    yield partial(call_asgi, Guardrail(app, guard=guard))


@contextmanager
def in_fastapi(specs, ran, guard):
    """Its integers are typed by annotation, as its manual shows."""
    app, router = FastAPI(openapi_url=None), APIRouter()
    for spec in specs:

        async def handler(_spec=spec, **values):
            ran(_spec)

        handler.__signature__ = inspect.Signature(
            inspect.Parameter(f"p{n}", inspect.Parameter.KEYWORD_ONLY, annotation=int)
            for n, each in enumerate(spec.segments)
            if each == ":int"
        )
        path = spec.text(lambda kind, name: braced("str" if kind == "int" else kind, name))
        (router if spec.is_nested else app).add_api_route(path, handler, methods=[spec.method])
    app.include_router(router, prefix="/v1")
    app.add_middleware(Guardrail, guard=guard)
    yield partial(call_asgi, app)


def _like_flask(framework, specs, view):
    app = (flask.Flask if framework is flask else quart.Quart)("app", static_folder=None)
    blueprint = framework.Blueprint("v1", "v1")
    for number, spec in enumerate(specs):
        (blueprint if spec.is_nested else app).add_url_rule(
            spec.text(as_in_werkzeug),
            f"view{number}",
            view(spec),
            methods=[spec.method],
            strict_slashes=bool(number % 2),
        )
    app.register_blueprint(blueprint, url_prefix="/v1")
    return app


@contextmanager
def in_flask(specs, ran, guard):
    app = _like_flask(flask, specs, lambda spec: lambda **values: ran(spec) or "")
    app.wsgi_app = WSGIGuardrail(app.wsgi_app, guard=guard)
    yield partial(call_wsgi, app)


@contextmanager
def in_quart(specs, ran, guard):
    def view(spec):
        async def handler(**values):
            return ran(spec) or ""

        return handler

    app = _like_flask(quart, specs, view)
    app.asgi_app = Guardrail(app.asgi_app, guard=guard)
    yield partial(call_asgi, app)


@contextmanager
def in_litestar(specs, ran, guard, is_wrapped=False):
    def route(spec):
        async def handler() -> None:
            ran(spec)

        path = spec.text(braced, nested=True)
        return litestar.route(path, http_method=spec.method, name=repr(spec))(handler)

    middleware = [] if is_wrapped else [DefineMiddleware(Guardrail, guard=guard)]
    app = litestar.Litestar(
        [*map(route, specs)], middleware=middleware, logging_config=None, openapi_config=None
    )
    yield partial(call_asgi, Guardrail(app, guard=guard) if is_wrapped else app)


@contextmanager
def in_django(specs, ran, guard, is_asgi=False):
    """REST framework's views with format suffixes, half of them under language prefixes."""
    set_up_django()
    from django.conf.urls.i18n import i18n_patterns
    from django.core.handlers.asgi import ASGIHandler
    from django.core.handlers.wsgi import WSGIHandler
    from django.urls import include, path, re_path
    from rest_framework.decorators import api_view
    from rest_framework.response import Response
    from rest_framework.urlpatterns import format_suffix_patterns

    def as_regex(kind, name):
        return f"(?P<{name}>{ {'int': '[0-9]+', 'str': '[^/.]+', 'path': '.+'}[kind] })"

    def url(number, spec):
        view = api_view([spec.method])(lambda request, **values: ran(spec) or Response())
        if number % 2:
            return re_path(f"^{spec.text(as_regex)[1:]}$", view)
        return path(spec.text(angled)[1:], view)

    def urls(nested):
        return format_suffix_patterns(
            [url(*e) for e in enumerate(specs) if e[1].is_nested == nested]
        )

    nested = i18n_patterns(path("v1/", include(urls(True))), prefix_default_language=False)
    with django_urls([*nested, *urls(False)]):
        if is_asgi:
            yield partial(call_asgi, Guardrail(ASGIHandler(), guard=guard))
        else:
            yield partial(call_wsgi, WSGIGuardrail(WSGIHandler(), guard=guard))


FRAMEWORKS = {
    "starlette": in_starlette,
    "fastapi": in_fastapi,
    "flask": in_flask,
    "quart": in_quart,
    "litestar": in_litestar,
    "litestar-wrapped": partial(in_litestar, is_wrapped=True),
    "django-wsgi": in_django,
    "django-asgi": partial(in_django, is_asgi=True),
}
