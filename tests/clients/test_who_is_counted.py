import random
from contextlib import closing
from ipaddress import ip_address

import pytest
from starlette.responses import Response

from guardrail import Guardrail, RateLimit
from tests.support.raw_requests import call_asgi
from tests.support.service import Service

ONE_EACH = RateLimit("1/minute", per="client")
PROXY = "10.0.0.5"


def forwarded(service, hops, peer=PROXY):
    return service.call(client=peer, headers={"X-Forwarded-For": hops}).status


@pytest.mark.parametrize(
    "spellings",
    [
        ["192.0.2.1", "192.0.2.1:5000", "::ffff:192.0.2.1", "[::ffff:c000:201]:80"],
        [
            "2001:db8:0:1::1",
            "2001:DB8:0:1:ffff::2",
            "[2001:db8:0:1::3]:443",
            "2001:db8:0:1::4%eth0",
        ],
        [None, None],
    ],
)
def test_every_spelling_of_a_client_shares_its_budget(guarded, spellings):
    service = guarded(rate_limit=ONE_EACH)
    statuses = [service.call(client=each).status for each in spellings]
    assert statuses == [200] + [429] * (len(spellings) - 1)


def test_neighbours_have_budgets_of_their_own(guarded):
    service = guarded(rate_limit=ONE_EACH)
    clients = ["192.0.2.1", "192.0.2.2", "::ffff:192.0.2.3", "::ffff:192.0.2.4", "testclient"]
    clients += ["2001:db8:0:1::1", "2001:db8:0:2::1", "64:ff9b::192.0.2.5", "64:ff9b::192.0.2.6"]
    assert {service.call(client=each).status for each in clients} == {200}


@pytest.mark.parametrize("trusted", [None, PROXY])
def test_a_strangers_forwarded_header_changes_nothing(guarded, trusted):
    service = guarded(rate_limit=ONE_EACH, trusted_proxies=trusted)
    assert [forwarded(service, f"198.51.100.{n}", "192.0.2.1") for n in (1, 2)] == [200, 429]


@pytest.mark.parametrize(
    ("trusted", "peer"),
    [
        (PROXY, PROXY),
        ("10.0.0.0/8", f"::ffff:{PROXY}"),
        ("::ffff:10.0.0.0/104", PROXY),
        ("fd00::/8", "fd00::5"),
        ("unix", None),
    ],
)
def test_behind_a_trusted_proxy_only_the_address_that_it_saw_counts(guarded, trusted, peer):
    service = guarded(rate_limit=ONE_EACH, trusted_proxies=trusted)
    assert forwarded(service, "198.51.100.1", peer) == 200
    assert forwarded(service, "198.51.100.2", peer) == 200
    for made_up in "203.0.113.9", PROXY, "nonsense", "," * 100:
        assert forwarded(service, f"{made_up}, 198.51.100.1", peer) == 429


def test_a_chain_of_trusted_proxies_is_read_from_the_right(guarded):
    service = guarded(rate_limit=ONE_EACH, trusted_proxies=["10.0.0.0/8", "172.16.0.1"])
    assert forwarded(service, "198.51.100.1, 172.16.0.1, 10.1.1.1:8080") == 200
    assert forwarded(service, "198.51.100.2, 172.16.0.1, 10.1.1.1:8080") == 200
    assert forwarded(service, "203.0.113.9,198.51.100.1:443") == 429


def test_what_a_proxy_could_not_name_is_counted_as_the_proxy(guarded):
    service = guarded(rate_limit=ONE_EACH, trusted_proxies=PROXY)
    assert service.call(client=PROXY).status == 200
    assert [forwarded(service, each) for each in ("", "198.51.100.1, unknown")] == [429, 429]


def test_no_forwarded_header_buys_a_new_budget_or_breaks_a_request(guarded, caplog):
    service = guarded(rate_limit=ONE_EACH, trusted_proxies="10.0.0.0/8")
    chance = random.Random(1)
    pieces = [*',:.[]%" \t\0\xff;=', "::", "ffff", "10.0.0.1", "unknown", "for=", "9" * 500]

    def noise():
        address = str(ip_address(chance.randbytes(chance.choice([4, 16]))))
        return "".join(chance.choices([*pieces, address], k=chance.randrange(30)))

    assert forwarded(service, "198.51.100.1") == 200
    for _ in range(200):
        assert forwarded(service, f"{noise()}, 198.51.100.1, 10.0.0.9") == 429
        assert forwarded(service, noise()) in (200, 429)
    assert "unguarded" not in caplog.text


def test_an_untrusted_private_proxy_is_warned_of_once_and_not_named(guarded, caplog):
    service = guarded(rate_limit=ONE_EACH)
    for number in range(20):
        forwarded(service, f"198.51.100.{number}")
    assert caplog.text.count("trusted_proxies") == 1
    assert PROXY not in caplog.text


@pytest.mark.parametrize(("peer", "hops"), [("192.0.2.1", "198.51.100.1"), (PROXY, PROXY)])
def test_a_public_peer_or_one_that_the_server_resolved_is_no_proxy(guarded, caplog, peer, hops):
    service = guarded(rate_limit=ONE_EACH)
    for _ in range(20):
        forwarded(service, hops, peer)
    assert "trusted_proxies" not in caplog.text


