"""Limits are exact across real workers, and across real servers on one Redis."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.redis_servers import new_name
from tests.support.servers import GUNICORN, UVICORN, serve
from tests.support.waiting import eventually

WSGI, ASGI = "tests.rate_limit.apps:wsgi", "tests.rate_limit.apps:asgi"
KEY = "key-that-must-stay-private"


def at_once(servers, count, path):
    def get(number):
        return servers[number % len(servers)].get(path, headers={"X-API-Key": KEY})

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(get, range(count)))


def statuses(*arguments):
    return Counter(each.status_code for each in at_once(*arguments))


def wait_for_workers(server, count):
    seen = set()

    def all_answered():
        seen.update(each.text for each in at_once([server], 16, "/"))
        return len(seen) == count

    eventually(all_answered, seconds=60)


@pytest.mark.parametrize(
    ("command", "app"),
    [
        (f"{GUNICORN} -w 4", WSGI),
        (f"{GUNICORN} -w 4 --preload", WSGI),
        (f"{UVICORN} --workers 4", ASGI),
    ],
)
def test_four_workers_admit_exactly_the_limit(command, app, tmp_path):
    with serve(command, app, {"GUARDRAIL_STATE_DIR": str(tmp_path)}) as server:
        wait_for_workers(server, 4)
        assert statuses([server], 40, "/five") == {200: 5, 429: 35}
        assert statuses([server], 80, "/fifty") == {200: 50, 429: 30}
        (state,) = tmp_path.rglob("state")
        assert KEY.encode() not in used_part(state)
        assert KEY not in server.log()


def used_part(path: Path):
    with path.open("rb") as file:
        return file.read(os.stat(path).st_blocks * 512)


def test_two_servers_on_one_redis_admit_exactly_the_limit_and_share_overrides(redis_server):
    env = {"REDIS_URL": redis_server.url, "NAME": new_name()}
    with (
        serve(f"{GUNICORN} -w 2 --threads 4 --preload", WSGI, env) as first,
        serve(UVICORN, ASGI, env) as second,
    ):
        assert statuses([first, second], 40, "/five") == {200: 5, 429: 35}
        assert statuses([first, second], 80, "/fifty") == {200: 50, 429: 30}
        assert first.get("/open").status_code == 200
        eventually(lambda: statuses([first, second], 16, "/closed") == {503: 16})
        assert "Redis cannot be used" not in first.log() + second.log()


@pytest.mark.parametrize("option", ["--no-proxy-headers", "--forwarded-allow-ips 127.0.0.1"])
def test_behind_a_proxy_a_made_up_address_gets_no_new_budget(option):
    with serve(f"{UVICORN} {option}", ASGI) as server:

        def status(forwarded):
            return server.get("/five", headers={"X-Forwarded-For": forwarded}).status_code

        assert [status(f"198.51.100.{n}:80, 192.0.2.1") for n in range(6)] == [200] * 5 + [429]
        assert status("192.0.2.2") == 200
