"""A project as `startproject` makes it, under its commands and on real servers."""

import os
import subprocess
import sys

import pytest

from tests.support.servers import GUNICORN, ROOT, UVICORN, serve
from tests.support.waiting import eventually

SETTINGS = """
import json, os

MIDDLEWARE.insert(0, os.environ.get("FIRST", "guardrail.django.GuardrailMiddleware"))
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
GUARDRAIL = {
    "limits": {"logins": {"rate": "2/hour", "count_statuses": [401]}},
    "rules": {"/stream": {"max_concurrency": 1}},
} | json.loads(os.environ.get("MORE", "{}"))
"""
URLS = """
import asyncio, os, time
from django.contrib.auth import authenticate
from django.http import HttpResponse, JsonResponse, StreamingHttpResponse

def guard():  # so that nothing but MIDDLEWARE names guardrail when the checks begin
    from guardrail.django import get_guard
    return get_guard()

def log_in(request):
    guard().limit("logins").spend(request.POST["username"])
    return HttpResponse(status=200 if authenticate(**request.POST.dict()) else 401)

def chunks():
    while True:
        yield b"."
        time.sleep(0.01)

async def async_chunks():
    while True:
        yield b"."
        await asyncio.sleep(0.01)

def stream(request):
    return StreamingHttpResponse(async_chunks() if hasattr(request, "scope") else chunks())

def signal(request):
    return HttpResponse(guard().snapshot().workers[0].signal)

urlpatterns += [path("login", log_in), path("stream", stream), path("signal", signal)]
"""
TESTS = """
from django.contrib.auth.models import User
from django.test import LiveServerTestCase, TestCase
from urllib.request import ProxyHandler, build_opener
from mysite.urls import guard

PASSWORDS, STATUSES = ["right"] * 3 + ["wrong"] * 3, [200, 200, 200, 401, 401, 429]

class Logins(TestCase):
    @classmethod
    def setUpTestData(cls):
        for name in "ann", "bob":
            User.objects.create_user(name, password="right")

    def test_sync(self):
        forms = [{"username": "ann", "password": each} for each in PASSWORDS]
        assert [self.client.post("/login", x).status_code for x in forms] == STATUSES
        self.assertTemplateUsed(self.client.get("/admin/login/"), "admin/login.html")

    async def test_async(self):
        forms = [{"username": "bob", "password": each} for each in PASSWORDS]
        assert [(await self.async_client.post("/login", x)).status_code for x in forms] == STATUSES

class Live(LiveServerTestCase):
    def test_it_is_no_real_server(self):
        build_opener(ProxyHandler({})).open(f"{self.live_server_url}/admin/login/").close()
        snapshot = guard().snapshot()
        assert snapshot.routes and not snapshot.shared
"""


def django(project, *arguments, **env):
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=project,
        env=os.environ | {"PYTHONPATH": path} | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return done.returncode, done.stdout


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    django(folder, "-m", "django", "startproject", "mysite", ".")
    for name, text in {"settings": SETTINGS, "urls": URLS, "tests": TESTS}.items():
        with open(folder / f"mysite/{name}.py", "a") as file:
            file.write(text)
    return folder


def test_its_tests_meet_the_guard(project):
    code, output = django(project, "manage.py", "test")
    assert code == 0 and "Ran 3 tests" in output and "no issues" in output, output


def test_check_reports_bad_settings(project):
    code, output = django(project, "manage.py", "check", MORE='{"max_concurency": 1}')
    assert code and "(guardrail.E001) max_concurency" in output, output


def test_check_reports_the_wrong_class_and_a_rule_without_a_url(configure):
    from django.core.checks import run_checks
    from django.urls import path

    import guardrail.django  # noqa: F401

    rules = {name: {"max_concurrency": 1} for name in ("/a/{id}", "/b", "WEBSOCKET /c")}
    configure([path("a/<int:id>", lambda _: None)], ["guardrail.WSGIGuardrail"], rules=rules)
    wrong, typo = (each for each in run_checks() if each.id.startswith("guardrail."))
    assert wrong.is_serious() and "guardrail.django.GuardrailMiddleware" in wrong.msg
    assert (typo.id, typo.msg) == ("guardrail.W001", "the rule '/b' matches no URL")


def _warnings(code):
    from django.core.checks import run_checks

    import guardrail.django  # noqa: F401

    return [each.msg for each in run_checks() if each.id == f"guardrail.{code}"]


def test_check_sees_a_typo_beside_a_routers_format_suffix_or_a_number(configure):
    from django.urls import include, path
    from rest_framework.routers import DefaultRouter
    from rest_framework.viewsets import ViewSet

    class Items(ViewSet):
        def list(self, request): ...

    (router := DefaultRouter()).register("items", Items, basename="items")
    urls = [path("api/", include(router.urls)), path("users/<int:id>", lambda _: None)]
    typos = "/api/itmes/", "/users/me"
    rules = *typos, "/api/items/", "/api/items.json", "/api/.json", "/users/7", "/users/{id}"
    configure(urls, rules={name: {"max_concurrency": 1} for name in rules})
    assert sorted(_warnings("W001")) == [f"the rule {each!r} matches no URL" for each in typos]


def test_check_reports_a_decorated_view_without_a_url(configure, monkeypatch):
    from django.urls import path

    from guardrail.django import get_guard

    def routed(request): ...

    def forgotten(request): ...

    monkeypatch.setattr("guardrail.django._settings._handlers", [])
    configure([path("a", routed)])
    for view in routed, forgotten:
        get_guard().rule(max_concurrency=1)(view)
    [message] = _warnings("W002")
    assert ".forgotten'" in message


@pytest.mark.parametrize(
    ("command", "app", "sees_the_queue"),
    [
        (f"{GUNICORN} --workers 2 --threads 2 --preload", "mysite.wsgi", True),
        (UVICORN, "mysite.asgi:application", True),
        ("manage runserver --noreload 127.0.0.1:{port}", "", False),
    ],
    ids=["gunicorn", "uvicorn", "runserver"],
)
def test_a_server_is_guarded(project, command, app, sees_the_queue):
    with serve(command, app, cwd=project) as server:
        with server.client.stream("GET", "/stream") as first:
            assert first.status_code == 200
            assert [server.get("/stream").status_code for _ in range(4)] == [503] * 4
        eventually(lambda: _status_of_stream(server) == 200)
        if sees_the_queue and sys.platform == "linux":
            eventually(lambda: server.get("/signal").text == "socket")


def _status_of_stream(server):
    with server.client.stream("GET", "/stream") as response:
        return response.status_code
