import asyncio
import socket
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardrail._overload.signals import tcp
from guardrail._overload.signals.header import wait_from_stamp
from guardrail._overload.signals.lag import LoopLag
from guardrail._overload.signals.socket_table import SocketTable

NOW = 1_700_000_002.5


@pytest.mark.parametrize(
    "stamp",
    [
        "t=1700000000.500",
        "1700000000500",
        "t=1700000000500000",
        "1700000000500000000",
        " t=1700000000.5 ",
        "t=1600000000.000, t=1700000000.500",
    ],
)
def test_the_stamps_of_common_proxies_are_read(stamp):
    assert wait_from_stamp(stamp, NOW).seconds == pytest.approx(2, abs=1e-4)


@pytest.mark.parametrize("stamp", ["t=1700000003.000", "t=17000000005", "t=1600000000.000"])
def test_a_stamp_that_cannot_be_true_is_ignored(stamp):
    assert wait_from_stamp(stamp, NOW) is None


@given(st.text() | st.from_regex(r"(t=)?\d{0,25}(\.\d{0,12})?", fullmatch=True))
def test_no_stamp_raises_or_gives_an_absurd_wait(stamp):
    wait = wait_from_stamp(stamp, NOW)
    assert wait is None or (0 <= wait.seconds <= 3600 and not wait.trusted)


@pytest.mark.skipif(sys.platform != "linux", reason="socket ages are Linux's")
def test_a_sockets_age_includes_the_backlog_and_is_found_by_address_too():
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as client:
        client.connect(listener.getsockname())
        client.sendall(b"GET")
        time.sleep(0.06)
        accepted, peer = listener.accept()
        with accepted:
            table, scope = SocketTable(), {"server": listener.getsockname()}
            assert tcp.wait_of_descriptor(accepted.fileno()).seconds >= 0.04
            assert table.wait_of(scope | {"client": peer}).seconds >= 0.04
            for stranger in (("127.0.0.1", 0), ("testclient", 1), ("::1", 1), ("127.0.0.1", None)):
                assert table.wait_of(scope | {"client": stranger}) is None


def test_a_blocked_loop_shows_as_lag():
    async def lag_after_blocking():
        lag = LoopLag()
        lag.wait()
        time.sleep(0.06)
        return lag.wait().seconds

    assert asyncio.run(lag_after_blocking()) >= 0.05
