"""Reading a WSGI request's headers, and sending a whole response."""

from wsgiref.types import StartResponse, WSGIEnvironment

from guardrail._core.response import Headers, Response

_UNPREFIXED = ("CONTENT_LENGTH", "CONTENT_TYPE")


def header(environ: WSGIEnvironment, name: str) -> str | None:
    key = name.upper().replace("-", "_")
    value: str | None = environ.get(key if key in _UNPREFIXED else f"HTTP_{key}")
    return value


def send_response(
    environ: WSGIEnvironment, start_response: StartResponse, response: Response, extra: Headers = ()
) -> list[bytes]:
    if response.page:
        response = response.for_client(environ.get("HTTP_ACCEPT"))
    start_response(response.status_line, [*response.headers, *extra])
    return [b"" if environ.get("REQUEST_METHOD") == "HEAD" else response.body]


def close_body(body: object) -> None:
    if close := getattr(body, "close", None):
        close()
