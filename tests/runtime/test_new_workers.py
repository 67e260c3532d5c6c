"""A worker that starts later judges the rules file as the running ones did."""

import os
import signal

from tests.support.operating import Scrape, save
from tests.support.servers import GUNICORN, serve
from tests.support.waiting import eventually

LIMIT = '[limits.api]\nrate = "2/hour"\nper = "all"\n'
GOOD = f'name = "shop"\nmetrics_path = "/metrics"\n{LIMIT}'
MISTAKES = [
    GOOD.replace('"all"', '"function:usr"'),
    GOOD + '[rules."/"]\nmax_concurrency = { limit = 2, scope = "cluster" }',
    GOOD + '[rules."/"]\nresponse_timeout = "5s"',
    GOOD.replace(LIMIT, ""),
    GOOD.replace("shop", "store"),
]
APP = """
import os
from guardrail import Guard, WSGIGuardrail

guard = Guard.from_file("rules.toml")
api = guard.limit("api")

def view(environ, start_response):
    if environ["PATH_INFO"] == "/spend":
        api.spend()
    start_response("200 OK", [])
    return [b"%d" % os.getpid()]

app = WSGIGuardrail(view, guard=guard)
"""


def test_no_mistake_ends_the_server_or_lifts_a_limit(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    save(rules := tmp_path / "rules.toml", GOOD)
    with serve(GUNICORN, "app:app", cwd=tmp_path) as server:
        assert [server.get("/spend").status_code for _ in range(3)] == [200, 200, 429]
        for mistake in MISTAKES:
            worker = server.get("/").json()
            save(rules, mistake)
            os.kill(worker, signal.SIGKILL)
            eventually(lambda: not os.path.exists(f"/proc/{worker}"))  # noqa: B023
            assert server.get("/spend").status_code == 429
            assert Scrape(server.get("/metrics").text).total("workers_with_stale_rules") == 1
        save(rules, GOOD.replace("2/hour", "3/hour"))
        eventually(lambda: server.get("/spend").status_code == 200)
