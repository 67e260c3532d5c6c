"""Servers that run requests in greenlets, and the background thread beside them."""

import pytest

from guardrail import Guard
from guardrail._routing.overrides import make_override
from guardrail._runtime.overrides import Overrides
from guardrail._shared.discovery import ListeningSocket, Server
from guardrail._shared.shared import SharedStore
from tests.support.operating import save
from tests.support.stage import staged
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("state_dir")

KINDS = ["gevent", "gevent-unpatched", "eventlet"]
GREEN = "tests.runtime.green_server {app} {port}"


@pytest.mark.parametrize("kind", KINDS)
def test_requests_wait_in_a_caps_queue(kind):
    with staged(GREEN, kind, {"/hold/*": {"max_concurrency": 1, "max_queueing_time": 25}}) as stage:
        first, _ = stage.hold("a")
        stage.release("b")
        second = stage.send("/hold/b")
        eventually(lambda: stage.snapshot()["queued"] == 1)
        stage.release("a")
        assert [first.result().status_code, second.result().status_code] == [200, 200]


@pytest.mark.parametrize("kind", KINDS)
def test_overrides_and_reloads_are_followed(kind, tmp_path):
    save(rules := tmp_path / "rules.toml", "version = 1")
    with staged(GREEN, kind, {}, {"RULES": str(rules)}) as stage:
        assert stage.get("/a").status_code == 200
        (store,) = SharedStore.running_servers()
        Overrides(store).apply(0, make_override(0, "/a", "open"))
        store.close()
        eventually(lambda: stage.get("/a").status_code == 503)
        save(rules, 'rate_limit = { rate = "1/hour", per = "all" }')
        eventually(lambda: stage.get("/b").status_code == 429)
        # While it patches, before guardrail is imported, eventlet may log an error of its own.
        assert "Traceback" not in stage.log().split(" guardrail[", 1)[1]


def test_no_error_ends_the_background_thread(monkeypatch, caplog):
    monkeypatch.setattr(SharedStore, "wait_until_notified", lambda store, seconds: 1 / 0)
    monkeypatch.setattr(SharedStore, "reap_if_due", lambda store: 1 / 0)
    runtime = Guard()._runtime
    runtime.sharing.join(Server(ListeningSocket("127.0.0.1", 8000, 1)), "", lambda: "none")
    runtime.background.start()
    eventually(lambda: "cannot wake" in caplog.text and "task failed" in caplog.text)
    Overrides(runtime.store).apply(0, make_override(0, "/a", "open"))
    eventually(lambda: runtime.binder.overrides)
    runtime.sharing.leave()
