"""What version 0.1.0 left in Redis, byte for byte, still counts."""

import json
from pathlib import Path

import redis

from guardrail import RateLimit, Rule
from guardrail.testing import ManualClock
from tests.support.waiting import eventually

# Written by 0.1.0 after one request under RULES at 1000 s, and open("/closed", everywhere=True).
STORED = json.loads(Path(__file__).with_name("redis_v1.json").read_text())
RULES = {
    "/window": Rule(rate_limit=RateLimit("2/day", per="client")),
    "POST /bucket/{id}": Rule(rate_limit=RateLimit("1/hour", per="header:X-Key", burst=2)),
    "/total/*": Rule(rate_limit=RateLimit("2/hour", per="all")),
    "/function": Rule(rate_limit=RateLimit("2/hour", per=lambda request: ("user", 7))),
}
TARGETS = ["/window", "POST /bucket/1", "/total/a", "/function"]


def test_counts_and_overrides_carry_over(redis_server, host):
    with redis.Redis.from_url(redis_server.url) as client:
        for key, value in STORED.items():
            if isinstance(value, dict):
                client.hset(key, mapping=value)
            else:
                client.set(key, bytes.fromhex(value))
    service = host(name="stored", redis=redis_server.url, rules=RULES, clock=ManualClock(1001))
    for target in TARGETS:
        statuses = [service.call(target, headers={"X-Key": "k"}).status for _ in range(2)]
        assert statuses == [200, 429], target
    eventually(lambda: service.call("/closed").reason == "circuit_open")
