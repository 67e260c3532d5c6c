import socket

from flask import Flask, Response, request, send_file

from guardrail import WSGIGuardrail
from tests.adapter.apps import common

app, guard = Flask(__name__), common.make_guard()
app.wsgi_app = WSGIGuardrail(app.wsgi_app, guard=guard)
app.add_url_rule("/ping", "ping", lambda: common.figures(guard))
app.add_url_rule("/capped/hold/<name>", "hold", common.hold)
app.add_url_rule("/capped/stream", "stream", common.stream)
app.add_url_rule("/capped/file", "file", lambda: send_file(common.FOLDER / "file"))
app.add_url_rule("/capped/echo", "echo", lambda: request.get_data(), methods=["POST"])
app.add_url_rule("/status/<int:code>", "status", lambda code: ("", code))
app.add_url_rule("/broken", "broken", lambda: 1 / 0)


@app.get("/capped/after")
def work_after_the_response():
    response = Response("done")
    response.call_on_close(lambda: common.hold("after"))
    return response


def _noting_sendfile(*arguments, sendfile=socket.socket.sendfile, **named):
    (common.FOLDER / "sendfile").touch()
    return sendfile(*arguments, **named)


socket.socket.sendfile = _noting_sendfile
