"""A router that answers by the class of a path agrees with one that routes every path by itself."""

import re
import uuid
from contextlib import contextmanager
from functools import partial
from itertools import product
from random import Random
from unittest.mock import Mock, patch

import flask
import litestar
import pytest
import quart
from fastapi import APIRouter, FastAPI
from hypothesis import given, settings
from hypothesis import strategies as st
from litestar.exceptions import ImproperlyConfiguredException
from starlette.applications import Starlette
from starlette.convertors import CONVERTOR_TYPES, IntegerConvertor
from starlette.routing import Host, Mount, Route
from starlette.routing import Router as StarletteRouter
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.routing import BaseConverter

from guardrail import Rule
from guardrail._routing import outlines, path_classes
from guardrail._routing.frameworks import table_of
from guardrail._routing.frameworks.starlette import _converted
from guardrail._routing.pattern import CONVERTERS, parse_pattern
from guardrail._routing.router import Router
from guardrail._routing.rulebook import Rulebook
from tests.support.django_site import django_urls, set_up_django

ID = "0a1b2c3d-0000-4000-8000-00000000abcd"
OTHER_ID = "fa1b2c3d-0000-4000-8000-00000000abce"
VALUES = [
    *["a", "b", "v1", "api", "x", "ab", "de", "de-at", "x-1", "x-y", "A", "inf", "1e5", "health"],
    *["1", "2", "7", "77", "0", "01", "02", "+1", "-1", "1.0", "1.5", " 1", "1_0", "\u0661"],
    *[spell(each) for each in (ID, OTHER_ID) for spell in (str, str.upper, "{{{}}}".format)],
    *[ID.replace("-", ""), OTHER_ID.replace("-", ""), ID.replace("-", "", 1), "1" * 32],
    *["a.json", "1.json", "01.json", "x.y", ".json", "é", "x y", "x@y", "2020-01-01", "", "x\n"],
]
RULE_SEGMENTS = [
    *["a", "b", "v1", "x", "1", "1", "01", ID, "1.json", "{p}", "{p}", "{p}", "{p:int}"],
    *["{p:uuid}", "{p:slug}", "{p:float}", "{p}.json", "{p}-{q:int}", "<any(x,7):p>", "{p:path}"],
]
USUAL = ["a", "b", "1", "{str}", "{str}", "{int}", "{int}", "{uuid}"]
UNUSUAL = ["{float}", "{own}", "{other}", "{path}", "{int}.json", "a{str}"]


class EvenConvertor(IntegerConvertor):
    def convert(self, value):
        if int(value) % 2:
            raise ValueError(value)
        return int(value) // 2


class SpanningConverter(BaseConverter):
    regex = "[ax]/[0-7]"


def spelled(route, spellings, default):
    """Writes a route in a framework's syntax. `spellings` has the kinds that differ in it."""

    def parameter(number, kind):
        return spellings.get(kind[1], default).replace("KIND", kind[1]).replace("#", f"p{number}")

    return "/" + "/".join(
        re.sub(r"\{(\w+)\}", partial(parameter, n), s) for n, s in enumerate(route)
    )


def starlette_routes(routes):
    with patch.dict(CONVERTOR_TYPES, own=EvenConvertor()):
        paths = [spelled(each, {"other": "{#}-{q#}"}, "{#:KIND}") for each in routes]
        return [Route(path, lambda request: None, methods=["GET"]) for path in paths]


@contextmanager
def in_starlette(routes, nested, dice):
    inner = StarletteRouter(starlette_routes(nested))
    mount = dice.choice(
        [
            Mount("/v1", inner),
            Mount("/v1/{p0}", inner),
            Mount("/v1", flask_app(nested)),
            Mount("/v1", lambda *arguments: None),
            Host("one.test", inner),
        ]
    )
    yield Starlette(routes=[mount, *starlette_routes(routes)])


@contextmanager
def in_fastapi(routes, nested, dice):
    def app():
        return FastAPI(openapi_url=None, root_path=dice.choice(["", "", "/api"]))

    outer, inner = app(), dice.choice([APIRouter, app])()
    for router, group in ((outer, routes), (inner, nested)):
        for route in group:
            router.get(spelled(route, {"path": "{#:path}"}, "{#}"))(lambda: None)
    if isinstance(inner, FastAPI):
        outer.mount("/v1", inner)
    else:
        outer.include_router(inner, prefix="/v1")
    yield outer


