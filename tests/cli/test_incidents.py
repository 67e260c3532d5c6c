"""What an engineer on call sees in a real browser. The tests take the dashboard's samples."""

import copy
import re
import socket
import threading
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest
from flask import Flask
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.actions.pointer_input import PointerInput
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from guardrail import Breaker, Cap, Guard, RateLimit, Rule, WSGIGuardrail
from guardrail._runtime import snapshots, summaries
from guardrail._shared.discovery import ListeningSocket, Server
from guardrail._shared.status import FleetRecord
from guardrail.cli.dashboard import app
from guardrail.cli.dashboard.figures import figures
from guardrail.cli.dashboard.history import History
from guardrail.cli.server_discovery import ServerError
from guardrail.cli.sources import Sample, Seen, ThisHost, ThroughRedis
from guardrail.testing import ManualClock
from tests.cli.browser import Page
from tests.cli.support import APP, guardrail
from tests.overload.simulation import Traffic, changing, constant, simulate, steps
from tests.support.redis_servers import RedisServer
from tests.support.servers import UVICORN, free_port, serve
from tests.support.service import Service
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("state_dir")
_ports = count(8000)
_history_lock = threading.Lock()  # the tests add samples from outside the dashboard's event loop


class Watch(Page):
    def __init__(self, driver, dashboard):
        super().__init__(driver)
        self._dashboard, self._skipped = dashboard, 0
        driver.get(dashboard.url)
        self.shows("#updated", "Updated")

    def sample(self, times=1):
        for _ in range(times):
            history = self._dashboard._history
            try:
                sample = self._dashboard._source.read()
            except ServerError as error:
                with _history_lock:
                    history.fail(str(error))
            else:
                with _history_lock:
                    history.add(sample._replace(at=sample.at + self._skipped))

    def skip(self, seconds):
        """Lets time pass with no sample."""
        self._skipped += seconds
        self._dashboard._history._clock.advance(seconds)

    def soon_shows(self, selector, words):
        """It takes a sample whenever the page has drawn the last."""

        def sample_if_drawn():
            if self.driver.execute_script("return metrics.tick") == self._dashboard._history.tick:
                self.sample()

        self.shows(selector, words, sample_if_drawn)

    def titles(self):
        return self.text("#routes h3").split(",")


@pytest.fixture
def watch(driver, monkeypatch):
    def figures_between_samples(history, since):
        with _history_lock:
            return copy.deepcopy(figures(history, since))

    monkeypatch.setattr(app, "figures", figures_between_samples)
    monkeypatch.setattr(app, "History", lambda: History(ManualClock()))
    monkeypatch.setattr(app, "SAMPLE_INTERVAL", 3600)
    with ExitStack() as stack:

        def start(source=None):
            dashboard = app.Dashboard(source or ThisHost(None))
            (thread := threading.Thread(target=dashboard.run)).start()
            stack.callback(thread.join)
            stack.callback(dashboard.stop)
            return Watch(driver, dashboard)

        yield start
        assert [each for each in driver.get_log("browser") if each["source"] != "network"] == []
        driver.get("about:blank")


@pytest.fixture
def new_guard(monkeypatch):
    """One that shares its state as a server's would, in this process."""
    monkeypatch.setattr(snapshots, "_STALLED_AFTER", 3600)  # not by a busy machine
    with ExitStack() as stack:

        def build(**options):
            guard = Guard(name="shop", adaptive=False, **options)
            listener = ListeningSocket("127.0.0.1", next(_ports), 1)
            guard._runtime.sharing.join(Server(listener), "", lambda: "socket")
            stack.callback(guard._runtime.sharing.leave)
            return guard

        yield build


@pytest.fixture
def service(new_guard):
    with ExitStack() as stack:
        yield lambda **o: stack.enter_context(closing(Service("wsgi", guard=new_guard(**o))))


def test_refusals_and_overload_stay_visible_with_their_totals_and_reasons(service, watch):
    rules = {
        "/search": Rule(rate_limit=RateLimit("1/hour", per="all")),
        "/flaky": Rule(breaker=Breaker(error_count=1, open_for="1h")),
        "/rare": Rule(),
    }
    shop = service(rules=rules)
    shop.call("/search")
    page = watch()
    for _ in range(785):
        shop.call("/search")
    shop.call("/rare", 500)
    page.sample(4)
    page.shows("#totals", "785 rate limit")
    assert page.text("#verdict h2") == "1 route failing · 1 route refusing"
    assert "785 rate limit" in page.card("/search").text
    assert page.is_drawn(".route:nth-child(2) .bars.rate_limit")

    runtime = shop.guard._runtime
    runtime.binder.overload.report, runtime.context.status.overloaded = bool, True
    shop.call("/flaky", 500)
    page.soon_shows("#verdict", "1 breaker open · 1 worker overloaded")
    assert "overloaded for" in page.text("#totals") and page.is_drawn("path.overloaded")

    runtime.context.status.overloaded = False
    shop.guard.reset("/flaky")
    page.skip(62)
    page.sample()
    page.shows("#verdict", "Nothing refused or failing")
    assert re.search(r"Refused since the start:\s+785 rate limit", page.text("#totals"))


