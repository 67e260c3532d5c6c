import re
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.cli.support import guardrail, interrupt, running
from tests.support.servers import free_port

STORY = (
    r"\d+ served, [^\n]*\d+ refused \(concurrency\)",
    r"breaker open: \d+ of \d+ calls failed",
    r"breaker half-open",
    r"breaker open: a probe failed",
    r"breaker closed: the probes passed",
    r"Done",
)


def assert_nothing_is_left(output, folder):
    port = int(re.search(r"is on http://127.0.0.1:(\d+)", output)[1])
    socket.create_server(("127.0.0.1", port)).close()
    assert not list(folder.iterdir())


def test_both_demos_show_isolation_the_cap_and_the_breaker_and_then_stop(tmp_path):
    def run(arguments):
        with running("examples.demo", *arguments, env={"TMPDIR": str(tmp_path)}) as demo:
            output, errors = demo.communicate(timeout=110)
        assert (demo.returncode, errors) == (0, "")
        return output

    with ThreadPoolExecutor() as pool:  # they mostly wait
        fastapi, flask = pool.map(run, [[], ["--flask"]])

    assert "FastAPI" in fastapi and "Flask" in flask
    for output in fastapi, flask:
        assert re.search(r"GET /reports holds .* is\s+isolated", output, re.DOTALL), output
        assert re.search(".*".join(STORY), output, re.DOTALL), output
        assert_nothing_is_left(output, tmp_path)


@pytest.mark.parametrize("lasting", ["2m", "200ms"])
def test_with_the_dashboard_it_stays_until_ctrl_c_or_its_time(tmp_path, lasting):
    ports = "--port", (port := free_port()), "--dashboard-port", (page_port := free_port())
    arguments = "--flask", "--dashboard", "--for", lasting, *ports
    with running("examples.demo", *arguments, env={"TMPDIR": str(tmp_path)}) as demo:
        first_line = demo.stdout.readline()
        if lasting == "2m":
            url = next(line for line in demo.stdout if "token=" in line).split()[-1]
            (server,) = httpx.get(url.replace("/?", "/figures?"), timeout=30).json()["servers"]
            assert server["label"] == f"shop on 127.0.0.1:{port}" and f":{page_port}/" in url
            assert "GET /products" in guardrail("status", "--server", port).stdout
            interrupt(demo)
        assert demo.wait(60) == 0
    assert_nothing_is_left(first_line, tmp_path)
