"""Headless Chromium from PATH. With both paths given, selenium downloads nothing."""

import contextlib
import os
import tempfile

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from tests.support.tools import require_tool
from tests.support.waiting import eventually

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1400,1000"
)


@contextlib.contextmanager
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = require_tool("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    service = webdriver.ChromeService(require_tool("chromedriver"))
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        for flag in *FLAGS.split(), *as_root, f"--user-data-dir={profile}":
            options.add_argument(flag)
        with webdriver.Chrome(options, service) as driver:
            yield driver


class Page:
    def __init__(self, driver):
        self.driver = driver

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def text(self, selector):
        """Read in one step, as the page may replace the element between two."""
        script = (
            "return [...document.querySelectorAll(arguments[0])]"
            ".filter(each => each.checkVisibility()).map(each => each.innerText).join()"
        )
        return self.driver.execute_script(script, selector)

    def is_drawn(self, selector, within=None):
        """Returns whether a chart has that shape. Read in one step, as charts are drawn anew."""
        script = "return (arguments[1] ?? document).querySelector(arguments[0])?.getAttribute('d')"
        return bool(self.driver.execute_script(script, selector, within))

    def shows(self, selector, words, meanwhile=bool):
        def is_shown():
            meanwhile()
            return words in self.text(selector)

        try:
            eventually(is_shown, seconds=30)
        except AssertionError:
            pytest.fail(f"{words!r} is not in {selector}: {self.find('body').text}")

    def card(self, route):
        script = (
            "return [...document.querySelectorAll('h3')].find(h => h.textContent === arguments[0])"
        )
        heading = eventually(lambda: self.driver.execute_script(script, route), seconds=30)
        return heading.find_element(By.XPATH, "ancestor::article")

    def press(self, route, action):
        # Filtered first, as cards change places when their routes get into trouble.
        self.find("#filter").clear()
        self.find("#filter").send_keys(route)
        self.card(route).find_element(By.CSS_SELECTOR, f"[data-action={action}]").click()

    def apply(self):
        self.find("#apply").click()
        eventually(lambda: not self.find("dialog").is_displayed())
