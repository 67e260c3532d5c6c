from quart import Quart, request, send_file

from guardrail import Guardrail
from tests.adapter.apps import common

app, guard = Quart(__name__), common.make_guard()
app.asgi_app = Guardrail(app.asgi_app, guard=guard)
app.add_url_rule("/ping", "ping", lambda: common.figures(guard))
app.add_url_rule("/capped/hold/<name>", "hold", common.hold_async)
app.add_url_rule("/capped/stream", "stream", lambda: common.stream_async())
app.add_url_rule("/status/<int:code>", "status", lambda code: ("", code))
app.add_url_rule("/broken", "broken", lambda: 1 / 0)


@app.get("/capped/file")
async def file():
    return await send_file(common.FOLDER / "file", "application/octet-stream")


@app.post("/capped/echo")
async def echo():
    return await request.get_data()
