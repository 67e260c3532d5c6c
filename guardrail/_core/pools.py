"""What is known of the threads, greenlets or workers that run a server's requests."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import anyio

from guardrail._core.threads import Schedule, loop_scheduler


class ServerPool(NamedTuple):
    """What a request holds for as long as it runs. The default stands for an unknown server."""

    unit: Literal["", "threads", "connections", "workers"] = ""
    size: Callable[[], int] = lambda: 0  # of one worker's pool; workers are counted otherwise
    has_a_loop: bool = False  # so a blocking call holds the whole worker
    has_a_queue: Callable[[], bool] = lambda: True  # of requests that have found it full


class ThreadLimiter:
    """anyio's threads, on which Starlette and FastAPI run `def` handlers and dependencies."""

    def __init__(self) -> None:
        self.limiter: anyio.CapacityLimiter | None = None
        self.schedule: Schedule = lambda function: function()  # on the limiter's loop

    def find(self) -> None:
        """Finds the running loop's limiter. Anywhere else it keeps the last."""
        try:
            limiter = anyio.to_thread.current_default_thread_limiter()
        except RuntimeError:
            return
        if limiter is not self.limiter:
            self.limiter, self.schedule = limiter, loop_scheduler()

    def size(self) -> float:
        return self.limiter.total_tokens if self.limiter else float("inf")

    def busy(self) -> int:
        return self.limiter.borrowed_tokens if self.limiter else 0
