"""Runs three replicas of the gateway, and shows each limit holding. From the root:

    python -m examples.llm_gateway.run

It needs `redis-server`, keeps to loopback, takes about ten seconds, and stops what it started.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx

from examples.serving import server

UVICORN = "uvicorn examples.llm_gateway.{app}:app --fd {{fd}} --log-level warning"


def until(condition):
    give_up = time.monotonic() + 60
    while not (value := condition()):
        if time.monotonic() > give_up:
            raise TimeoutError("the gateway did not get there")
        time.sleep(0.02)
    return value


class Gateway:
    """Each of the scenes at the end returns what it saw."""

    def __init__(self, provider, replicas, client, pool):
        self._provider, self._replicas, self._client, self._pool = provider, replicas, client, pool

    def chat(self, replica, key, length=10):
        """Returns "200", or the status and the reason of a refusal."""
        url = f"{self._replicas[replica % 3]}/chat?length={length}"
        response = self._client.post(url, headers={"X-API-Key": key})
        return f"{response.status_code} {response.headers.get('guardrail-reason', '')}".strip()

    def seen(self):
        return self._client.get(f"{self._provider}/seen").json()

    @contextmanager
    def streams(self, requests, hanging_before, count):
        """Sends the requests at once, and keeps them open when `count` reach the provider."""
        self._client.put(f"{self._provider}/hang-before/{hanging_before}")
        sent, answers = [self._pool.submit(self.chat, *each) for each in requests], Counter()
        try:
            until(lambda: self.seen()["open"] >= count)
            yield answers
        finally:
            self._client.put(f"{self._provider}/hang-before/none")
        answers.update(each.result() for each in sent)

    def twelve_streams_at_once(self):
        with self.streams([(n, f"key-{n}") for n in range(12)], "second", 8) as answers:
            time.sleep(0.5)  # for a ninth to show up, if it could
        return {"answers": dict(answers), "most at the provider": self.seen()["most_at_once"]}

    def a_third_stream_for_one_key(self):
        with self.streams([(0, "busy"), (1, "busy")], "second", 2):
            return {"answer": self.chat(2, "busy")}

    def streams_of_600_tokens_on_a_budget_of_1000(self):
        return {"answers": [self.chat(replica, "chatty", 600) for replica in range(3)]}

    def a_provider_that_sends_no_first_token(self):
        with self.streams([(0, f"waiting-{n}") for n in range(4)], "first", 4):
            time.sleep(3.1)
            return {"answer": self.chat(0, "next")}

    def more_than_40_requests_a_minute(self):
        answers = Counter(self.chat(1 + n % 2, f"many-{n}", 1) for n in range(30))
        return {"answers": dict(answers), "requests at the provider": self.seen()["requests"]}


SCENES = [
    Gateway.twelve_streams_at_once,
    Gateway.a_third_stream_for_one_key,
    Gateway.streams_of_600_tokens_on_a_budget_of_1000,
    Gateway.a_provider_that_sends_no_first_token,
    Gateway.more_than_40_requests_a_minute,
]


@contextmanager
def gateway():
    with ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "redis")
        command = ["redis-server", "--port", "0", "--unixsocket", path, "--save", ""]
        redis = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        stack.callback(redis.terminate)
        until(path.exists)
        provider = stack.enter_context(server(UVICORN.format(app="provider")))
        env = {"REDIS_URL": f"unix://{path}?socket_timeout=5", "PROVIDER_URL": provider}
        replicas = [stack.enter_context(server(UVICORN.format(app="app"), **env)) for _ in range(3)]
        no_reuse = httpx.Limits(max_keepalive_connections=0)
        client = stack.enter_context(httpx.Client(timeout=60, limits=no_reuse, trust_env=False))
        for url in replicas:
            client.get(f"{url}/openapi.json").raise_for_status()
        yield Gateway(provider, replicas, client, stack.enter_context(ThreadPoolExecutor(12)))


def main():
    if not shutil.which("redis-server"):
        sys.exit("This example needs redis-server; install Redis, and run it again.")
    with gateway() as running:
        for scene in SCENES:
            print(f"\n{scene.__name__.replace('_', ' ').capitalize()}", flush=True)
            for name, value in scene(running).items():
                print(f"  {name}: {value}", flush=True)


if __name__ == "__main__":
    main()
