"""Two guards that keep their counts in one place."""

from contextlib import ExitStack, closing

from guardrail import Guard
from guardrail._shared.shared import SharedStore
from guardrail.testing import ManualClock
from tests.support.redis_servers import new_name
from tests.support.service import Service


class Fleet:
    """Two services on one clock, which take requests in turn and must behave as one."""

    def __init__(self, state, redis_url, options):
        self.clock, self.services, self._turn = ManualClock(), [], 0
        self._stack, name = ExitStack(), new_name()
        options = {"clock": self.clock, "name": name, "redis": redis_url, **options}
        guard = Guard(**options)
        guards = [guard, guard if state == "process" else Guard(**options)]
        for adapter, guard in zip(("wsgi", "asyncio"), guards, strict=True):
            if state == "workers":  # a guard with a clock of its own would not join a server
                store = self._stack.enter_context(closing(SharedStore.join(name, name, 0)))
                guard._runtime.use(store, None)
            self.services.append(self._stack.enter_context(closing(Service(adapter, guard=guard))))

    def call(self, *arguments, **details):
        self._turn += 1
        return self.services[self._turn % 2].call(*arguments, **details)

    def statuses(self, count, *arguments, **details):
        return [self.call(*arguments, **details).status for _ in range(count)]

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self._stack.close()