def flask_app(routes, framework=flask.Flask):
    app = framework("app", static_folder=None)
    app.url_map.converters["own"] = SpanningConverter
    spellings = {"str": "<#>", "other": "<int(max=5):#>"}
    for number, route in enumerate(routes):
        add = partial(app.add_url_rule, endpoint=f"view{number}", view_func=lambda: "")
        add(spelled(route, spellings, "<KIND:#>"), strict_slashes=bool(number % 2))
        if route[1:] == ["{int}"]:
            add(spelled(route[:1], spellings, "<KIND:#>"), defaults={"p1": 7})
    return app


@contextmanager
def in_flask(routes, nested, dice):
    yield DispatcherMiddleware(flask_app(routes), {"/v1": flask_app(nested)})


@contextmanager
def in_quart(routes, nested, dice):
    yield flask_app(routes + [["v1", *each] for each in nested], quart.Quart)


@contextmanager
def in_litestar(routes, nested, dice):
    async def view() -> None: ...

    async def mounted(scope: dict, receive: object, send: object) -> None: ...

    spellings = {"own": "{#:date}", "other": "{#:decimal}"}
    paths = [spelled(each, spellings, "{#:KIND}") for each in routes + [["v1", *n] for n in nested]]
    handlers = [
        litestar.route(each, http_method=dice.choice(["GET", "POST"]))(view) for each in paths
    ]
    mount = dice.choice(["/x", "/x", "/v1"])
    handlers.append(litestar.asgi(mount, is_mount=True, copy_scope=True)(mounted))
    yield litestar.Litestar(handlers, logging_config=None, openapi_config=None)


@contextmanager
def in_django(routes, nested, dice):
    set_up_django()
    from django.conf.urls.i18n import i18n_patterns
    from django.core.handlers.asgi import ASGIHandler
    from django.core.handlers.wsgi import WSGIHandler
    from django.urls import include, path, re_path
    from rest_framework.urlpatterns import format_suffix_patterns

    regexes = {
        "int": r"(?P<#>\d+)",
        "uuid": r"(?P<#>[\w-]+)",
        "float": "(?P<#>[0-7])",
        "own": "(?:x|a/b)",
        "other": "(?P<#>a)?b?",
        "path": "(?P<#>.*)",
    }

    def url(route):
        if dice.random() < 0.5:
            text = spelled(route, dict.fromkeys(["float", "own", "other"], "<slug:#>"), "<KIND:#>")
            return path(text[1:], lambda request: None)
        start, end = dice.choice(
            [("^", "$")] * 8 + [("^", "/?$"), ("^", ""), ("", "$"), ("^", "|x")]
        )
        return re_path(start + spelled(route, regexes, "(?P<#>[^/.]+)")[1:] + end, lambda r: None)

    inner = [path(dice.choice(["v1/", "v1/", "v1", "v1/<p0>/"]), include([*map(url, nested)]))]
    inner = i18n_patterns(*inner, prefix_default_language=False) if dice.random() < 0.1 else inner
    outer = dice.choice([list, format_suffix_patterns])([*map(url, routes)])
    with django_urls(inner + outer, FORCE_SCRIPT_NAME=dice.choice([None, None, "/api"])):
        yield dice.choice([ASGIHandler, WSGIHandler])()


@contextmanager
def in_no_framework(routes, nested, dice):
    yield None


FRAMEWORKS = [in_starlette, in_fastapi, in_flask, in_quart, in_litestar, in_django, in_no_framework]


def router_for(app, rules=()):
    """Returns a router whose routes are their resolved rules, and which counts its `resolve`s."""
    table = table_of(app)
    table.resolve = Mock(wraps=table.resolve)
    rules = [(parse_pattern(each), Rule(max_concurrency=1)) for each in rules]
    return Router(Rulebook(Rule(), rules, table), lambda policy, method: policy, Mock())


def some_routes(dice):
    def route():
        segments = dice.choices(USUAL * 4 + UNUSUAL, k=dice.randint(1, 3))
        return segments + dice.choice([[], [], [], [""], ["{path}"]])

    return [route() for _ in range(dice.randint(1, 4))]


