import tempfile

import pytest

from tests.cli.browser import chromium
from tests.cli.support import APP, WORKERS, guardrail, workers_answering
from tests.support.servers import UVICORN, serve


@pytest.fixture(scope="session")
def _shop():
    with tempfile.TemporaryDirectory() as folder:
        env = {"GUARDRAIL_STATE_DIR": folder, "GUARD_NAME": "shop"}
        with serve(f"{UVICORN} --workers {WORKERS}", APP, env) as server:
            workers_answering(server, "/healthz", 200)
            workers_answering(server, "/fast", 200)  # as every test leaves it
            yield server, folder


@pytest.fixture
def shop(_shop, monkeypatch):
    """Four workers, which are the only server that the commands can see."""
    server, folder = _shop
    monkeypatch.setenv("GUARDRAIL_STATE_DIR", folder)
    yield server
    guardrail("reset", "*", "--server", server.port)
    workers_answering(server, "/fast", 200)


@pytest.fixture
def no_servers(tmp_path, monkeypatch):
    monkeypatch.setenv("GUARDRAIL_STATE_DIR", str(tmp_path))


@pytest.fixture(scope="session")
def _browser():
    with chromium() as driver:
        yield driver


@pytest.fixture
def driver(_browser):
    _browser.get_log("browser")
    yield _browser
    _browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    _browser.get("about:blank")
