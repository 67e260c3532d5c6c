"""Servers that share a breaker open and close together, and take turns to probe."""

import pytest

from guardrail import Breaker, ConfigError, Dependency, Guard, Rule
from guardrail._breaker import member
from guardrail._runtime import redis as client
from guardrail._runtime.serving import serving
from guardrail.testing import ManualClock
from tests.support.redis_servers import RedisServer, new_name
from tests.support.waiting import eventually

OPEN_FOR = 600


@pytest.fixture
def server(redis_server, host, monkeypatch):
    """Builds a server of one fleet. Each has its own clock, and no turn ends in real time."""
    monkeypatch.setattr(client, "_POLL_EVERY", 0.01)
    monkeypatch.setattr(member, "_TURN", 100)
    name = new_name()

    def build(adapter="wsgi", url=redis_server.url, **options):
        breaker = Breaker(error_count=2, open_for=OPEN_FOR, probes=1, scope="cluster", **options)
        rules, clock = {"/": Rule(breaker=breaker)}, ManualClock()
        service = host(adapter, redis=url, name=name, rules=rules, clock=clock)
        service.clock = clock
        service.call()
        return service

    build.name = name
    return build


def breaker_of(service):
    return service.guard.snapshot().routes["/"].breaker


def reach(state, *services):
    eventually(lambda: all(breaker_of(each).state == state for each in services))


def fail(service):
    for address in "192.0.2.2", "192.0.2.3":
        service.call("/", 500, client=address)


def probe(service):
    """Lets the cool-down pass, and returns a probe that is running."""
    service.clock.advance(breaker_of(service).retry_in + 0.01)
    return eventually(lambda: (request := service.start()).entered and request)


def record_of(service):
    return service.guard._runtime.store.record(member.MemberRecord, "/")


def test_one_opening_reaches_all_and_a_server_that_starts_later(server):
    first, second = server(), server("asyncio")
    fail(first)
    reach("open", second, late := server())
    assert {each.call().reason for each in (first, second, late)} == {"circuit_open"}
    assert second.guard.snapshot().transitions[-1].cause == "another_server"
    assert len(first.guard.snapshot().transitions) == 1


@pytest.mark.parametrize(("answer", "state"), [(200, "closed"), (500, "open")])
def test_one_server_probes_and_its_result_holds_for_all(server, answer, state):
    first, second = server(), server("asyncio", max_open_for=9999)
    fail(first)
    reach("open", second)
    running = probe(second)
    eventually(lambda: record_of(first).taken_until > 0)
    first.clock.advance(OPEN_FOR + 0.01)
    record_of(first).taken_until = first.clock() + 50  # as its clock has jumped
    assert breaker_of(first).state == "half_open" and first.call().reason == "circuit_open"
    running.finish(answer)
    reach(state, first, second)
    assert (breaker_of(first).retry_in > OPEN_FOR) == (state == "open")


def test_redis_gives_the_turn_to_one_server_and_to_another_once_it_has_lapsed(server):
    service = server()
    fail(service)
    version = eventually(lambda: record_of(service).version)
    store = service.guard._runtime.redis.store

    def prober(asker, seconds, known=version):
        call = ["breakers.take_turn", "/", asker, known, seconds]
        return store.connection.call(client.Operation(call, ["breakers", "breaker_entries"]))[5]

    assert prober("a", 100, version - 1) == ""
    assert [prober("a", 100), prober("b", 100), prober("a", 0), prober("b", 100)] == [*"aaab"]


def test_a_prober_that_dies_leaves_the_turn_to_another(server, monkeypatch):
    first, second = server(), server()
    fail(first)
    reach("open", second)
    monkeypatch.setattr(member, "_TURN", 0.3)
    probe(first)
    first.guard._runtime.redis.store.breakers.leave(bool)
    eventually(lambda: record_of(second).taken_until > 0)
    second.clock.advance(OPEN_FOR)
    eventually(lambda: second.clock.advance(0.01) or second.call().status == 200)
    reach("closed", second)


def test_a_reset_on_one_server_closes_all(server):
    first, second = server(), server()
    fail(first)
    reach("open", second)
    second.guard.reset("/")
    reach("closed", first, second)


def test_an_opening_for_one_client_or_in_shadow_mode_refuses_nobody_elsewhere(server):
    enforcing, other = server(), server()
    on_trial, also_on_trial = server(mode="shadow"), server(mode="shadow")
    enforcing.call(client="192.0.2.9")
    enforcing.call("/", 500), enforcing.call("/", 500)
    assert breaker_of(enforcing).one_client
    fail(on_trial)
    reach("open", also_on_trial)
    assert other.call().status == also_on_trial.call().status == 200
    assert enforcing.guard._runtime.redis.store.breakers._entries.keys() <= {"shadow /"}


def test_no_request_asks_redis(server, monkeypatch):
    service = server()
    fail(service)
    eventually(lambda: record_of(service).version)
    breakers = service.guard._runtime.redis.store.breakers
    assert service.call().reason == "circuit_open" and not breakers.due()


def test_each_server_goes_on_alone_while_redis_is_away_and_tells_of_it_later(server):
    with RedisServer() as redis:
        first, second = server(url=redis.url), server(url=redis.url)
        redis.stop()
        eventually(first.guard._runtime.redis.store.is_down)
        fail(first)
        assert first.call().reason == "circuit_open" and second.call().status == 200
        probe(first).finish(200)
        assert breaker_of(first).state == "closed"
        fail(first)
        redis.start()
        reach("open", second)


def test_a_dependency_opens_on_every_server(server, monkeypatch):
    monkeypatch.setattr(serving, "on_a_server", False)
    first, second = server(), server()

    def calling(error=None):
        def answer(request):
            with Dependency("db", breaker=Breaker(error_count=2, scope="cluster")).guarded():
                if error:
                    raise error

        return answer

    for address in "192.0.2.2", "192.0.2.3":
        first.call("/other", calling(ConnectionError()), client=address)
    eventually(lambda: second.call("/other", calling()).reason == "circuit_open")


def test_without_redis_a_rule_is_an_error_and_a_dependency_is_logged(own_log):
    breaker = Breaker(scope="cluster")
    with pytest.raises(ConfigError, match="give the guard redis="):
        Guard(rules={"/": Rule(breaker=breaker)})
    with Dependency("db", breaker=breaker, clock=ManualClock()).guarded():
        assert "opens per server" in own_log.text
