"""waitress removes X-Forwarded-For unless it is told of the proxy too."""

import pytest

from tests.clients.waitress_app import trusting
from tests.support.raw_requests import call_wsgi
from tests.support.servers import WAITRESS, serve

TOLD = "--trusted-proxy=127.0.0.1 --trusted-proxy-headers=x-forwarded-"


def statuses(server, clients):
    lines = [f"203.0.113.{n}, 198.51.100.{each}" for n, each in enumerate(clients)]
    return [server.get("/", headers={"X-Forwarded-For": each}).status_code for each in lines]


@pytest.mark.parametrize("flags", ["", f"{TOLD}for", f"{TOLD}proto"])
def test_clients_behind_a_trusted_proxy_have_a_budget_each(flags):
    command = WAITRESS.replace("{app}", flags + " {app}")
    with serve(command, "tests.clients.waitress_app:trusting") as server:
        assert statuses(server, [*range(10), 0]) == [200] * 10 + [429]


def test_the_header_of_any_other_peer_is_not_believed():
    with serve(WAITRESS, "tests.clients.waitress_app:wary") as server:
        assert statuses(server, range(5)) == [200] + [429] * 4
        assert "add its address to trusted_proxies" in server.log()


def test_the_flag_is_named_if_the_header_cannot_be_found(caplog):
    call_wsgi(trusting, "GET /", **{"waitress.client_disconnected": lambda: False})
    assert "--no-clear-untrusted-proxy-headers" in caplog.text
