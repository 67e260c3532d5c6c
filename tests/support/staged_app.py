"""One app in both protocols, which tests steer through files in the folder $STAGE.

/hold/NAME writes its pid to NAME.entered, and answers once NAME.released exists. /alone notices
any other request that is inside it, in any worker.
"""

import ctypes
import dataclasses
import fcntl
import json
import os
import time
from pathlib import Path

import anyio

from guardrail import Guard, Guardrail, WSGIGuardrail

STAGE = Path(os.environ["STAGE"])
options = json.loads((STAGE / "guard.json").read_text())
guard = Guard.from_file(os.environ["RULES"]) if "RULES" in os.environ else Guard(**options)
sleep = time.sleep
# The way to stall a whole worker, even under gevent, so that the next connection goes to another.
stall = ctypes.CDLL(None).usleep


class ChildEnds(BaseException):
    """Like `sys.exit()`, it unwinds through the guard."""


def handle(path):
    """Yields the times to sleep, and returns the status and the answer."""
    action, _, name = path[1:].partition("/")
    if action == "hold":
        (STAGE / f"{name}.new").write_text(str(os.getpid()))
        (STAGE / f"{name}.new").rename(STAGE / f"{name}.entered")
        while not (STAGE / f"{name}.released").exists():
            yield 0.005
    elif action == "alone":
        with open(STAGE / "alone", "w") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return 409, os.getpid()
            yield 0.002
    elif action == "stall":
        stall(20_000)
    elif action == "allocate":
        bytes(int(name) * 2**20)
    elif action == "snapshot":
        return 200, dataclasses.asdict(guard.snapshot())
    elif action == "fork":
        if (child := os.fork()) == 0:
            if name == "exit":
                raise ChildEnds
            time.sleep(60)
            os._exit(0)
        if name == "exit":
            os.waitpid(child, 0)
        yield from handle("/hold/forked")
    return 500 if name == "fail" else 200, os.getpid()


def wsgi_app(environ, start_response):
    steps = handle(environ["PATH_INFO"])
    try:
        while True:
            sleep(next(steps))
    except StopIteration as end:
        status, answer = end.value
    body = json.dumps(answer).encode()
    start_response(f"{status} Whatever", [("Content-Length", str(len(body)))])
    return [body]


async def asgi_app(scope, receive, send):
    if scope["type"] == "lifespan":
        for _ in ("startup", "shutdown"):
            await send({"type": f"{(await receive())['type']}.complete"})
        return
    steps = handle(scope["path"])
    try:
        while True:
            await anyio.sleep(next(steps))
    except StopIteration as end:
        status, answer = end.value
    body = json.dumps(answer).encode()
    headers = [(b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def wsgi(environ, start_response):
    try:
        return guarded_wsgi(environ, start_response)
    except ChildEnds:
        os._exit(0)


guarded_wsgi = WSGIGuardrail(wsgi_app, guard=guard)
asgi = Guardrail(asgi_app, guard=guard)
