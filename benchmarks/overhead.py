"""The time that guardrail and its peers add to a request, interleaved in one run.

Arguments, if there are any, name the sections to run.
"""

import asyncio
import contextlib
import logging
import sys
from ipaddress import ip_address

import flask_limiter
import pyresilience
import ratelimit
import slowapi
from fastapi import Depends, FastAPI, Request
from flask import Flask
from pyresilience.contrib.fastapi import ResilientMiddleware
from ratelimit.backends.simple import MemoryBackend
from slowapi.util import get_remote_address

from benchmarks.timing import Connection, asgi_requests, empty_asgi, microseconds, wsgi_requests
from guardrail import Breaker, Dependency, Guard, Guardrail, RateLimit, Rule, WSGIGuardrail
from guardrail._shared.shared import SharedStore

PLENTY = 10**9
EVERYTHING = {
    "max_concurrency": 100,
    "breaker": Breaker(),
    "rate_limit": RateLimit(f"{PLENTY}/second", per="all"),
}
WITH_SLOW_CALLS = EVERYTHING | {"breaker": Breaker(slow_call_duration=1)}
PER_CLIENT = {"rate_limit": RateLimit(f"{PLENTY}/minute", per="client")}


def addresses(count):
    return [str(ip_address(2**27 + number)) for number in range(count)]


def show_added(times, bare, against=None, note=""):
    print(f"\n{bare}{note}: {times[bare]:.2f} us")
    for name, time in times.items():
        if name != bare:
            added = time - times[bare]
            ratio = f"  {added / (times[against] - times[bare]):.2f}x {against}" if against else ""
            print(f"  {name:44}+{added:6.2f} us{ratio}")


async def refusing(connection, expect, **options):
    """A guard that refuses every request: its one slot is taken, or its rate is spent."""
    app = Guardrail(empty_asgi, **options)
    await asgi_requests(connection, app)(1)
    if expect == 503:
        stuck = Guardrail(lambda *_: asyncio.Future(), guard=app.guard)
        refusing.holder = asyncio.create_task(asgi_requests(connection, stuck)(1))
        await asyncio.sleep(0)
    return asgi_requests(connection, app, expect=expect)


def with_pyresilience(breaker):
    config = pyresilience.ResilienceConfig(
        bulkhead=pyresilience.BulkheadConfig(max_concurrent=100),
        circuit_breaker=breaker,
        rate_limiter=pyresilience.RateLimiterConfig(max_calls=PLENTY),
    )
    return ResilientMiddleware(empty_asgi, config)


async def middlewares(connection):
    async def everybody(scope):
        return "everybody", "default"

    rules = {"^/": [ratelimit.Rule(second=PLENTY)]}
    apps = {
        "an empty ASGI app": empty_asgi,
        "guardrail, defaults": Guardrail(empty_asgi),
        "guardrail, cap and breaker": Guardrail(empty_asgi, max_concurrency=100, breaker=Breaker()),
        "guardrail, cap, breaker, rate": Guardrail(empty_asgi, **EVERYTHING),
        'the same with share="process"': Guardrail(empty_asgi, share="process", **EVERYTHING),
        "guardrail, per-client rate": Guardrail(empty_asgi, **PER_CLIENT),
        "pyresilience": with_pyresilience(
            pyresilience.CircuitBreakerConfig(sliding_window_size=100)
        ),
        "asgi-ratelimit": ratelimit.RateLimitMiddleware(
            empty_asgi, everybody, MemoryBackend(), rules
        ),
    }
    contenders = {name: asgi_requests(connection, app) for name, app in apps.items()}
    spent = EVERYTHING | {"rate_limit": RateLimit("1/hour", per="all")}
    contenders["cap, breaker, rate: refused by the cap"] = await refusing(
        connection, 503, **EVERYTHING | {"max_concurrency": 1}
    )
    contenders["cap, breaker, rate: refused by the rate"] = await refusing(connection, 429, **spent)
    show_added(await microseconds(connection, contenders), "an empty ASGI app", "pyresilience")


