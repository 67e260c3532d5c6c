"""The incident: a dependency of /reports turns slow for a while, under unchanged traffic."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from guardrail.cli.load_generator import RequestResult, send_traffic

TIMEOUT = 2.0  # of every client
PRODUCTS_RATE = 20


@dataclass(frozen=True)
class Incident:
    takes: float = 3.0  # while it is slow
    rate: float = 30  # of /reports
    before: int = 3  # seconds
    during: int = 15
    after: int = 8
    seed: int = 0

    @property
    def seconds(self) -> int:
        return self.before + self.during + self.after

    def run(self, url: str, on_progress=None) -> tuple[list[RequestResult], list[RequestResult]]:
        """Returns the results of /products, which `on_progress` follows, and those of /reports."""

        def send(path, *phases, **options):
            options |= {"timeout": TIMEOUT, "keep_alive": False, "seed": self.seed + len(path)}
            return pool.submit(send_traffic, url + path, phases, **options)

        rate, before, during = self.rate, self.before, self.during
        with ThreadPoolExecutor() as pool:
            products = send("/products", (PRODUCTS_RATE, self.seconds), on_progress=on_progress)
            quick = send("/reports", (rate, before), (0, during), (rate, self.after))
            slow = send(f"/reports?takes={self.takes}", (0, before), (rate, during))
        return products.result(), quick.result() + slow.result()


def served(results: list[RequestResult], start: float, end: float) -> float:
    """Returns the share that was served in time, of the requests sent in that period."""
    sent = [each.is_served for each in results if start <= each.sent_at < end]
    return sum(sent) / len(sent) if sent else 1.0