def a_rule_near(route, dice):
    segments = [
        s if "{" not in s and dice.random() < 0.8 else dice.choice(RULE_SEGMENTS) for s in route
    ]
    return "/" + "/".join(segments) + dice.choice(["", "", "", "/*"])


def requests_near(route, dice):
    """Yields requests that differ in one segment, as those are likeliest to share a class."""
    segments = [dice.choice(["1", "7", "x", ID]) if "{" in each else each for each in route]
    segments = dice.choice([[], [], [], ["api"]]) + segments + dice.choice([[], [], [""], ["x"]])
    method = dice.choice(["GET"] * 4 + ["POST", "HEAD", "WEBSOCKET"])
    root, host = dice.choice([*[""] * 5, "/api", "/api", "/a", "/"]), "one.test"
    position = dice.randrange(len(segments))
    for segments[position] in dice.sample(VALUES, len(VALUES)):
        yield method, "/" + "/".join(segments), None, root, dice.choice([host] * 9 + ["two.test"])


@pytest.mark.filterwarnings("ignore:The `root_path` parameter is deprecated")
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_cached_answer_is_the_uncached_one(framework):
    counts = {"requests": 0, "asked": 0}

    @settings(max_examples=20)
    @given(st.integers().map(Random))
    def check(dice):
        routes, nested = some_routes(dice), some_routes(dice)
        near = routes + [["v1", *each] for each in nested]
        rules = {a_rule_near(dice.choice(near), dice) for _ in range(dice.randrange(4))}
        try:
            with framework(routes, nested, dice) as app:
                compare(router_for(app, sorted(rules)), near + nested, dice)
        except ImproperlyConfiguredException:
            pass  # Litestar refuses routes that differ only in their parameters

    def compare(router, near, dice):
        requests = [each for route in near for each in requests_near(route, dice)]
        cached = [router.find(*request) for request in requests]
        counts["requests"] += len(requests)
        counts["asked"] += router.rulebook.table.resolve.call_count
        del router.rulebook.table.resolve
        for request, answer in zip(requests, cached, strict=True):
            assert answer == router.rulebook.policy(*request), request

    check()
    assert counts["asked"] < 0.9 * counts["requests"], counts


def with_its_own_root():
    outer, inner = FastAPI(), FastAPI()
    inner.root_path = "/api"
    inner.get("/{a}/b")(lambda: None)
    outer.mount("/v1", inner)
    return outer


@pytest.mark.parametrize(
    ("app", "rules", "first", "second"),
    [
        (flask_app([["a", "{other}"]]), [], "/a/5", "/a/6"),
        (flask_app([["a", "{own}"]]), [], "/a/x/1", "/a/x/8"),
        (flask_app([["a", "{int}"]]), [], "/a/6", "/a/7"),
        (flask_app([["a", "{int}.json"]]), [], "/a/1.json", "/a/x.json"),
        (flask_app([["{int}", "{str}"]]), ["/01/a", "/1/b"], "/01/c", "/01/b"),
        (Starlette(routes=starlette_routes([["{own}"]])), [], "/2", "/3"),
        (with_its_own_root(), [], "/v1/c", "/v1/b"),
        (None, ["/{name}.json"], "/a.xml", "/a.json"),
        (None, ["/{rest:path}/a"], "/x/y/b", "/x/y/a"),
    ],
)
def test_paths_that_only_look_alike_get_their_own_answers(app, rules, first, second):
    for paths in ((first, second), (second, first)):
        router = router_for(app, rules)
        answers = [router.find("GET", path) for path in paths]
        assert answers == [router.rulebook.policy("GET", path) for path in paths]
        assert answers[0] != answers[1]


def converts(convert, text):
    try:
        return convert(text) is not None
    except ValueError:
        return False