async def slow_calls(connection):
    breaker = pyresilience.CircuitBreakerConfig(
        sliding_window_size=100, slow_call_duration=1, slow_call_rate_threshold=0.5
    )
    apps = {
        "an empty ASGI app": empty_asgi,
        "guardrail": Guardrail(empty_asgi, **WITH_SLOW_CALLS),
        "pyresilience": with_pyresilience(breaker),
    }
    times = await microseconds(
        connection, {name: asgi_requests(connection, app) for name, app in apps.items()}
    )
    note = ", with a cap, a total rate and a breaker that watches slow calls"
    show_added(times, "an empty ASGI app", "pyresilience", note)


def fastapi_app(decorate=lambda function: function):
    app = FastAPI()

    @app.get("/")
    @decorate
    async def empty(request: Request):
        return None

    return app


def flask_app():
    app = Flask(__name__)
    app.add_url_rule("/", "empty", lambda: "")
    return app


async def rate_limiters(connection):
    limiter = slowapi.Limiter(key_func=get_remote_address)
    apps = {
        "an empty FastAPI route": (bare := fastapi_app()),
        "guardrail": Guardrail(bare, **PER_CLIENT),
        "the same with adaptive=False": Guardrail(bare, adaptive=False, **PER_CLIENT),
        "slowapi": fastapi_app(limiter.limit(f"{PLENTY}/minute")),
    }
    contenders = {name: asgi_requests(connection, app) for name, app in apps.items()}
    show_added(await microseconds(connection, contenders), "an empty FastAPI route", "slowapi")
    scopes = [connection.scope(client=client) for client in addresses(5000)]
    contenders = {name: asgi_requests(connection, app, scopes) for name, app in apps.items()}
    times = await microseconds(connection, contenders)
    show_added(times, "an empty FastAPI route", "slowapi", note=", 5,000 clients in turn")

    flask_limiter.Limiter(
        flask_limiter.util.get_remote_address,
        app=(limited := flask_app()),
        default_limits=[f"{PLENTY}/minute"],
        storage_uri="memory://",
    )
    apps = {
        "an empty Flask route": (bare := flask_app()),
        "guardrail": WSGIGuardrail(bare, **PER_CLIENT),
        "Flask-Limiter": limited,
    }
    contenders = {name: wsgi_requests(connection, app) for name, app in apps.items()}
    show_added(await microseconds(connection, contenders), "an empty Flask route", "Flask-Limiter")


async def by_user(connection):
    """Each app authenticates in a dependency, and then counts that user."""

    def app_with(spend=None, decorate=lambda function: function):
        app = FastAPI()

        async def current_user(request: Request):
            request.state.user = user = request.scope["client"][0].replace(".", "-")
            if spend:
                await spend(user)

        @app.get("/", dependencies=[Depends(current_user)])
        @decorate
        async def empty(request: Request):
            return None

        return app

    limiter = slowapi.Limiter(key_func=lambda request: request.state.user)
    guard = Guard(limits={"api": RateLimit(f"{PLENTY}/minute")})
    apps = {
        (bare := "a FastAPI route with a dependency"): app_with(),
        "guardrail": Guardrail(app_with(guard.limit("api").aspend), guard=guard),
        "slowapi": app_with(decorate=limiter.limit(f"{PLENTY}/minute")),
    }
    scopes = [connection.scope(client=client) for client in addresses(5000)]
    contenders = {name: asgi_requests(connection, app, scopes) for name, app in apps.items()}
    show_added(await microseconds(connection, contenders), bare, "slowapi", ", 5,000 users in turn")


async def wsgi(connection):
    def empty(environ, start_response):
        start_response("200 OK", [("Content-Length", "2")])
        return [b"ok"]

    apps = {
        "an empty WSGI app": empty,
        "guardrail, defaults": WSGIGuardrail(empty),
        "guardrail, cap, slow-call breaker, rate": WSGIGuardrail(empty, **WITH_SLOW_CALLS),
        "guardrail, per-client rate": WSGIGuardrail(empty, **PER_CLIENT),
    }
    contenders = {name: wsgi_requests(connection, app) for name, app in apps.items()}
    show_added(await microseconds(connection, contenders), "an empty WSGI app")


