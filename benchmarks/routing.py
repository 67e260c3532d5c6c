"""Times `Router.find` for a known path and for paths that it has never seen.

    python -m benchmarks.routing [FRAMEWORK ...]

Each app has 10 or 1,000 routes, and a rule for every tenth. Figures are medians, in microseconds.
"""

import gc
import itertools
import statistics
import sys
import time
import uuid
from functools import partial
from types import ModuleType

from guardrail import Guard, Rule
from guardrail._routing.frameworks import table_of

ROUNDS, MOST_PATHS, SECONDS_A_ROUND = 9, 2000, 0.01

# Each turns a number that has not been used before into a path in one area of the app.
PATHS = {
    "known": lambda area, n: f"/{area}/1",
    "integer": lambda area, n: f"/{area}/{n}",
    "UUID": lambda area, n: f"/{area}/{uuid.uuid4()}",
    "slug": lambda area, n: f"/{area}/my-post-{n}",
    "two ids": lambda area, n: f"/{area}/{n}/items/{n}",
    "404": lambda area, n: f"/scan{n}/index.php",
    "odd (+1)": lambda area, n: f"/{area}/+{n}",
}


def templates(areas, text, integer):
    for area in areas:
        yield f"/{area}/{text}"
        yield f"/{area}/{text}/items/{integer}"


def fastapi(areas):
    from fastapi import APIRouter, FastAPI

    app, router = FastAPI(), APIRouter()
    for template in templates(areas, "{key}", "{item}"):
        router.get(template)(lambda key: None)
    app.include_router(router)
    return app


def starlette(areas):
    from starlette.applications import Starlette
    from starlette.routing import Mount, Route

    def routes():
        return [Route(path, lambda request: None) for path in ("/{key}", "/{key}/items/{item:int}")]

    return Starlette(routes=[Mount(f"/{area}", routes=routes()) for area in areas])


def like_flask(app, areas):
    for template in templates(areas, "<key>", "<int:item>"):
        app.add_url_rule(template, template, lambda **values: "")
    return app


def flask(areas):
    from flask import Flask

    return like_flask(Flask("app"), areas)


def quart(areas):
    from quart import Quart

    return like_flask(Quart("app"), areas)


def like_django(urls):
    from django.conf import settings
    from django.core.wsgi import get_wsgi_application
    from django.urls import clear_url_caches

    if not settings.configured:
        settings.configure(ROOT_URLCONF="benchmark_urls")
    sys.modules["benchmark_urls"] = module = ModuleType("benchmark_urls")
    module.urlpatterns = urls
    clear_url_caches()
    return get_wsgi_application()


def django(areas):
    from django.urls import path

    paths = templates(areas, "<key>", "<int:item>")
    return like_django([path(each[1:], lambda request: None) for each in paths])


def django_regex(areas):
    """The regexes that REST framework's routers write."""
    from django.urls import re_path

    paths = templates(areas, "(?P<key>[^/.]+)", "(?P<item>[^/.]+)")
    return like_django([re_path(f"^{each[1:]}$", lambda request: None) for each in paths])


def litestar(areas):
    from litestar import Litestar, get

    def route(path):
        async def view() -> None: ...

        return get(path)(view)

    paths = templates(areas, "{key:str}", "{item:int}")
    return Litestar([*map(route, paths)], openapi_config=None, logging_config=None)


def unknown(areas):
    return lambda environ, start_response: []


APPS = [fastapi, starlette, flask, quart, django, django_regex, litestar, unknown]


def microseconds(find, path_for):
    numbers, count, times = itertools.count(1000), 20, []
    for _ in range(ROUNDS):
        paths = [path_for(next(numbers)) for _ in range(count)]
        began = time.perf_counter()
        for path in paths:
            find("GET", path, None, "", "")
        times.append((time.perf_counter() - began) / count)
        count = min(MOST_PATHS, max(20, int(SECONDS_A_ROUND / times[-1])))
    return statistics.median(times) * 1e6


def main(names):
    print(f"| app | routes | {' | '.join(PATHS)} |\n{'| --- ' * (len(PATHS) + 2)}|")
    for build, size in itertools.product(APPS, (10, 1000)):
        if names and build.__name__ not in names:
            continue
        areas = [f"area{number}" for number in range(size // 2)]
        rules = {f"/{area}/{{key}}": Rule(max_concurrency=9) for area in areas[3::5]}
        find = Guard(rules=rules)._runtime.app(table_of(build(areas))).router.find
        gc.collect()
        area = areas[-2]  # it has a rule, and is late in the list for routers that try each route
        row = [microseconds(find, partial(path_for, area)) for path_for in PATHS.values()]
        print(f"| {build.__name__} | {size} | {' | '.join(f'{each:.2f}' for each in row)} |")


if __name__ == "__main__":
    main(sys.argv[1:])
