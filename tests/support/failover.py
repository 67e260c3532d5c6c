"""Replaces a Redis primary under load, for the tests and for the benchmark that times it."""

import itertools
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import redis

from tests.support.redis_servers import RedisServer, cluster_node, redis_cluster
from tests.support.servers import GUNICORN, UVICORN, free_port, serve
from tests.support.waiting import eventually

_APP, _NAME = "tests.rate_limit.apps", "shop"
_keys = map(str, itertools.count())


class Setup(NamedTuple):
    url: str
    primary: RedisServer
    replica: RedisServer
    is_promoted: object  # a function


class Result(NamedTuple):
    statuses: Counter
    longest_request: float
    shared_after: float  # seconds from the promotion


def _is_primary(server):
    with suppress(redis.ConnectionError):  # Sentinel drops its clients as it promotes it
        return server.client.info("replication")["role"] == "master"


def _is_in_sync(replica):
    return replica.client.info("replication").get("master_link_status") == "up"


@contextmanager
def with_sentinel():
    with ExitStack() as stack:
        primary = stack.enter_context(RedisServer())
        replica = stack.enter_context(RedisServer("--replicaof", "127.0.0.1", str(primary.port)))
        eventually(lambda: _is_in_sync(replica))
        config = Path(stack.enter_context(tempfile.TemporaryDirectory()), "sentinel.conf")
        config.write_text(
            f"sentinel monitor cache 127.0.0.1 {primary.port} 1\n"
            "sentinel down-after-milliseconds cache 1500\nsentinel failover-timeout cache 4000\n"
        )
        sentinel = stack.enter_context(RedisServer("--sentinel", config=[config]))
        eventually(
            lambda: any(
                each.get("master-link-status") == "ok"
                for each in sentinel.client.sentinel_slaves("cache")
            )
        )
        hosts = f"127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}"  # the first is down
        yield Setup(
            f"redis+sentinel://{hosts}/cache", primary, replica, lambda: _is_primary(replica)
        )


@contextmanager
def with_a_cluster():
    options = "--cluster-node-timeout", "1500", "--cluster-replica-validity-factor", "0"
    with redis_cluster(*options) as nodes, cluster_node(bus := free_port(), *options) as replica:
        slot = nodes[0].client.execute_command("CLUSTER", "KEYSLOT", _NAME)
        primary = nodes[slot * 3 // 16384]
        for node in nodes:
            node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", replica.port, bus)
        eventually(lambda: replica.client.cluster("info")["cluster_state"] == "ok")
        own_id = primary.client.execute_command("CLUSTER", "MYID")
        replica.client.execute_command("CLUSTER", "REPLICATE", own_id)
        eventually(lambda: _is_in_sync(replica))
        eventually(lambda: all("slave" in str(each.client.cluster("nodes")) for each in nodes))
        # The only node in the URL is the one that will fail.
        yield Setup(primary.bare_url, primary, replica, lambda: _is_primary(replica))


def fail_over(setup, end_primary):
    """Two servers share a limit, while `end_primary` kills or pauses their Redis."""
    env = {"REDIS_URL": setup.url, "NAME": _NAME}
    statuses, times, is_over = Counter(), [], threading.Event()

    def are_sharing():
        headers = {"X-API-Key": next(_keys)}
        return [each.get("/five", headers=headers).status_code for each in servers * 3][-1] == 429

    def load(server):
        seen = Counter()
        while not is_over.wait(0.01):
            began = time.monotonic()
            seen[server.get("/five", headers={"X-API-Key": next(_keys)}).status_code] += 1
            times.append(time.monotonic() - began)
        return seen

    with (
        serve(UVICORN, f"{_APP}:asgi", env) as asgi,
        serve(f"{GUNICORN} --threads 4", f"{_APP}:wsgi", env) as wsgi,
        ThreadPoolExecutor(4) as pool,
    ):
        servers = [asgi, wsgi]
        eventually(are_sharing)
        clients = [pool.submit(load, each) for each in servers * 2]
        try:
            eventually(lambda: len(times) > 20)
            end_primary(setup.primary)
            eventually(setup.is_promoted, seconds=60)
            promoted_at = time.monotonic()
            eventually(are_sharing, seconds=30)
            shared_after = time.monotonic() - promoted_at
        finally:
            is_over.set()
        for client in clients:
            statuses += client.result()
    return Result(statuses, max(times), shared_after)
