"""Which guard this process serves with, so that dependencies can keep their state beside it."""

import weakref

from guardrail._runtime.runtime import Runtime


class Serving:
    """The first guard to join a real server or, until there is one, the latest to get a request."""

    def __init__(self) -> None:
        self._runtime: weakref.ref[Runtime] | None = None
        self._with_redis: weakref.ref[Runtime] | None = None
        self.on_a_server = False
        self.requests = 0  # changes with the first request after a `look`, or under another guard
        self.noted: weakref.ref[Runtime] | None = (
            None  # the guard whose requests would not change it
        )

    @property
    def runtime(self) -> Runtime | None:
        return self._runtime() if self._runtime else None

    @property
    def with_redis(self) -> Runtime | None:
        """The latest guard that was built with Redis, whether or not it serves."""
        return self._with_redis() if self._with_redis else None

    def note_guard(self, runtime: Runtime) -> None:
        if runtime.redis:
            self._with_redis = weakref.ref(runtime)

    def note_request(self, runtime: Runtime) -> None:
        if not (self.on_a_server and self.runtime):
            self._runtime = self.noted = runtime.reference
            self.on_a_server = runtime.server is not None
            self.requests += 1

    def look(self) -> int:
        """Returns `requests`, and makes sure that the next request changes that."""
        self.noted = None
        return self.requests


serving = Serving()
