import os

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import FileResponse, HttpResponse, StreamingHttpResponse
from django.urls import include, path, re_path

from guardrail import Guardrail, Rule, WSGIGuardrail
from tests.adapter.apps import common

settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="for tests")
if os.environ["INTERFACE"] == "asgi":
    guard = common.make_guard(**{"/capped/hold/late": Rule(response_timeout="200ms")})
    app, stream = Guardrail(get_asgi_application(), guard=guard), common.stream_async
else:
    guard = common.make_guard()
    app, stream = WSGIGuardrail(get_wsgi_application(), guard=guard), common.stream

capped = [
    re_path(r"^hold/(?P<name>\w+)$", lambda _, name: HttpResponse(common.hold(name))),
    path("stream", lambda _: StreamingHttpResponse(stream())),
    path("file", lambda _: FileResponse((common.FOLDER / "file").open("rb"))),
    path("echo", lambda request: HttpResponse(request.body)),
]
urlpatterns = [
    path("ping", lambda _: HttpResponse(common.figures(guard))),
    path("routes", lambda _: HttpResponse("\n".join(guard.snapshot().routes))),
    path("capped/", include(capped)),
    path("status/<int:code>", lambda _, code: HttpResponse(status=code)),
    path("broken", lambda _: 1 / 0),
]
