"""How soon limits are shared again after a Redis failover, and what requests notice meanwhile."""

from tests.support.failover import fail_over, with_a_cluster, with_sentinel
from tests.support.redis_servers import RedisServer

RUNS = 3


def main():
    for title, set_up in ("Sentinel", with_sentinel), ("cluster", with_a_cluster):
        for how, end in ("killed", RedisServer.stop), ("paused", RedisServer.pause):
            results = []
            for _ in range(RUNS):
                with set_up() as setup:
                    results.append(fail_over(setup, end))
            errors = sum(n for each in results for s, n in each.statuses.items() if s != 200)
            print(
                f"{title}, primary {how}: shared again within "
                f"{max(each.shared_after for each in results):.1f} s of the promotion; longest "
                f"request {max(each.longest_request for each in results) * 1000:.0f} ms; "
                f"{errors} errors in {sum(each.statuses.total() for each in results):,} requests",
                flush=True,
            )


if __name__ == "__main__":
    main()
