"""Decorators' and default budgets belong to the server, not to a worker or a run."""

import errno
import socket

from click.testing import CliRunner

from guardrail.cli.main import command as guardrail
from tests.support.servers import GUNICORN, free_port, serve
from tests.support.waiting import eventually

APP = "tests.routing.decorated_app"


def is_closed(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == errno.ECONNREFUSED


def test_workers_share_them_the_command_shows_them_and_a_restart_keeps_them(state_dir):
    port, name = free_port(), f"handler:{APP}.report"
    with serve(f"{GUNICORN} -w 2 --max-requests 1", f"{APP}:app", port=port) as server:
        assert len({server.get(path).text for path in ("/a", "/b", "/a")}) == 3  # workers
        assert [server.get(path).status_code for path in ("/b", "/plain")] == [429, 200]
    eventually(lambda: is_closed(port))  # its killed workers may outlast it
    with serve(GUNICORN, f"{APP}:app", port=port) as server:
        statuses = [server.get(path).status_code for path in ("/a", "/plain", "/plain")]
        assert statuses == [429, 200, 429]
        for command in "status --json", "explain GET /b --json":
            assert name in CliRunner().invoke(guardrail, command).output
