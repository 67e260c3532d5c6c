"""The example apps, on real servers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from examples.llm_gateway.run import SCENES, gateway
from tests.support.servers import GUNICORN, UVICORN, serve
from tests.support.tools import require_tool
from tests.support.waiting import eventually

SERVERS = {
    "fastapi_app": f"{UVICORN} --workers 2",
    "flask_app": f"{GUNICORN} --workers 2 --threads 8",
}


@pytest.fixture(scope="module", params=SERVERS)
def shop(request, tmp_path_factory):
    env = {"TMPDIR": str(tmp_path_factory.mktemp("shop"))}
    with serve(SERVERS[request.param], f"examples.{request.param}.app:app", env) as server:
        yield server


def test_healthy_routes_answer_and_are_counted(shop):
    assert shop.get("/products").json()["products"][0]["name"] == "Kettle"
    assert shop.get("/healthz").json() == {"status": "ok"}
    assert 'route="GET /products"' in shop.get("/metrics").text
    assert "typo" not in shop.log()


def test_reports_beyond_the_cap_are_refused(shop):
    def burst():
        with ThreadPoolExecutor(12) as pool:
            answers = pool.map(shop.get, [f"/reports/{number}" for number in range(12)])
        return {(each.status_code, each.headers.get("guardrail-reason")) for each in answers}

    eventually(lambda: burst() == {(200, None), (503, "concurrency")})


def test_an_outage_brings_the_fallback_and_its_end_the_real_thing(shop):
    assert shop.client.put("/outage").status_code == 204
    answers = (shop.get("/recommendations") for _ in range(500))
    answer = next(each for each in answers if each.status_code != 502)
    assert (answer.status_code, answer.json()) == (200, {"recommendations": []})
    assert answer.headers["guardrail-reason"] == "circuit_open"

    assert shop.client.delete("/outage").status_code == 204
    eventually(lambda: shop.get("/recommendations").json()["recommendations"])


def test_the_first_event_arrives_while_the_stream_is_open(shop):
    with shop.client.stream("GET", "/events") as stream:
        assert stream.headers["content-type"].startswith("text/event-stream")
        assert next(stream.iter_text()).startswith("id: 0\ndata: sold one Kettle")


def test_the_gateway_keeps_every_limit_over_three_replicas():
    require_tool("redis-server")
    with gateway() as running:
        assert [scene(running) for scene in SCENES] == [
            {"answers": {"200": 12}, "most at the provider": 8},
            {"answer": "429 client_concurrency"},
            {"answers": ["200", "200", "429 rate_limit"]},
            {"answer": "503 circuit_open"},
            {"answers": {"200": 20, "503 rate_limit": 10}, "requests at the provider": 40},
        ]