def test_refusals_from_before_its_start_are_shown_with_their_limits_for_a_minute(service, watch):
    shop = service(rules={"/export": Rule(limits="db")}, limits={"db": Cap(1)})
    shop.start("/export")
    for _ in range(71):
        shop.call("/export")
    page = watch()
    page.shows("#verdict", "1 route refusing")
    assert "since the server's start, failures in the 0 s watched" in page.text("#verdict")
    assert "71 at its cap" in page.text("#totals")
    assert "Refused: 71 by limit:db" in page.card("/export").text
    assert "1 of 1 taken, 0 queued; 71 refused" in page.text("#limits")
    report = guardrail("status").stdout
    assert re.search(r"/export +71 concurrency: 71 by limit:db", report)
    assert re.search(r"limit:db +1 of 1 taken, 0 queued; 71 refused", report)

    shop.call("/export"), shop.call("/other", 500)
    page.skip(78)
    page.sample()
    page.shows("#verdict", "Nothing refused or failing")
    assert "Refusals in the last 60 s, failures in the 0 s watched" in page.text("#verdict")
    assert "Refused" not in page.card("/export").text


def test_an_isolated_route_and_abandoned_requests_are_shown(watch):
    slow = Traffic(steps((30, 12)), changing(3, constant(0.05), constant(3)), "reports")
    other = Traffic(steps((20, 12)), constant(0.01), "products")
    after = simulate("threads", 8, slow, other, timeout=2).guards[0].snapshot()
    abandoned = after.routes["/reports"].outcomes["abandoned"]
    snapshots = [replace(after, now=after.now - 1, routes={}), after]
    source = SimpleNamespace(
        read=lambda: Sample([Seen("a", "shop", snapshots.pop(0))], time.time())
    )
    page = watch(source)
    page.sample()
    page.shows("#verdict", "1 route isolated")
    card = page.card("/reports")
    assert page.titles()[0] == "/reports" and card.get_attribute("data-tone") == "bad"
    assert re.search(r"of \d \(isolated\)", card.text)
    assert re.search(r"Isolation: a cap of \d in all; it holds 6 of 8 threads", card.text)
    assert re.search(r"[1-9]\d* isolated", page.text("#totals"))
    assert abandoned and f"{abandoned}/s abandoned" in card.text
    assert page.text("#abandoned") != "0/s"
    for shape in ".bars.isolated", ".bars.abandoned":
        assert page.is_drawn(shape, card)


def test_a_route_that_warms_up_says_so(watch):
    with closing(Service("wsgi", rules={"/a": Rule(max_concurrency=9, warm_up=30)})) as service:
        service.call("/a")
        seen = Seen("a", "shop", service.guard.snapshot())
    page = watch(SimpleNamespace(read=lambda: Sample([seen], time.time())))
    assert "Warming up: at 33% of its caps" in page.card("/a").text


def test_a_route_that_hangs_comes_first_and_no_card_loses_the_focus(service, watch, driver):
    shop = service(rules={f"/{number:02}": Rule() for number in range(65)})
    for number in range(65):
        shop.call(f"/{number:02}")
    page = watch()
    page.shows("#shown", "40 of 65")
    button = page.card("/39").find_element(By.CSS_SELECTOR, "button")
    driver.execute_script("arguments[0].focus()", button)
    for _ in range(3):
        shop.start("/64")
    shop.call("/50", 500)
    page.sample(7)
    page.shows("#verdict", "1 route with 3 requests hanging")
    assert page.titles()[:2] == ["/64", "/50"]
    assert driver.switch_to.active_element == button

    phone = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": True}
    driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    top = "return arguments[0].getBoundingClientRect().top + scrollY"
    assert driver.execute_script(top, page.find("#new-override")) < 700
    assert driver.execute_script("return document.documentElement.scrollWidth") <= 360
    lowest = (
        "return Math.min(...[...document.querySelectorAll('button, input, select, a')]"
        ".filter(each => each.checkVisibility()).map(each => each.offsetHeight))"
    )
    page.find("#new-override").click()
    assert driver.execute_script(lowest) >= 44
    page.find("#cancel").click()
    chart = page.find(".route svg")
    driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", chart)
    tap = ActionBuilder(driver, mouse=PointerInput("touch", "finger"), duration=0)
    tap.pointer_action.move_to(chart).pointer_down().pointer_up()
    tap.perform()
    page.sample()
    page.shows(".route .axis", "figures of")


