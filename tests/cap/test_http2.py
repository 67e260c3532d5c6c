"""On HTTP/2, what happens to one request leaves the others on its connection alone."""

from contextlib import closing, suppress
from importlib.util import find_spec

import pytest
from h2.connection import H2Connection
from h2.events import DataReceived, ResponseReceived, StreamReset
from h2.exceptions import StreamClosedError

from tests.support.servers import GRANIAN, GUNICORN, HYPERCORN, UVICORN, serve
from tests.support.waiting import eventually

H2C = " --http-protocols h2,h1 --http2-cleartext prior-knowledge"
IGNORED_FRAME = (100).to_bytes(3) + b"\xf0" + bytes(105)  # of a type that has no meaning
SERVERS = {
    "hypercorn": (HYPERCORN, "asgi"),
    "granian": (GRANIAN, "asgi"),
    "gunicorn-asgi": (f"{GUNICORN} -k asgi --keep-alive 60{H2C}", "asgi"),
    "gunicorn": (f"{GUNICORN} --threads 4 --keep-alive 60{H2C}", "wsgi"),
}
if find_spec("zttp"):  # it is no requirement, as every other test's uvicorn would then use it
    SERVERS["uvicorn"] = f"{UVICORN} --http zttp --http2", "asgi"


class Client:
    """One connection, whose uploads can be left unfinished."""

    def __init__(self, server):
        self.socket, self.h2, self.statuses = server.connect(), H2Connection(), {}
        self.h2.initiate_connection()

    def start(self, path, has_a_length=True):
        stream = self.h2.get_next_available_stream_id()
        headers = {":method": "POST", ":scheme": "http", ":authority": "a", ":path": path}
        self.h2.send_headers(stream, [*headers.items(), *[("content-length", "4")] * has_a_length])
        return self.send(stream, b"ab")

    def send(self, stream, data, is_last=False):
        self.h2.send_data(stream, data, end_stream=is_last)
        self.socket.sendall(self.h2.data_to_send())
        return stream

    def finish(self, stream):
        return self.status(self.send(stream, b"cd", is_last=True))

    def status(self, stream):
        while stream not in self.statuses:
            data = self.socket.recv(65_536)
            assert data, "the server has closed the connection"
            for event in self.h2.receive_data(data):
                if isinstance(event, ResponseReceived):
                    self.statuses[event.stream_id] = int(dict(event.headers)[b":status"])
                elif isinstance(event, StreamReset):
                    self.statuses.setdefault(event.stream_id, None)
                elif isinstance(event, DataReceived):
                    self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
        return self.statuses[stream]

    def close(self):
        self.socket.close()


@pytest.fixture(params=SERVERS, scope="module")
def server(request):
    command, app = SERVERS[request.param]
    with serve(command, f"tests.cap.http2_app:{app}") as server:
        server.is_asgi = app == "asgi"
        yield server


def test_a_stall_is_found_beside_other_traffic_and_ends_only_its_own_request(server):
    with closing(Client(server)) as client:
        stalled, others = client.start("/upload"), [client.start("/other") for _ in range(3)]

        def is_cut():
            client.socket.sendall(IGNORED_FRAME)
            return "a client that stalled was cut off" in server.log()

        eventually(is_cut)
        if server.is_asgi:
            assert client.status(stalled) == 408
        else:  # gunicorn serves a connection's requests in turn
            assert client.finish(stalled) == 408
        assert [client.finish(each) for each in others] == [200] * 3
    assert "Traceback" not in server.log()


def test_a_refused_upload_that_never_ends_leaves_the_others_alone(server):
    with closing(Client(server)) as client:
        refused, others = client.start("/refused"), [client.start("/other") for _ in range(3)]
        assert client.status(refused) == 503
        assert [client.finish(each) for each in others] == [200] * 3
        assert client.finish(client.start("/other")) == 200


@pytest.mark.parametrize("has_a_length", [True, False])
def test_so_does_one_that_goes_on(server, has_a_length):
    with closing(Client(server)) as client:
        refused, other = client.start("/refused", has_a_length), client.start("/other")
        assert client.status(refused) == 503
        with suppress(StreamClosedError):  # the server has told the client to stop
            client.send(refused, b"cd", is_last=True)
        assert client.finish(other) == 200