def test_a_converter_treats_all_segments_of_a_form_alike():
    regexes = [*outlines._PARAMETERS, *CONVERTERS.values()]
    converters = [int, uuid.UUID, *(re.compile(each).fullmatch for each in regexes)]
    pieces = [
        "",
        "0",
        "1",
        "a",
        "F",
        "g",
        "0x",
        "-",
        "_",
        ".",
        "+",
        " ",
        "é",
        "\u0661",
        "urn:uuid:",
    ]
    middles = ["", "1", ID, ID[1:], *("1" * n for n in (29, 30, 31)), *("a" * n for n in (30, 31))]
    seen = {}
    for text in {*VALUES, *map("".join, product(pieces, pieces, middles, pieces))}:
        if text.isprintable() and (form := path_classes._form_of(text)):
            verdicts = [converts(each, text) for each in converters], type(_converted(text))
            assert seen.setdefault(form, verdicts) == verdicts, text
            assert str(_converted(text)) == text or form in path_classes._REWRITTEN, text
    assert len(seen) == 9


NEW_IDS = [
    str,
    "{:08}".format,
    "user-{}".format,
    "zoë{}".format,
    lambda number: str(uuid.UUID(int=0xA << 124 | number)),
    lambda number: uuid.UUID(int=0xA << 124 | number).hex,
]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_new_ids_and_unknown_paths_are_not_routed_again(framework):
    dice = Mock(choice=lambda options: options[0], random=lambda: 0.9)
    with framework([["a", "{str}", "b", "{int}"]], [["c", "{str}"]], dice) as app:
        router = router_for(app, ["/a/me/*", "/a/{name}/b/{id:int}"])
        for number, new_id in product(range(1, 50), NEW_IDS):
            router.find("GET", f"/a/{new_id(number)}/b/{number}")
            router.find("GET", f"/scan{number}/{new_id(number)}.php")
            router.find("GET", f"/api/v1/c/{new_id(number)}", root="/api")
        assert router.rulebook.table.resolve.call_count <= 2 * len(NEW_IDS) + 1


def test_a_root_that_takes_the_first_slash_with_it_hides_no_rule():
    router = router_for(litestar.Litestar(logging_config=None), ["/a"])
    names = [router.find("GET", path, root="/").route for path in ("/b", "/x:a", "/c")]
    assert names == ["(other)", "/a", "(other)"]


def test_a_route_that_litestar_registers_late_does_not_speak_for_its_class():
    async def view() -> None: ...

    app = litestar.Litestar([litestar.get("/a/{name:str}")(view)], logging_config=None)
    router = router_for(app)
    router.find("GET", "/")
    app.register(litestar.get("/a/late")(view))
    router.find("GET", "/a/late")
    assert router.find("GET", "/a/other").route == "GET /a/{name:str}"


def test_new_ids_on_the_routes_of_rest_framework_are_not_routed_again():
    set_up_django()
    from django.core.handlers.wsgi import WSGIHandler
    from rest_framework import routers, viewsets

    class Users(viewsets.ViewSet):
        def list(self, request): ...
        def retrieve(self, request, pk): ...

    urls = routers.DefaultRouter()
    urls.register("users", Users, "user")
    with django_urls(urls.urls):
        router = router_for(WSGIHandler())
        names = {router.find("GET", f"/users/{number}/").route for number in range(50)}
        assert (names, router.rulebook.table.resolve.call_count) == ({"/users/<pk>/"}, 1)


def test_a_flood_of_new_ids_sends_no_known_path_to_the_framework_again():
    router = router_for(flask_app([["a", "{int}"], ["b", "{str}"], ["c", "{own}"]]))
    known = ["/b/1", "/b/+1", "/c/a/1"]
    before = [router.find("GET", path) for path in known]
    for number in range(80_000):
        router.find("GET", f"/b/{number}")
    assert [router.find("GET", path) for path in known] == before
    assert router.rulebook.table.resolve.call_count == len(known)
    assert len(router.latest) <= 4096


def test_the_classes_stay_bounded_whatever_paths_hosts_and_roots_come(monkeypatch):
    def size(node):
        children = [*node.by_word.values(), *node.by_form.values()]
        return 1 + len(node.answers) + sum(map(size, children))

    monkeypatch.setattr(path_classes, "_BASE_SIZE", 100)
    router, dice = router_for(None, ["/{a}/{b}/{c}/{d}/{e}"]), Random(0)
    for number in range(2000):
        path = "/" + "/".join(dice.choices(["1", "x", ID, "x.y", "é"], k=5))
        root = f"/root{number}" if number % 10 == 0 else ""
        assert router.find("GET", path, None, root, f"{number}.test").route.startswith("/{a}")
        assert sum(size(node) for _, node in router._classes._trees.values()) < 200
