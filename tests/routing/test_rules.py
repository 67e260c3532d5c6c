"""Which rules a request meets, and how they combine."""

from itertools import permutations

import pytest

from guardrail import Breaker, Guard, Rule
from guardrail._routing.rulebook import Rulebook, parse_rules
from guardrail._routing.tables import RouteTable
from guardrail._rules.settings import Settings
from tests.support.tables import PatternTable

UUID = "123e4567-e89b-12d3-a456-426614174000"


def rulebook(rules, table=(), **options):
    settings = Settings(rules=rules, **options)
    return Rulebook(settings, parse_rules(settings).values(), PatternTable(table))


def matching(patterns, target):
    method, path = target.split(" ", 1) if " " in target else ("GET", target)
    policy = rulebook(dict.fromkeys(patterns, Rule())).policy(method, path)
    return [budget.name for budget in policy.budgets[:-1]]


@pytest.mark.parametrize(
    ("pattern", "fits", "misses"),
    [
        (
            "/a",
            ["/a", "/a/", "//a", "/a\n", "a", "POST /a", "http://host/a"],
            ["/A", "/ab", "/a/b"],
        ),
        ("/", ["/", ""], ["/a"]),
        ("GET /a", ["/a", "HEAD /a"], ["POST /a"]),
        ("post, put /a", ["POST /a", "PUT /a"], ["/a"]),
        ("/a/*", ["/a", "/a/", "/a/b/c"], ["/ab", "/"]),
        ("*", ["/", "/a/b", "OPTIONS *"], []),
        ("/a/{id}", ["/a/1", "/a/x.y", "/a/\n"], ["/a", "/a/", "/a/1/2"]),
        ("/a/{id:int}", ["/a/1", "/a/007"], ["/a/x", "/a/-1", "/a/1.5"]),
        ("/a/<int(signed=True):id>", ["/a/1", "/a/-1"], ["/a/x"]),
        ("/a/<float:x>", ["/a/1", "/a/1.5"], ["/a/1."]),
        ("/a/{id:uuid}", [f"/a/{UUID}"], ["/a/123"]),
        ("/a/<slug:s>", ["/a/my-post_1"], ["/a/my.post"]),
        ("/<any(en, 'de'):lang>/a", ["/en/a", "/de/a"], ["/fr/a", "/ende/a"]),
        ("/<string(length=2):lang>", ["/en"], ["/eng"]),
        ("/a/{p:path}", ["/a/", "/a/b", "/a/b/c"], ["/a", "/b"]),
        ("/a/<path:p>/raw", ["/a/b/raw", "/a/raw/c/raw", "/a//raw"], ["/a/raw", "/a/b"]),
        ("/{name}.json", ["/a.json", "/a.json.json"], ["/.json", "/axjson"]),
        ("/{a}.{b:slug}", ["/x.y", "/x.y.z"], ["/x"]),
        ("/{v:float}.{kind}.gz", ["/1.1.gz", "/1.1.tar.gz"], ["/1.gz"]),
        ("/{year:int}01", ["/202401"], ["/202402"]),
    ],
)
def test_patterns(pattern, fits, misses):
    assert [target for target in fits + misses if matching([pattern], target)] == fits


def test_the_most_specific_comes_first_whatever_the_order_written():
    ranked = ["GET /a/1", "/a/1", "/a/{n:int}", "/a/{n}", "/a/*", "/{x}/1"]
    for written in permutations(ranked):
        if written[0] < written[1] < written[2]:
            assert matching(written, "/a/1") == ranked


def test_settings_inherit_and_a_breaker_is_replaced_whole():
    inner = Breaker(probes=1)
    book = rulebook(
        {
            "/a/*": Rule(priority="low", breaker=inner),
            "/a/b": Rule(max_queueing_time=False, priority=None),
            "/a/c": Rule(breaker=False),
        },
        max_queueing_time="2s",
        breaker=Breaker(min_calls=5),
    )
    b, c = (book.policy("GET", path).settings for path in ("/a/b", "/a/c"))
    assert (b.priority, b.max_queueing_time, b.breaker) == ("low", 0, inner)
    assert (c.priority, c.max_queueing_time, c.breaker) == ("low", 2, None)


def test_one_rule_is_one_budget_whatever_its_parameters(guarded):
    service = guarded(rules={"/users/<int:id>": Rule(max_concurrency=1)})
    service.start("/users/1")
    assert [service.call(path).status for path in ("/users/2", "/users/me")] == [503, 200]


@pytest.mark.parametrize("prefix", ["", "/api", "/users"])
def test_a_servers_prefix_is_not_part_of_a_rule(guarded, prefix):
    service = guarded(rules={"/users/{id}": Rule(max_concurrency=1)})
    service.start("/users/1", prefix=prefix)
    assert service.call("/users/2", prefix=prefix).status == 503


@pytest.mark.parametrize("order", [list, reversed])
def test_a_catch_all_neither_cancels_nor_is_escaped(guarded, order):
    rules = {
        "/*": Rule(max_concurrency=2),
        "/one": Rule(max_concurrency=1),
        "/many": Rule(max_concurrency=99),
        "/ping": Rule(exempt=True),
    }
    service = guarded(rules=dict(order(rules.items())))
    started = [service.start(path) for path in ("/one", "/one", "/many", "/many", "/ping")]
    assert [each.entered for each in started] == [True, False, True, False, True]
    assert service.guard.snapshot().caps["/many"].in_flight == 1


def test_a_broad_exemption_keeps_a_narrower_rules_limits(guarded):
    service = guarded(rules={"/a/*": Rule(exempt=True), "/a/b": Rule(max_concurrency=1)})
    assert [service.start("/a/b").entered for _ in range(2)] == [True, False]


@pytest.mark.parametrize(
    ("rules", "table", "target", "name"),
    [
        (["/*"], ["GET /users/{id}"], "GET /users/1", "GET /users/{id}"),
        (["/*"], ["GET /users/{id}"], "GET /made-up", "/*"),
        (["/users/me"], ["GET /users/{id}"], "GET /users/me", "/users/me"),
        (["/static/a/*"], ["/static/*"], "GET /static/a/b", "/static/a/*"),
        (["POST /orders"], ["/orders"], "POST /orders", "POST /orders"),
        (["POST /orders"], ["/orders"], "GET /orders", "/orders"),
        ([], [], "GET /made-up", "(other)"),
    ],
)
def test_route_names(rules, table, target, name):
    assert rulebook(dict.fromkeys(rules, Rule()), table).policy(*target.split()).route == name


def test_made_up_paths_and_methods_add_no_state():
    guard = Guard(breaker=Breaker(), rules={"/users/{id:int}/*": Rule(max_concurrency=1)})
    router = guard._runtime.app(RouteTable()).router

    def visit(numbers):
        for n in numbers:
            router.find(f"M{n}", (f"/x{n}", f"/users/{n}/{n}", f"/users/x{n}\n", f"{n}//")[n % 4])
        return (
            len(router.examples),
            len(router.rulebook.matcher._states),
            len(guard.snapshot().routes),
        )

    assert visit(range(4)) == visit(range(4, 100_000))
