"""uWSGI forks without Python's hooks, and under `--http` its workers get a random port."""

from contextlib import ExitStack

import pytest

from tests.support.redis_servers import new_name
from tests.support.servers import UWSGI, UWSGI_ROUTER, free_port
from tests.support.stage import WSGI, staged


@pytest.mark.parametrize("master", ["", "--master"])
def test_its_workers_share_a_cap(master):
    rules = {"/hold/*": {"max_concurrency": 2}}
    with staged(f"{UWSGI} --processes 4 {master}", WSGI, rules) as stage:
        assert len({stage.hold(name)[1] for name in "ab"}) == 2
        assert stage.get("/hold/c").status_code == 503


def test_a_cluster_cap_holds_over_its_workers(redis_server):
    rules = {"/hold/*": {"max_concurrency": {"limit": 3, "scope": "cluster"}}}
    options = {"redis": redis_server.url, "name": new_name()}
    with ExitStack() as stack:
        first, second = (
            stack.enter_context(staged(f"{UWSGI} --processes 4", WSGI, rules, **options))
            for _ in range(2)
        )
        for name in "abc":
            first.hold(name)
        second.release("d")
        assert second.get("/hold/d").status_code == 503


def test_a_quota_outlives_a_restart_behind_its_router(state_dir):
    rules, port = {"/a": {"rate_limit": {"rate": "1/day", "per": "all"}}}, free_port()
    for status in 200, 429:
        with staged(UWSGI_ROUTER, WSGI, rules, port=port) as stage:
            assert stage.get("/a").status_code == status
