"""Every operation ends, and runs at most once, whatever happens to its round trip."""

import asyncio
import socketserver
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

from guardrail._redis.connection import RedisConnection
from guardrail._redis.script import Operation
from tests.redis.support import delay_replies
from tests.support.redis_servers import RedisServer, new_name
from tests.support.servers import ROOT
from tests.support.waiting import eventually


def holdoffs(*read):
    return Operation(["fleet.holdoffs"], ["holdoffs"], *read)


@pytest.fixture
def connection(redis_server):
    with RedisConnection(redis_server.url, new_name()) as connection:
        yield connection


@contextmanager
def broken_redis(reply):
    """Yields its port and the scripts it got. It gives each that reply, or with None hangs up."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            for line in self.rfile:
                words = [self.read_word() for _ in range(int(line[1:]))]
                if words[0] != b"EVALSHA":
                    self.wfile.write(b"-ERR unknown command\r\n")
                    continue
                scripts.append(words)
                if reply is None:
                    return
                self.wfile.write(reply)

        def read_word(self):
            return self.rfile.read(int(self.rfile.readline()[1:]) + 2)[:-2]

    scripts = []
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server.server_address[1], scripts
        finally:
            server.shutdown()


@pytest.mark.parametrize("reply", [None, b"", b"$100\r\n[[tr"], ids=["closed", "silent", "half"])
def test_a_script_without_a_whole_reply_fails_and_is_not_sent_again(reply, monkeypatch):
    monkeypatch.setattr("guardrail._redis.primary._CONNECT_TIMEOUT", 3600)  # must not apply
    with broken_redis(reply) as (port, scripts):
        url = f"redis://127.0.0.1:{port}?retry_on_timeout=yes"
        with RedisConnection(url, "shop") as connection, pytest.raises(OSError):
            connection.call(holdoffs())
        eventually(lambda: scripts)
    assert len(scripts) == 1


def test_a_distant_redis_keeps_its_connection_when_a_request_runs_out_of_time(monkeypatch):
    with RedisServer() as server, RedisConnection(server.url, "shop") as connection:
        connections = server.client.info("stats")["total_connections_received"]
        delay_replies(monkeypatch, tenths=6)
        with pytest.raises(OSError, match="no reply came"):  # loading the script takes two
            connection.call(holdoffs())
        assert not connection.call(holdoffs())
        assert server.client.info("stats")["total_connections_received"] == connections


def test_a_distant_redis_gets_a_batch_while_it_owes_a_reply():
    with RedisServer() as server, RedisConnection(server.url, "shop") as connection:
        connection.call(holdoffs())
        batcher, order = connection._batcher(), []
        batcher.round_trip = connection.timeout / 4
        server.client.script_flush()  # so that both must go again
        server.pause()
        for number in 1, 2:
            connection.submit([holdoffs()], lambda number=number: order.append(number))
            eventually(lambda number=number: len(batcher._sent) == number)
        server.resume()
        assert not connection.call(holdoffs())
        assert order == [1, 2]


def test_a_connection_that_was_closed_while_idle_costs_no_operation(monkeypatch):
    monkeypatch.setattr("guardrail._redis.batching._IDLE_AFTER", 0)
    with RedisServer() as server, RedisConnection(server.url, "shop") as connection:
        connection.call(holdoffs())
        assert server.client.client_kill_filter(_type="normal", skipme=True)
        assert not connection.call(holdoffs())


def test_a_fault_in_reading_one_reply_fails_only_that_operation(connection, caplog):
    faulty, sound = holdoffs(lambda reply: 1 / 0), holdoffs()
    connection.run(sound, faulty)
    assert faulty.error and not sound.error and "ZeroDivisionError" in caplog.text
    assert not connection.call(holdoffs())


def test_code_that_runs_inside_a_round_trip_does_not_wait_for_itself(connection):
    inner = holdoffs()
    connection.call(holdoffs(lambda reply: connection.run(inner)))
    assert "already" in inner.error


def test_a_cancelled_caller_disturbs_no_other(connection):
    async def main():
        cancelled, other = connection.start(holdoffs()), connection.start(operation)
        cancelled.cancel()
        await other

    operation = holdoffs()
    asyncio.run(main())
    assert operation.is_done and not operation.error


def test_neither_a_forked_child_nor_a_finalizer_at_exit_hangs(redis_server):
    program = f"""
import os
from guardrail._redis.connection import RedisConnection
from guardrail._redis.script import Operation

class Caller:
    def __init__(self):
        self.connection = RedisConnection({redis_server.url!r}, "forks")

    def ask(self, Operation=Operation, write=os.write):
        self.connection.run(operation := Operation(["fleet.holdoffs"], ["holdoffs"]))
        write(1, f"{{operation.error}}\\n".encode())

    __del__ = ask

caller = Caller()
caller.ask()
if not os.fork():
    caller.ask()
    os._exit(0)
os.wait()
caller.ask()
"""
    command = [sys.executable, "-c", program]
    output = subprocess.check_output(command, cwd=ROOT, text=True, timeout=60)
    assert output.splitlines() == ["None", "None", "None", "Python is shutting down"]
