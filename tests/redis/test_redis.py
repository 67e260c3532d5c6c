"""What lies in Redis, and the kinds of Redis that a URL can name."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import quote

import pytest

from guardrail import ConfigError, Guard, RateLimit, Rule
from guardrail.events import StoreFailed
from tests.support.redis_servers import PATIENT, RedisServer, new_name, redis_cluster, tls_redis
from tests.support.servers import free_port
from tests.support.service import Service
from tests.support.waiting import eventually

RULES = {"/users/{id}": Rule(rate_limit=RateLimit("1/minute;5/day", per="header:X-API-Key"))}


@pytest.fixture
def two_hosts(host):
    """The statuses of one request to each of two hosts."""

    def statuses(url, name=None, **options):
        options |= {"redis": url, "name": name or new_name(), "rules": RULES}
        return [host(each, **options).call("/users/1").status for each in ("wsgi", "trio")]

    return statuses


def test_keys_expire_and_tell_nothing_of_clients_or_routes(redis_server, host):
    name = new_name()
    service = host(redis=redis_server.url, name=name, rules=RULES)
    service.call("/users/1", headers={"X-API-Key": "private-key"})
    service.call("/users/1", client="192.0.2.77")
    accounts = redis_server.keys(name, "rate:")
    lifetimes = sorted(redis_server.client.ttl(key) for key in accounts)
    assert lifetimes == pytest.approx([60, 60, 86400, 86400], abs=30)
    for key in accounts:
        stored = key + redis_server.client.get(key)
        assert key.count(b"{") == 1
        assert not any(each in stored for each in (b"private", b"192.0", b"\xc0\0\2M", b"users"))
    assert redis_server.client.ttl(*redis_server.keys(name, "secret")) > 86400
    eventually(lambda: redis_server.keys(name, "overrides"))
    assert all(redis_server.client.ttl(key) > 0 for key in redis_server.keys(name))


def test_a_request_is_one_command_however_many_limits_it_has(redis_server, host):
    name = new_name()
    service = host(redis=redis_server.url, name=name, rules=RULES)
    service.call("/users/1")
    with redis_server.client.monitor() as monitor:
        service.call("/users/1", client="192.0.2.2")
        redis_server.client.echo(name)
        sent = []
        while (seen := monitor.next_command())["command"] != f"ECHO {name}":
            if seen["client_type"] != "lua" and f"{{{name}}}:v1:rate" in seen["command"]:
                sent.append(seen["command"].split()[0])
    assert sent == ["EVALSHA"]


@pytest.mark.parametrize("options", [{}, {"burst": 1}])
def test_redis_own_clock_ends_a_refusal(redis_server, host, options):
    limit = RateLimit("1/minute", per="all", **options)
    rules = {"/slow": Rule(rate_limit=limit)}
    rules["/quick"] = Rule(rate_limit=RateLimit("1/100ms", per="all", **options))
    service = host(redis=redis_server.url, name=new_name(), rules=rules)
    assert service.call("/slow").status == 200
    assert 30 < service.call("/slow").retry_after <= 60
    eventually(lambda: service.call("/quick").status == 429)
    eventually(lambda: service.call("/quick").status == 200)


def test_services_with_other_names_count_apart(redis_server, two_hosts):
    assert two_hosts(redis_server.url) == two_hosts(redis_server.url) == [200, 429]


def test_a_secret_of_ones_own_never_reaches_redis(redis_server, two_hosts):
    name = new_name()
    assert two_hosts(redis_server.url, name, secret="s" * 200) == [200, 429]
    assert not redis_server.keys(name, "secret")
    assert two_hosts(redis_server.url, name, secret="t" * 200) == [200, 429]


def test_a_password_a_database_and_redis_pys_options_come_from_the_url(two_hosts):
    with RedisServer(password="p@ss/w#rd") as server:
        where = f":{quote('p@ss/w#rd', safe='')}@127.0.0.1:{server.port}/3"
        assert two_hosts(f"redis://{where}?{PATIENT}&decode_responses=yes") == [200, 429]
        assert list(server.client.info("keyspace")) == ["db3"]


def test_a_unix_socket(two_hosts, tmp_path_factory):
    path = tmp_path_factory.mktemp("redis") / "s"
    with RedisServer("--unixsocket", path):
        assert two_hosts(f"unix://{path}?{PATIENT}") == [200, 429]


def test_tls_is_used_and_the_certificate_is_checked(two_hosts, tmp_path):
    with tls_redis(tmp_path) as (_, port, certificate):
        url, events = f"rediss://127.0.0.1:{port}?{PATIENT}", []
        assert two_hosts(f"{url}&ssl_ca_certs={certificate}") == [200, 429]
        assert two_hosts(url, on_event=events.append) == [200, 200]
        assert "CERTIFICATE_VERIFY_FAILED" in eventually(lambda: events)[0].problem


def test_a_node_that_announces_an_address_is_checked_by_name(two_hosts, tmp_path):
    options = "--cluster-enabled", "yes", "--cluster-port", str(free_port())
    options += "--tls-cluster", "yes", "--cluster-announce-ip", "127.0.0.1"
    with (
        tls_redis(tmp_path, *options, valid_for="DNS:localhost") as (asked, port, trusted),
        ExitStack() as stack,
    ):
        asked.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        eventually(lambda: asked.client.cluster("info")["cluster_state"] == "ok")
        url = f"rediss://localhost:{port}?{PATIENT}&ssl_ca_certs={trusted}"
        assert two_hosts(url) == [200, 429]

        # The node now names another server's port, whose certificate is for a name of its own.
        (folder := tmp_path / "other").mkdir()
        _, its_port, its = stack.enter_context(tls_redis(folder, valid_for="DNS:node.test"))
        asked.client.config_set("cluster-announce-tls-port", its_port)
        (both := tmp_path / "both.pem").write_text(trusted.read_text() + its.read_text())
        url, events = url.replace(str(trusted), str(both)), []
        assert two_hosts(url, on_event=events.append) == [200, 200]
        problem = eventually(lambda: [x for x in events if isinstance(x, StoreFailed)])[0].problem
        assert "certificate is not valid for" in problem
        asked.client.config_set("cluster-announce-hostname", "node.test")
        assert two_hosts(url) == [200, 429]


def test_a_primary_that_sentinels_name_by_address_is_checked_by_their_name(two_hosts, tmp_path):
    with tls_redis(tmp_path, valid_for="DNS:localhost") as (_, primary, certificate):
        config = tmp_path / "sentinel.conf"
        config.write_text(f"sentinel monitor cache 127.0.0.1 {primary} 1\n")
        with tls_redis(tmp_path, "--sentinel", config=[config]) as (_, port, _):
            url = f"rediss+sentinel://localhost:{port}/cache?{PATIENT}&ssl_ca_certs={certificate}"
            assert two_hosts(url) == [200, 429]


def test_a_cluster_limits_through_any_node_and_follows_a_moved_slot(two_hosts, host):
    with redis_cluster() as nodes:
        name, events = new_name(), []
        urls = [node.url for node in nodes] + [nodes[0].url.replace("redis", "redis+cluster")]
        hosts = [host(redis=url, name=name, rules=RULES, on_event=events.append) for url in urls]
        assert [each.call("/users/1").status for each in hosts] == [200, 429, 429, 429]
        with ThreadPoolExecutor(8) as pool:  # all of them are the first to connect
            newcomer = host(redis=nodes[1].url, name=name, rules=RULES)
            assert set(pool.map(lambda _: newcomer.call("/users/1").status, range(8))) == {429}
        hosts[0].guard.open("/closed", everywhere=True)
        eventually(lambda: all(each.call("/closed").status == 503 for each in hosts))

        (owner,) = (node for node in nodes if node.keys(name))
        move_slot(name, owner, next(node for node in nodes if node is not owner), nodes)
        answers = [each.call("/users/1", client="192.0.2.2").status for each in hosts]
        assert (answers, owner.keys(name)) == ([200, 429, 429, 429], [])
        assert not any(isinstance(each, StoreFailed) for each in events)


def move_slot(name, source, target, nodes):
    def cluster(node, *arguments):
        return node.client.execute_command("CLUSTER", *arguments)

    slot, source_id, target_id = (
        cluster(source, "KEYSLOT", name),
        cluster(source, "MYID"),
        cluster(target, "MYID"),
    )
    cluster(target, "SETSLOT", slot, "IMPORTING", source_id)
    cluster(source, "SETSLOT", slot, "MIGRATING", target_id)
    source.client.migrate("127.0.0.1", target.port, source.keys(name), 0, 20_000)
    for node in target, *nodes:
        cluster(node, "SETSLOT", slot, "NODE", target_id)


@pytest.mark.parametrize(
    "url",
    [
        "http://:hunter2@localhost",
        "redis://",
        "redis://:hunter2/x@localhost",
        "redis://user:12#hunter2@localhost",
        "redis://:hunter2@localhost:port",
        "redis://:hunter2@localhost/first",
        "redis://:hunter2@localhost?socket_timout=1",
        "redis://:hunter2@localhost?socket_timeout=0",
        "rediss://:hunter2@localhost?ssl_cert_reqs=perhaps",
        "redis+cluster://:hunter2@localhost/2",
        "redis+sentinel://:hunter2@localhost",
        "redis+sentinel://:hunter2@one:port,two/cache",
        "redis+sentinel://:hunter2@one,/cache",
        "redis+sentinel://:hunter2/x@localhost/cache",
    ],
)
def test_a_bad_url_stops_start_up_without_quoting_its_password(url):
    with pytest.raises(ConfigError, match=r"^redis: ") as caught:
        Guard(redis=url, name="shop")
    assert "hunter2" not in str(caught.value)
    assert caught.value.__context__ is None or caught.value.__suppress_context__


def test_a_guard_connects_to_nothing_before_a_request_and_its_thread_ends_with_it():
    def threads():
        return {each for each in threading.enumerate() if each.name == "guardrail redis"}

    with RedisServer() as server:
        before = threads()
        service = Service("wsgi", redis=server.url, name="shop", rules=RULES)
        assert server.client.info("clients")["connected_clients"] == 1
        service.call("/users/1")
        (thread,) = eventually(lambda: threads() - before)
        del service
        eventually(lambda: gc.collect() >= 0 and not thread.is_alive())


def test_a_missing_extra_stops_start_up(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(ConfigError, match="add the redis extra"):
        Guard(redis="redis://localhost", name="shop")
