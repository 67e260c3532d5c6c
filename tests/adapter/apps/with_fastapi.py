from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse, StreamingResponse

from guardrail import Guardrail
from tests.adapter.apps import common

app, guard = FastAPI(), common.make_guard()
app.add_middleware(Guardrail, guard=guard)
app.get("/ping")(lambda: Response(common.figures(guard)))
app.get("/capped/hold/{name}")(common.hold)
app.get("/capped/stream")(lambda: StreamingResponse(common.stream_async()))
app.get("/capped/file")(lambda: FileResponse(common.FOLDER / "file"))
app.get("/broken")(lambda: 1 / 0)


@app.get("/status/{code}")
def status(code: int):
    return Response(status_code=code)


@app.post("/capped/echo")
async def echo(request: Request):
    return Response(await request.body())