def test_a_header_names_the_client_and_its_absence_is_not_unlimited(guarded):
    service = guarded(rate_limit=RateLimit("1/minute", per="header:X-API-Key"))

    def status(key, **details):
        return service.call(headers={"x-api-key": key}, **details).status

    assert [status("a"), status("b"), status(" a ", client="192.0.2.2")] == [200, 200, 429]
    assert status("@\xc0\0\2\1") == 200  # a key cannot pose as an address
    assert [service.call().status, service.call().status, status("")] == [200, 429, 429]
    assert service.call(client="192.0.2.2").status == 200


def test_a_function_is_asked_once_for_each_request(guarded):
    names, asked = iter([1, ("a", 2), b"c", 1]), []

    def who(request):
        asked.append(request["test.request"].path)
        return next(names)

    service = guarded(rate_limit=RateLimit("1/minute;5/hour", per=who))
    assert [service.call("/a").status for _ in range(4)] == [200, 200, 200, 429]
    assert asked == ["/a"] * 4


@pytest.mark.parametrize("adapter", ["asyncio", "trio"])
def test_a_function_may_be_async_on_asgi(adapter):
    async def who(scope):
        return scope["path"]

    with closing(Service(adapter, rate_limit=RateLimit("1/minute", per=who))) as service:
        assert [service.call(path).status for path in ("/a", "/b", "/a")] == [200, 200, 429]


@pytest.mark.parametrize(
    ("who", "complaints"),
    [
        (lambda request: None, 0),
        (lambda request: "", 0),
        (lambda request: request["no such key"], 1),
        (lambda request: object(), 1),
        (lambda request: ("user", object()), 1),
    ],
)
def test_a_function_that_gives_no_name_counts_by_address(guarded, caplog, who, complaints):
    service = guarded(rate_limit=RateLimit("1/minute", per=who))
    clients = "192.0.2.1", "192.0.2.1", "192.0.2.2"
    assert [service.call(client=each).status for each in clients] == [200, 429, 200]
    assert len([each for each in caplog.messages if "by address" in each]) == complaints


@pytest.mark.parametrize("cost", [lambda r: -1, lambda r: "2", lambda r: 1 / 0])
def test_a_cost_that_is_no_whole_number_counts_one(guarded, caplog, cost):
    service = guarded(rate_limit=RateLimit("2/minute", per="all", cost=cost))
    assert [service.call().status for _ in range(3)] == [200, 200, 429]
    assert len([each for each in caplog.messages if "counting 1" in each]) == 1


def test_a_preflight_is_free_and_the_page_can_read_the_refusal(guarded):
    page = {"Origin": "https://app.example"}
    preflight = page | {"Access-Control-Request-Method": "POST"}
    service = guarded(rate_limit=ONE_EACH, cors_origins=page["Origin"])
    assert service.call("OPTIONS /", headers=preflight).status == 200
    assert service.call("POST /", headers=page).status == 200
    assert service.call("OPTIONS /", headers=preflight).status == 200
    refused = service.call("POST /", headers=page)
    assert (refused.status, refused.headers["access-control-allow-origin"]) == (429, page["Origin"])
    assert "Retry-After" in refused.headers["access-control-expose-headers"]
    stranger = service.call(headers={"Origin": "https://other.example"})
    assert "access-control-allow-origin" not in stranger.headers


def test_only_a_real_preflight_is_free(guarded):
    preflight = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}
    service = guarded(rate_limit=ONE_EACH)
    assert [service.call("OPTIONS /").status for _ in range(2)] == [200, 429]
    assert service.call("POST /", headers=preflight).status == 429
    assert service.call("OPTIONS /", headers=preflight).status == 200


def test_a_proxys_own_request_does_not_make_its_clients_one(guarded):
    service = guarded(rate_limit=RateLimit("1/minute", per="client"), trusted_proxies="10.0.0.5")
    assert service.call(client="10.0.0.5").status == 200  # its own health check, say
    headers = [{"X-Forwarded-For": f"198.51.100.{number}"} for number in (1, 2, 1)]
    statuses = [service.call(client="10.0.0.5", headers=each).status for each in headers]
    assert statuses == [200, 200, 429]


@pytest.mark.parametrize("per", ["header:X-Key", lambda request: request["test.request"].path])
def test_names_from_one_address_are_not_taken_for_one(guarded, per):
    service = guarded(rate_limit=[RateLimit("9/minute", per="client"), RateLimit("1/m", per=per)])
    statuses = [service.call(f"/{key}", headers={"X-Key": key}).status for key in "aba"]
    assert statuses == [200, 200, 429]


def test_a_long_name_in_place_of_an_address_is_counted(guarded):
    service = guarded(rate_limit=RateLimit("1/minute", per="client"))
    assert [service.call(client="x" * 5000).status for _ in range(2)] == [200, 429]


def test_a_name_that_cannot_be_turned_into_text_is_counted_by_address(guarded):
    class Detached:
        def __str__(self):
            raise RuntimeError("its database session has ended")

    service = guarded(rate_limit=RateLimit("1/minute", per=lambda request: Detached()))
    assert [service.call().status for _ in range(2)] == [200, 429]


def test_a_claimed_address_with_a_port_is_not_taken_for_the_connections():
    app = Guardrail(
        Response(), rate_limit=RateLimit("1/hour", per="client"), trusted_proxies="10.0.0.1"
    )

    def status(claimed):
        headers = [("x-forwarded-for", f"{claimed}:1234, 203.0.113.6")]
        return call_asgi(app, "GET /", headers=headers, client=(claimed, 1234), server=None).status

    assert [status(f"192.0.2.{n}") for n in (1, 2)] == [200, 429]