def test_each_reset_undoes_what_it_says_and_no_more(new_guard, watch, driver):
    flask, guard = Flask(__name__), new_guard(rules={"GET /reports/{id}": Rule(max_concurrency=4)})
    flask.add_url_rule("/reports/<int:id>", "report", lambda id: "")
    flask.wsgi_app = WSGIGuardrail(flask.wsgi_app, guard=guard)
    flask.test_client().get("/reports/1")
    guard.set("*", priority="low")
    guard.set("*", max_queueing_time=1)
    page, route = watch(), "GET /reports/<int:id>"

    page.press(route, "set")
    Select(page.find("[name=lasting]")).select_by_visible_text("Until reset")
    page.find("#cancel").click()
    page.press(route, "set")
    assert Select(page.find("[name=lasting]")).first_selected_option.text == "10 minutes"
    page.find("[name=cap]").clear()
    page.find("[name=cap]").send_keys("9")
    page.apply()
    page.soon_shows(".route .limit", "of 9")
    page.press(route, "reset")
    page.apply()
    page.soon_shows(".route .limit", "of 4")

    page.find("#overrides button").click()
    assert 'priority = "low"' in page.text("#only")
    page.apply()
    assert [each.settings for each in guard.snapshot().overrides] == [{"max_queueing_time": 1}]
    page.soon_shows("#verdict", "1 override in force")
    eventually(lambda: driver.switch_to.active_element == page.find("#overrides button"))
    driver.switch_to.active_element.click()
    page.apply()
    page.sample()
    eventually(lambda: driver.switch_to.active_element == page.find("#new-override"))


def test_a_breaker_that_flaps_keeps_its_beginning_and_so_do_the_others(service, watch):
    flapping = Breaker(error_count=2, open_for=1e-6, probes=1)
    rules = {
        "/flaps": Rule(breaker=flapping),
        "/down": Rule(breaker=Breaker(error_count=3, open_for="1h")),
    }
    shop = service(rules=rules)
    for path, status in [("/down", 500)] * 3 + [("/flaps", s) for s in (500, 500, 500, 200) * 20]:
        shop.call(path, status)
    assert {each.route for each in shop.guard.snapshot().transitions} == {"/flaps"}
    page = watch()
    assert re.search(r"began \w+ \d+ [\d:]+: 3 calls failed", page.card("/down").text)
    assert "2 calls failed; opened 40 times" in page.card("/flaps").text
    assert (
        "3 calls failed" in page.text("#incidents")
        and "3 calls failed" in guardrail("status").stdout
    )


def test_shadow_mode_shared_caps_and_named_limits_are_shown_as_they_are(service, watch):
    rules = {
        "/trial": Rule(breaker=Breaker(error_count=1, open_for="1h"), mode="shadow"),
        "/admin/*": Rule(max_concurrency=3),
        "/admin/a": Rule(max_concurrency=Cap(3, per="client")),
        "/admin/b": Rule(max_concurrency=Cap(9, mode="shadow")),
    }
    shop = service(rules=rules, limits={"api": RateLimit("1/minute")})
    page = watch()
    assert [shop.call("/trial", status).status for status in (500, 200)] == [500, 200]
    for _ in range(3):
        shop.start("/admin/a")
    assert [shop.call(path).status for path in ("/admin/a", "/admin/b")] == [429, 503]
    for _ in range(3):
        shop.call(answer=lambda environ: shop.guard.limit("api").spend("ann"))
    page.sample()
    assert "here; 3 of 3 in the cap of /admin/*" in page.card("/admin/b").text
    assert "3 at once for each client: 3 in flight, 1 refused" in page.text("#limits")
    assert "1/minute for each key: 2 refused" in page.text("#limits") and "ann" not in page.text(
        "#limits"
    )
    assert "0 of 9 taken, 0 queued (shadow)" in page.text("#limits")
    assert "(shadow)" in page.card("/trial").text and "breaker open" not in page.text("#verdict")

    page.press("/admin/b", "set")
    page.apply()
    page.press("/admin/b", "reset")
    page.apply()
    assert not shop.guard.snapshot().overrides

    page.press("/trial", "open")
    page.apply()
    page.soon_shows(".route .badge", "Forced open")
    assert shop.call("/trial").status == 503


