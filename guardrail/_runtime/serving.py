"""Which guard this process serves with, so that dependencies can keep their state beside it."""

import weakref

from guardrail._introspection import is_running_tests
from guardrail._runtime.runtime import Runtime


class Serving:
    """The first guard to join a real server or, until there is one, the latest to get a request."""

    def __init__(self) -> None:
        self._runtime: weakref.ref[Runtime] | None = None
        self._with_redis: weakref.ref[Runtime] | None = None
        self._with_a_name: weakref.ref[Runtime] | None = None
        self.on_a_server = False
        self.requests = 0  # changes with the first request after a `look`, or under another guard
        self.noted: weakref.ref[Runtime] | None = (
            None  # the guard whose requests would not change it
        )

    @property
    def runtime(self) -> Runtime | None:
        return self._runtime() if self._runtime else None

    @property
    def shared(self) -> Runtime | None:
        """The latest guard built with Redis, or else with a name, even if it never serves."""
        known = (each() for each in (self._with_redis, self._with_a_name) if each)
        return next(filter(None, known), None)

    def note_guard(self, runtime: Runtime) -> None:
        if runtime.redis:
            self._with_redis = runtime.reference
        elif runtime.settings.name and not (runtime.settings.clock or is_running_tests()):
            self._with_a_name = runtime.reference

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
