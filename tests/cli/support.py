import contextlib
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from click.testing import CliRunner

from guardrail.cli.main import command
from tests.support.servers import ROOT
from tests.support.waiting import eventually

APP, WORKERS = "tests.cli.app:app", 4


def guardrail(*arguments, code=0):
    result = CliRunner().invoke(command, [str(each) for each in arguments], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def as_json(*arguments, code=0):
    return json.loads(guardrail(*arguments, "--json", code=code).stdout)


def snapshot_of(server):
    (snapshot,) = as_json("status", "--server", server.port)["servers"]
    return snapshot


def workers_answering(server, path, status):
    """Waits until every worker has responded to `path` with `status`."""
    pids = set()

    def all_have():
        responses = pool.map(server.get, [path] * 16)
        pids.update(each.headers["pid"] for each in responses if each.status_code == status)
        return len(pids) == WORKERS

    with ThreadPoolExecutor(16) as pool:
        eventually(all_have, seconds=60)


def trip_breaker(server):
    eventually(lambda: server.get("/flaky?status=500").status_code == 503)


@contextlib.contextmanager
def running(module, *arguments, env=None):
    """Runs a module in a subprocess until the block ends."""
    with subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background job ignores SIGINT, and its children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def interrupt(process):
    process.send_signal(signal.SIGINT)
    output, errors = process.communicate(timeout=60)
    assert process.returncode == 0 and "Traceback" not in errors, errors
    return output
