"""Follows each guide as its reader would: saves its files, starts its servers, runs its commands.

A block that starts with "# NAME" is a file. An `sh` block has commands, and a `console` block has
commands with their output, in which "..." stands for anything.
"""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import yaml

from guardrail import Guard
from tests.support.redis_servers import PATIENT
from tests.support.servers import ROOT, free_port
from tests.support.service import Service
from tests.support.tools import require_tool
from tests.support.waiting import eventually

GUIDES = [ROOT / "docs/getting-started.md", *sorted((ROOT / "docs/guides").glob("*.md"))]
_PORT = r"\b(?:8000|8001|8080|9000|6379)\b"
_SERVERS = "uvicorn", "gunicorn", "nginx", "redis-server"


def blocks(text):
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S)


def files(text):
    return {
        found[1]: body for _, body in blocks(text) if (found := re.match(r"# (\S+\.\w+)\n", body))
    }


class Reader:
    def __init__(self, folder, stack):
        self._folder, self._stack, self._servers = folder, stack, {}
        self._env = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "GUARDRAIL_STATE_DIR": str(folder),
            "XDG_RUNTIME_DIR": str(folder),
            "no_proxy": "*",
            "UVICORN_TIMEOUT_WORKER_HEALTHCHECK": "60",  # or a busy machine's workers are restarted
        }

    def follow(self, language, body):
        if name := re.match(r"# (\S+\.\w+)\n", body):
            (self._folder / name[1]).write_text(body)
        elif language == "console":
            for command, expected in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", body, re.M):
                pattern = ".*".join(re.escape(_squeezed(each)) for each in expected.split("..."))
                output = _squeezed(self._run(command))
                assert re.fullmatch(pattern, output), f"{command}\n{output}"
        else:
            assert language == "sh", body
            for command in body.splitlines():
                self._do(command)

    def _do(self, command):
        program, *words = command.split()
        if program == "export":
            self._env |= dict(each.split("=") for each in words)
        elif program in _SERVERS:
            self._start(command)
        elif program not in ("pip", "kubectl"):
            self._run(command)

    def _run(self, command):
        options = {"cwd": self._folder, "env": self._env, "capture_output": True, "text": True}
        done = subprocess.run(command, shell=True, timeout=60, **options)
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        return done.stdout

    def _start(self, command):
        """A command that is given again restarts its server."""
        where = command
        if command.startswith("nginx"):  # as root, its workers could not enter the folder
            command += " -g 'master_process off;'"
            where = (self._folder / "nginx.conf").read_text()
        command = command.replace("redis-server", "redis-server --bind 127.0.0.1")
        found = re.search(r"(?:--port |127\.0\.0\.1:)(\d+)|--bind unix:(\S+)", where)
        if command in self._servers:
            self._servers[command].close()
        self._servers[command] = stack = self._stack.enter_context(ExitStack())
        options = {"cwd": self._folder, "env": self._env, "start_new_session": True}
        process = stack.enter_context(subprocess.Popen(f"exec {command}", shell=True, **options))
        stack.callback(os.killpg, process.pid, signal.SIGKILL)

        def is_listening():
            assert process.poll() is None, command
            with (
                socket.socket(socket.AF_UNIX if found[2] else socket.AF_INET) as probe,
                suppress(OSError),
            ):
                return probe.connect(found[2] or ("127.0.0.1", int(found[1]))) is None

        eventually(is_listening, seconds=60)


def _squeezed(text):
    return " ".join(text.split())


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guide_does_what_it_says(guide):
    text = guide.read_text()
    for tool in "curl", *(each for each in _SERVERS[2:] if f"\n{each} " in text):
        require_tool(tool)
    ports = {port: str(free_port()) for port in set(re.findall(_PORT, text))}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        text = re.sub(_PORT, lambda found: ports[found[0]], text).replace("/tmp/", f"{folder}/")
        text = re.sub(r'(redis="redis://[^"]*)', rf"\1?{PATIENT}", text)
        reader = Reader(Path(folder), stack)
        for language, body in blocks(text):
            reader.follow(language, body)


def test_the_deployments_variables_work_and_its_probes_are_exempt(tmp_path, monkeypatch):
    given = files((ROOT / "docs/guides/fastapi-kubernetes.md").read_text())
    (container,) = yaml.safe_load(given["deployment.yaml"])["spec"]["template"]["spec"][
        "containers"
    ]
    (tmp_path / "guardrail.toml").write_text(given["guardrail.toml"])
    for each in container["env"]:
        folder = container["volumeMounts"][0]["mountPath"]
        monkeypatch.setenv(each["name"], each["value"].replace(folder, str(tmp_path)))
    service = Service("wsgi", guard=Guard.from_env())
    service.guard.set("*", max_concurrency=1, max_queueing_time=0)
    running = service.start("/orders")
    probes = [container[name]["httpGet"]["path"] for name in ("livenessProbe", "readinessProbe")]
    assert [service.call(path).status for path in (*probes, "/orders")] == [200, 200, 503]
    running.finish()
