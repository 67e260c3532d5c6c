from litestar import Litestar, Request, Response, get, post
from litestar.middleware import DefineMiddleware
from litestar.response import File, Stream

from guardrail import Guardrail
from tests.adapter.apps import common

guard = common.make_guard()


@get("/ping")
async def ping() -> str:
    return common.figures(guard)


@get("/capped/hold/{name:str}")
async def hold(name: str) -> str:
    return await common.hold_async(name)


@get("/capped/stream")
async def stream() -> Stream:
    return Stream(common.stream_async())


@get("/capped/file")
async def file() -> File:
    return File(common.FOLDER / "file")


@post("/capped/echo", status_code=200)
async def echo(request: Request) -> Response:
    return Response(await request.body(), media_type="application/octet-stream")


@get("/status/{code:int}")
async def status(code: int) -> Response:
    return Response("", status_code=code)


@get("/broken")
async def broken() -> None:
    raise KeyError


app = Litestar(
    [ping, hold, stream, file, echo, status, broken],
    middleware=[DefineMiddleware(Guardrail, guard=guard)],
)
