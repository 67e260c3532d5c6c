import os
import socket
from urllib.parse import quote

import httpx
import pytest
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from guardrail.cli.dashboard.figures import figures
from guardrail.cli.dashboard.history import History
from guardrail.cli.sources import ThisHost
from guardrail.testing import ManualClock
from tests.cli.app import ODD_PATH
from tests.cli.browser import Page
from tests.cli.support import (
    guardrail,
    interrupt,
    running,
    snapshot_of,
    trip_breaker,
    workers_answering,
)
from tests.support.servers import GRANIAN_WSGI, serve
from tests.support.waiting import eventually


def test_it_lets_in_only_its_own_page_with_the_token(shop):
    with running("guardrail", "dashboard") as dashboard, httpx.Client(timeout=30) as client:
        origin, _, token = dashboard.stdout.readline().strip().partition("/?token=")
        assert origin.startswith("http://127.0.0.1:") and len(token) >= 32
        server = client.get(f"{origin}/figures?token={token}").json()["servers"][0]["id"]
        override = {"server": server, "route": "/fast", "action": "open"}

        for method, path in ("GET", "/"), ("GET", "/figures"), ("POST", "/overrides"):
            for params, headers in (
                ({}, {}),
                ({"token": token[:-1]}, {}),
                ({"token": "é"}, {}),
                ({"token": token}, {"Host": "localhost.shop.example"}),
                ({"token": token}, {"Origin": "http://shop.example"}),
                ({"token": token}, {"Origin": "http://127.0.0.1:1"}),
                ({"token": token}, {"Origin": "null"}),
            ):
                options = {"params": params, "headers": headers, "json": override}
                assert client.request(method, origin + path, **options).status_code == 403
        for bad in b"{", b"[]", b'{"server": "none", "route": "/fast", "action": "open"}':
            assert client.post(f"{origin}/overrides?token={token}", content=bad).json()["error"]
        assert snapshot_of(shop)["overrides"] == []

        tunnelled = {"Host": "localhost:9", "Origin": "http://localhost:9"}
        client.post(f"{origin}/overrides?token={token}", json=override, headers=tunnelled)
        assert len(snapshot_of(shop)["overrides"]) == 1
        interrupt(dashboard)


def test_a_port_in_use_is_an_error(no_servers):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = guardrail("dashboard", "--port", taken.getsockname()[1], code=1)
    assert "cannot listen on port" in result.stderr


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors in /proc")
def test_a_long_watch_keeps_neither_descriptors_nor_old_points(shop):
    history, before = History(clock=ManualClock()), len(os.listdir("/proc/self/fd"))
    for _ in range(150):
        history.add(ThisHost(None).read())
        assert len(os.listdir("/proc/self/fd")) < before + 10

    def ticks(after):
        return [
            each["tick"] for each in figures(history, after)["servers"][0]["routes"][0]["points"]
        ]

    assert ticks(0) == list(range(31, 151))
    assert ticks(148) == [149, 150]


def test_an_incident_can_be_seen_and_handled_in_a_browser(shop, driver):
    shop.get(quote(ODD_PATH)), shop.get("/fast"), shop.get("/capped/1")
    with running("guardrail", "dashboard") as dashboard:
        url, page = dashboard.stdout.readline().strip(), Page(driver)
        driver.get(url.partition("?")[0])
        page.shows("body", "token is missing")
        driver.get_log("browser")
        driver.get(url)
        page.shows("header", f"shop on 127.0.0.1:{shop.port} · 4 workers")

        assert ODD_PATH in page.card(f"GET {ODD_PATH}").text
        assert not driver.find_elements(By.TAG_NAME, "img")

        trip_breaker(shop)
        page.shows("#verdict", "1 breaker open")
        page.shows("#transitions", "4 of 4 calls failed")
        flaky = page.card("GET /flaky")
        eventually(lambda: "4 of 4 calls failed" in flaky.text and "probes in" in flaky.text)
        drawn = "return arguments[0].querySelector(arguments[1]).getBBox().height > 0"
        for shape in ".bars.failed", ".bars.circuit_open", ".band.open":
            eventually(lambda shape=shape: driver.execute_script(drawn, flaky, shape))

        page.press("GET /flaky", "reset")
        page.apply()
        assert shop.get("/flaky").status_code == 200

        page.press("GET /capped/{id}", "set")
        page.find("[name=cap]").clear()
        page.find("[name=cap]").send_keys("9")
        Select(page.find("[name=lasting]")).select_by_visible_text("Until reset")
        page.apply()
        page.shows("#overrides", "max_concurrency = 9, until reset")
        eventually(lambda: "0 of 9" in page.card("GET /capped/{id}").text)

        page.press("GET /fast", "open")
        page.apply()
        workers_answering(shop, "/fast", 503)
        eventually(lambda: "Forced open" in page.card("GET /fast").text)

        page.find("#new-override").click()
        page.find("[name=route]").send_keys("<b>typo</b>\n")
        page.shows("#refusal", "'<b>typo</b>' is not a pattern")
        page.find("#cancel").click()

        page.find("#filter").clear()
        page.find("#filter").send_keys("/")
        phone = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": False}
        driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
        assert driver.execute_script("return document.documentElement.scrollWidth") <= 360
        driver.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
        # The page without the token asks for an icon, whose 403 may be logged at any time.
        logged = [each["message"] for each in driver.get_log("browser")]
        assert [x for x in logged if "400" not in x[-30:] and "/favicon.ico" not in x] == []

        assert not page.find("#blind").is_displayed()
        with serve(GRANIAN_WSGI, "tests.overload.signals.apps:wsgi", {"ADAPTIVE": "1"}) as blind:
            blind.get("/")
            choice = Select(page.find("#server"))
            eventually(lambda: any(str(blind.port) in each.text for each in choice.options))
            next(each for each in choice.options if str(blind.port) in each.text).click()
            page.shows("#blind", "1 worker cannot see how long requests wait")
            page.shows("#blind", "set request_start_header")

        interrupt(dashboard)
        page.shows("#problem", "these figures are old")
