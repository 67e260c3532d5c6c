"""Reading a WSGI request's headers, and sending a whole response."""

from wsgiref.types import StartResponse, WSGIEnvironment

from guardrail._admission.refusal import Headers, Response


def header(environ: WSGIEnvironment, name: str) -> str | None:
    value: str | None = environ.get(f"HTTP_{name.upper().replace('-', '_')}")
    return value


def send_response(
    environ: WSGIEnvironment, start_response: StartResponse, response: Response, extra: Headers = ()
) -> list[bytes]:
    start_response(response.status_line, [*response.headers, *extra])
    return [b"" if environ.get("REQUEST_METHOD") == "HEAD" else response.body]
