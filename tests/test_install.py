"""The package as users get it: outside the checkout, with only what it declares. No network."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.servers import ROOT
from tests.support.tools import require_tool

BARE_APPS = """
import asyncio, sys
from importlib.util import find_spec
from wsgiref.util import setup_testing_defaults
import guardrail
from guardrail import Breaker, Guardrail, WSGIGuardrail

assert guardrail.__file__.startswith(sys.prefix)
assert not any(map(find_spec, ["starlette", "werkzeug", "django", "prometheus_client", "redis"]))

def failing_wsgi(environ, start_response):
    start_response("500 Oops", [])
    return [b""]

async def failing_asgi(scope, receive, send):
    await send({"type": "http.response.start", "status": 500})
    await send({"type": "http.response.body"})

async def send(message):
    if "status" in message:
        print(message["status"])

wsgi = WSGIGuardrail(failing_wsgi, breaker=Breaker(error_count=1))
for _ in range(2):
    setup_testing_defaults(environ := {})
    list(wsgi(environ, lambda status, headers, exc_info=None: print(status[:3])))

asgi = Guardrail(failing_asgi, breaker=Breaker(error_count=1))
for _ in range(2):
    scope = {"type": "http", "method": "GET", "path": "/", "headers": []}
    asyncio.run(asgi(scope, asyncio.Queue().get, send))
"""

WATCHED_IMPORT = """
import os, sys, threading

def watch(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
    if writes or event.startswith(("os.mkdir", "_thread.start", "socket.", "subprocess.")):
        print(event, arguments)

sys.addaudithook(watch)
import guardrail
guardrail.WSGIGuardrail(lambda environ, start_response: [], max_concurrency=1)
print(threading.active_count(), "thread")
"""

METRICS_WITHOUT_THE_EXTRA = """
import guardrail
guardrail.WSGIGuardrail(lambda environ, start_response: [], metrics_path="/metrics")
"""


def run(*command, status=0, cwd=None, **env):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=inherited | env, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def link(name, folder):
    """Lends `folder` a distribution of this environment, and those that it requires."""
    found = distribution(name)
    folder.mkdir(exist_ok=True)
    for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
        if not (folder / top).exists():
            (folder / top).symlink_to(found.locate_file(top))
    for requirement in map(Requirement, found.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            link(requirement.name, folder)


def copy_of_the_project(folder):
    shutil.copytree(ROOT / "guardrail", folder / "guardrail", ignore=lambda *_: ["__pycache__"])
    for file in ROOT.iterdir():
        if file.is_file() and file.name != ".git":
            shutil.copy(file, folder)
    return folder


def as_wheel(source):
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", cwd=source)
    [wheel] = source.glob("dist/*.whl")
    return wheel


def as_git_url(source):
    author = ["-c", "user.name=tests", "-c", "user.email=tests@example.invalid"]
    for step in ["init"], ["add", "."], [*author, "commit", "--message", "The project"]:
        run(require_tool("git"), *step, cwd=source, GIT_CONFIG_GLOBAL=os.devnull)
    return f"git+{source.as_uri()}"


class Environment:
    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, self.interpreter = folder, folder / "bin/python"
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))

    def python(self, script, **options):
        return run(self.interpreter, "-I", "-B", "-c", script, cwd=self.folder, **options)


@pytest.fixture(scope="module", params=[as_wheel, as_git_url])
def installed(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    package = request.param(copy_of_the_project(folder / "source"))
    environment = Environment(folder / "environment")
    link("anyio", environment.packages)
    link("cachetools", environment.packages)
    link("pydantic", environment.packages)
    link("python-mimeparse", environment.packages)
    link("hatchling", folder / "builder")
    pip = [sys.executable, "-m", "pip", "--isolated", "--python", environment.interpreter]
    offline = ["--no-index", "--no-build-isolation", "--no-cache-dir"]
    run(*pip, "install", *offline, package, PYTHONPATH=str(folder / "builder"))
    shutil.rmtree(folder / "source")
    return environment


def test_it_guards_bare_apps_with_no_framework_present(installed):
    assert installed.python(BARE_APPS).stdout.split() == ["500", "503", "500", "503"]


def test_it_ships_its_types_and_every_file_of_the_package(installed):
    def files(root):
        found = (each.relative_to(root) for each in root.glob("guardrail/**/*") if each.is_file())
        return {str(each) for each in found if "__pycache__" not in each.parts}

    assert "guardrail/py.typed" in files(installed.packages)
    assert files(installed.packages) == files(ROOT)


def test_importing_and_mounting_it_make_no_thread_file_or_socket(installed):
    assert installed.python(WATCHED_IMPORT).stdout == "1 thread\n"


def test_the_command_without_its_extra_gives_a_one_line_hint(installed):
    done = run(installed.folder / "bin/guardrail", "status", status=1)
    [hint] = (done.stdout + done.stderr).splitlines()
    assert "cli extra" in hint


def test_metrics_without_their_extra_stop_the_start_with_a_hint(installed):
    done = installed.python(METRICS_WITHOUT_THE_EXTRA, status=1)
    assert "prometheus extra" in done.stderr.splitlines()[-1]