async def outgoing(connection):
    """Each call has a cap and a breaker, and runs inside a worker that has joined its server."""

    def plain():
        pass

    async def coroutine():
        pass

    def calls(function):
        async def run(turns):
            for _ in range(turns):
                if (result := function()) is not None:
                    await result

        return run

    await asgi_requests(connection, app := Guardrail(empty_asgi))(1)
    for function in plain, coroutine:
        ours = Dependency(function.__name__, max_concurrency=100, breaker=Breaker()).protect
        theirs = pyresilience.resilient(
            bulkhead=pyresilience.BulkheadConfig(max_concurrent=100),
            circuit_breaker=pyresilience.CircuitBreakerConfig(sliding_window_size=100),
        )
        bare = f"an empty {function.__name__} function"
        functions = {bare: function, "guardrail": ours(function), "pyresilience": theirs(function)}
        times = await microseconds(connection, {name: calls(f) for name, f in functions.items()})
        show_added(times, bare, "pyresilience")
    del app  # its guard had to live until here


async def sharing(connection):
    apps = {"one process": Guardrail(empty_asgi, share="process", **EVERYTHING)}
    with contextlib.ExitStack() as siblings:
        for workers in (2, 32):
            app = apps[f"{workers} workers' rows"] = Guardrail(empty_asgi, **EVERYTHING)
            await asgi_requests(connection, app)(1)
            sharing = app.guard._runtime.sharing
            for _ in range(workers - 1):
                sibling = SharedStore.join(
                    sharing.store.identity, sharing._rules.server.run_id(), 0
                )
                siblings.callback(sibling.close)
            assert len(app.guard.snapshot().workers) == workers
        contenders = {name: asgi_requests(connection, app) for name, app in apps.items()}
        show_added(await microseconds(connection, contenders), "one process", "2 workers' rows")


async def with_routes(connection, count):
    rules = {f"GET /area{n}/items/{{id}}": Rule(max_concurrency=100) for n in range(count)}
    scopes = [connection.scope(f"/area{n}/items/7") for n in range(count)]
    return asgi_requests(connection, Guardrail(empty_asgi, rules=rules), scopes)


async def with_clients(connection, count):
    scopes = [connection.scope(client=client) for client in addresses(count)]
    return asgi_requests(connection, Guardrail(empty_asgi, **PER_CLIENT), scopes)


async def with_waiters(connection, count):
    """So many callers queue for one slot, again and again. The holder ends when it is told to."""
    entered, holder = asyncio.Queue(), None

    async def app(scope, receive, send):
        entered.put_nowait(may_end := asyncio.Future())
        await may_end
        await empty_asgi(scope, receive, send)

    async def nothing(*_):
        pass

    async def caller():
        while True:
            await guarded(connection.scope(), asyncio.Future, nothing)

    async def run(turns):
        nonlocal holder
        for _ in range(turns):
            holder.set_result(None)
            holder = await entered.get()

    guard = Guard(max_concurrency=1, max_queue_size=count, max_queueing_time="1h", adaptive=False)
    guarded = Guardrail(app, guard=guard)
    run.callers = [asyncio.create_task(caller()) for _ in range(count + 1)]
    holder = await entered.get()
    assert guard.snapshot().queued == count
    return run


async def scale(connection):
    print()
    for build, many in (with_routes, 1000), (with_clients, 100_000), (with_waiters, 10_000):
        contenders = {count: await build(connection, count) for count in (many // 10, many)}
        for count, run in contenders.items():
            for _ in range(count // 50):  # each route is bound, and each client seen
                connection.refresh()
                await run(50)
        few, lots = (await microseconds(connection, contenders)).values()
        what = build.__name__.removeprefix("with_")
        print(f"{many:,} {what}: {lots:.2f} us, {lots / few:.2f}x the {few:.2f} us with a tenth")


async def main():
    logging.getLogger("guardrail").setLevel(logging.ERROR)
    for section in outgoing, middlewares, slow_calls, wsgi, rate_limiters, by_user, sharing, scale:
        if section.__name__ in sys.argv[1:] or not sys.argv[1:]:
            await section(Connection())


if __name__ == "__main__":
    asyncio.run(main())