def test_a_stall_a_stop_and_a_restart_are_told_and_the_page_stays_on_its_server(
    service, watch, driver, tmp_path, monkeypatch
):
    service().call()
    port, env, freeze = free_port(), {"GUARD_NAME": "watched"}, tmp_path / "freeze"
    with serve(UVICORN, APP, env, port) as server:
        server.get("/fast")
        page = watch()
        Select(page.find("#server")).select_by_visible_text(f"watched on 127.0.0.1:{port}")
        guardrail("open", "/slow", "--server", port)
        monkeypatch.setattr(snapshots, "_STALLED_AFTER", 2)
        freeze.touch()
        with server.connect() as connection:
            connection.sendall(f"GET /freeze?while={freeze} HTTP/1.1\r\nHost: a\r\n\r\n".encode())
            page.soon_shows("#verdict", f"worker {server.process.pid} stalled")
    page.soon_shows("#absence", f"watched on 127.0.0.1:{port} is not running")
    driver.refresh()
    page.shows("#verdict", "This server is not running")
    assert driver.execute_script("return document.querySelector('main').inert")
    with serve(UVICORN, APP, env, port) as server:
        server.get("/fast")
        page.soon_shows("#restart", "It lost 1 override: /slow (forced open)")
        assert not page.text("#absence") and page.titles() == ["GET /fast"]


def test_a_host_shows_what_comes_through_redis_and_when_that_is_down(service, watch):
    with RedisServer() as redis:
        service(redis=redis.url).call()
        page = watch()
        guardrail("open", "/search", "--redis", redis.url, "--name", "shop")
        page.soon_shows("#overrides", "forced open, until reset")
        assert not page.text("#redis-down")
    page.soon_shows("#redis-down", "Redis cannot be used")


def test_a_fleet_shows_its_totals_and_its_servers_and_overrides_them_all(host, watch, monkeypatch):
    monkeypatch.setattr(summaries, "_EVERY", 0.0)
    monkeypatch.setattr("guardrail.cli.fleet.GONE_AFTER", 60)
    with RedisServer() as redis:
        rules = {"/chat": Rule(max_concurrency=Cap(2, scope="cluster"))}
        hosts = [host(redis=redis.url, name="shop", rules=rules) for _ in range(2)]
        for each in hosts:
            each.start("/chat")
        page = watch(ThroughRedis(redis.url, "shop"))
        page.soon_shows(".route .load", "2 of 2, for all servers")
        assert page.text("#members").count("1 in flight") == 2
        assert [each.call("/chat").status for each in hosts] == [503, 503]
        page.soon_shows("#totals", "2 at its cap")
        page.press("/chat", "set")
        assert "on all servers together" in page.text("#cap-field")
        assert page.find("[name=cap]").get_attribute("value") == "2"
        page.find("#cancel").click()
        page.press("/chat", "open")
        page.apply()
        page.soon_shows("#overrides", "applied by 2 of 2 servers")
        page.find("#overrides button").click()
        page.apply()
        eventually(lambda: not any(each.guard.snapshot().overrides for each in hosts))

        (runtime := hosts[1].guard._runtime).redis._poll = lambda *_: None
        heard_of = {runtime.store.record(FleetRecord, "").id: time.time() - 61}

        def is_told():
            redis.client.zadd(*redis.keys("shop", "servers"), heard_of)
            page.sample()
            return "1 server gone" in page.text("#verdict")

        eventually(is_told)


def test_limit_on_a_fleet_says_what_it_covers_and_lowers_the_total(host, watch, monkeypatch):
    monkeypatch.setattr(summaries, "_EVERY", 0.0)
    monkeypatch.setattr("guardrail.cli.fleet.GONE_AFTER", 60)
    with RedisServer() as redis:
        rules = {"/a": Rule(max_concurrency=4, breaker=Breaker(error_count=1, open_for="1h"))}
        hosts = [host(redis=redis.url, name="shop", rules=rules) for _ in range(3)]
        for each in hosts:
            each.call("/a")
        page = watch(ThroughRedis(redis.url, "shop"))
        page.soon_shows(".route .load", "0 of 12, 4 on each of 3 servers")
        page.press("/a", "set")
        assert page.find("[name=cap]").get_attribute("value") == "4"
        page.find("[name=cap]").clear()
        page.find("[name=cap]").send_keys("2")
        assert re.search(r"on each of 3 servers\s+6 in all", page.text("#cap-field"))
        page.apply()
        page.soon_shows(".route .load", "0 of 6, 2 on each of 3 servers")
        assert sum(each.start("/a").entered for each in hosts for _ in range(3)) == 6

        hosts[0].guard.set("/a", max_concurrency=3)
        hosts[0].call("/a", 500)
        page.soon_shows(".route .why", f"Breaker open on 1 of 3 servers: {socket.gethostname()}")
