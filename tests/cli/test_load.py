import json
import socket
import socketserver
import ssl
import struct
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from itertools import pairwise
from statistics import mean, stdev

import pytest

from guardrail.cli.load_generator import (
    NOT_SENT,
    TIMED_OUT,
    RequestResult,
    arrival_times,
    send_traffic,
    summarise,
)
from tests.cli.support import (
    as_json,
    guardrail,
    interrupt,
    running,
    snapshot_of,
    workers_answering,
)
from tests.support.servers import ROOT
from tests.support.tools import require_tool
from tests.support.waiting import eventually

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
BRIEF = [(100, 0.15)]
SENT = len(list(arrival_times(BRIEF, 0)))


class StubServer(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 128


@contextmanager
def stub_server(response, then_close=False, tls=None, reset=False):
    """Runs a server that responds to each request with these bytes."""

    def handle(connection, *_):
        server.connections += 1
        if reset:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        with suppress(OSError):
            connection = tls.wrap_socket(connection, server_side=True) if tls else connection
            with connection:
                while request := connection.recv(65536):
                    server.requests.append(request)
                    connection.sendall(response)
                    if then_close:
                        return

    with StubServer(("127.0.0.1", 0), handle) as server:
        server.connections, server.requests = 0, []
        server.url = f"http{'s' if tls else ''}://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


def outcomes(url, **options):
    results = send_traffic(url, BRIEF, **{"timeout": 30} | options)
    assert len(results) == SENT
    return {result.status or result.error for result in results}


def test_arrivals_are_poisson_seeded_and_follow_the_phases():
    phases = [(1000, 5), (0, 1), (100, 5)]
    times = list(arrival_times(phases, seed=1))
    gaps = [later - earlier for earlier, later in pairwise(times) if later < 5]

    assert mean(gaps) == pytest.approx(0.001, rel=0.05) == stdev(gaps)
    assert not any(5 <= at < 6 for at in times)
    assert sum(at >= 6 for at in times) == pytest.approx(500, rel=0.15)
    assert times == list(arrival_times(phases, seed=1)) != list(arrival_times(phases, seed=2))


def test_each_request_is_counted_once_and_a_fallback_is_no_goodput():
    results = [RequestResult(0, 200, None, number / 100) for number in range(1, 101)]
    results += [RequestResult(0, 200, "circuit_open", 9), RequestResult(0, 503, "overload", 9)]
    results += [RequestResult(0, 500, None, 9), RequestResult(0, None, None, 9, TIMED_OUT)]
    summary = summarise(results, seconds=4)

    assert (summary.goodput, summary.p50, summary.p99) == (25, 0.5, 0.99)
    assert summary.refusals == {"circuit_open": 1, "overload": 1}
    assert (summary.failures, summary.unanswered) == ({500: 1}, 1)
    assert summarise([], 0).p99 is None


@pytest.mark.parametrize(
    ("response", "then_close", "outcome"),
    [
        (CHUNKED + b"1\r\na\r\n0\r\n\r\n", False, 200),
        (b"HTTP/1.1 103 Early Hints\r\n\r\n" + OK, False, 200),
        (b"HTTP/1.1 201 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n", True, 201),
        (b"HTTP/1.0 200 OK\r\n\r\nuntil the end", True, 200),
        (OK, True, 200),
        (OK[:-1], True, "connection closed early"),
        (b"", True, "connection closed early"),
        (b"-ERR unknown command\r\n\r\n", False, "the response is not HTTP"),
        (OK.replace(b"OK", b"OK\r\nLink: " + b"a" * 20_000), False, 200),
        (OK.replace(b"OK", b"OK\r\nContent-Encoding: gzip"), False, 200),
        (CHUNKED + b"1\r\na\r\n", True, "connection closed early"),
        (CHUNKED + b"no size\r\n", False, "the response is not HTTP"),
    ],
)
def test_it_reads_every_kind_of_response(response, then_close, outcome):
    with stub_server(response, then_close) as server:
        assert outcomes(server.url) == {outcome}


def test_a_reset_is_told_from_a_close():
    with stub_server(b"", then_close=True, reset=True) as server:
        assert outcomes(server.url) == {"connection reset by peer"}


def test_a_request_that_the_server_drops_is_not_sent_again():
    with stub_server(b"", then_close=True) as server:
        outcomes(server.url)
    assert len(server.requests) == SENT


def test_it_follows_no_redirect_keeps_no_cookie_and_uses_no_proxy(monkeypatch):
    moved = OK.replace(b"200 OK", b"302 Found\r\nLocation: /moved\r\nSet-Cookie: a=b")
    with stub_server(moved) as server, stub_server(OK) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        host = f"localhost:{server.server_address[1]}"  # an address could have no cookies
        assert outcomes(f"http://{host}/a/../%7E") == {302}
    (request,) = {each.lower() for each in server.requests}
    assert request.decode().split("\r\n") == [
        "get /a/../%7e http/1.1",
        f"host: {host}",
        "user-agent: guardrail-load",
        "",
        "",
    ]


def test_keep_alive_can_be_turned_off():
    with stub_server(OK) as kept, stub_server(OK) as fresh:
        assert (
            outcomes(kept.url, max_connections=2) == outcomes(fresh.url, keep_alive=False) == {200}
        )
    assert kept.connections <= 2 and fresh.connections == SENT


def test_a_silent_server_does_not_slow_the_sending():
    with stub_server(b"") as server:
        stop = threading.Event()

        def stop_once_all_wait(*_):
            if len(server.requests) == SENT:
                stop.set()

        send_traffic(server.url, BRIEF, timeout=30, stop=stop, on_progress=stop_once_all_wait)
    assert stop.is_set()


def test_time_spent_waiting_for_a_connection_counts():
    with stub_server(b"") as server:
        results = send_traffic(server.url, BRIEF, timeout=0.2, max_connections=1)
    assert len(results) == SENT
    assert all(each.error in (TIMED_OUT, NOT_SENT) and each.latency > 0.199 for each in results)


def test_https_is_verified_unless_it_is_told_not_to(tmp_path, monkeypatch):
    pem = tmp_path / "both.pem"
    making = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=test "
        f"-addext subjectAltName=IP:127.0.0.1 -keyout {pem} -out {pem}"
    )
    subprocess.run([require_tool("openssl"), *making.split()], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    with stub_server(OK, tls=tls) as server:
        (error,) = outcomes(server.url)
        assert error.startswith("TLS: self")
        assert outcomes(server.url, verify=False) == {200}
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        assert outcomes(server.url) == {200}


def test_the_generator_needs_neither_click_nor_rich():
    code = (
        "import sys, guardrail.cli.load_generator; assert not {'click', 'rich'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_the_command_reports_what_the_server_counted(shop):
    def counted():
        route = snapshot_of(shop)["routes"].get("GET /slow")
        return (route["outcomes"]["success"], route["refusals"]["concurrency"]) if route else (0, 0)

    eventually(lambda: not snapshot_of(shop)["in_flight"])
    guardrail("set", "/slow", "max_concurrency=1")
    workers_answering(shop, "/slow", 503)
    eventually(lambda: not snapshot_of(shop)["in_flight"])
    served, refused = counted()
    report = as_json("load", f"{shop.url}/slow", "-r", 200, "-d", "0.5s", "--timeout", "30s")

    assert report["served"] + report["refusals"]["concurrency"] == report["sent"]
    assert report["p50"] >= 0.19
    eventually(
        lambda: (
            counted() == (served + report["served"], refused + report["refusals"]["concurrency"])
        )
    )


def test_the_command_sends_a_method_headers_and_a_body():
    with stub_server(OK) as server:
        arguments = "-r", 100, "-d", "0.1s", "-X", "post", "-H", "X-Key: a:b", "--body", "é"
        assert "goodput" in guardrail("load", f"{server.url}/a b?c=d", *arguments).stdout
    request = server.requests[0]
    assert request.startswith(b"POST /a%20b?c=d HTTP/1.1") and b"x-key: a:b\r\n" in request
    assert request.endswith("é".encode())


def test_ctrl_c_reports_what_has_been_done():
    with (
        stub_server(OK) as server,
        running("guardrail", "load", server.url, "-r", 50, "-d", 60, "--json") as load,
    ):
        eventually(lambda: len(server.requests) > 30, seconds=60)
        report = json.loads(interrupt(load))
    assert report["served"] and report["seconds"] < 60


def test_a_port_that_refuses_is_an_error():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unlistening.getsockname()[1]}"
        assert "connection refused" in guardrail("load", url, "-r", 100, "-d", 0.1, code=1).stdout


@pytest.mark.parametrize(
    ("url", "more", "message"),
    [
        ("{}", [], "is not a URL"),
        ("http://me:secret@{}", [], "Authorization"),
        ("http://{}", ["-H", "X-Key"], "Name: value"),
        ("http://{}", ["-H", "X-Key: a\r\nb: c"], "cannot be sent"),
        ("http://{}", ["-X", "GET IT"], "cannot be sent"),
        ("http://{}", ["-H", "Content-Length: 5"], "cannot be sent"),
        ("http://{}", ["-H", "Transfer-Encoding: chunked"], "cannot be sent"),
        ("http://{}", ["-r", "nan"], "finite"),
        ("http://{}", ["-d", "30d"], "lower --duration"),
    ],
)
def test_bad_input_sends_nothing(url, more, message):
    with stub_server(OK) as server:
        url = url.format(server.url.removeprefix("http://"))
        assert message in guardrail("load", url, "-r", 10, *more, code=2).stderr
    assert not server.connections
