"""Rules for WebSockets, on real servers."""

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.support.servers import DAPHNE, HYPERCORN, UVICORN, serve
from tests.support.waiting import eventually


@pytest.mark.parametrize(
    ("command", "status"),
    [(UVICORN, 429), (HYPERCORN, 429), (DAPHNE, 403)],
    ids=["uvicorn", "hypercorn", "daphne"],
)
def test_handshakes_and_open_connections_are_limited_by_their_own_rules_alone(command, status):
    def open_socket(path):
        return connect(f"ws://127.0.0.1:{server.port}{path}", proxy=None)

    def refusal(path):
        try:
            with open_socket(path) as socket:
                socket.send("hello")
                assert socket.recv() == "hello"
        except InvalidStatus as error:
            return error.response

    with serve(command, "tests.limits.sockets_app:app") as server:
        assert [refusal("/free") for _ in range(3)] == [None] * 3
        assert refusal("/rated") is None
        refused = refusal("/rated")
        assert (refused.status_code, "Retry-After" in refused.headers) == (status, status == 429)
        with open_socket("/live"), open_socket("/live"):
            assert refusal("/live").status_code == status
        eventually(lambda: refusal("/live") is None)
        with open_socket("/metered") as socket, pytest.raises(ConnectionClosed, match="4429"):
            for _ in range(2):
                socket.send("hello")
                socket.recv()
        assert refusal("/metered").status_code == status
        assert "typo" not in server.log() and "Traceback" not in server.log()
