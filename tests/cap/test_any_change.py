"""In any order of reloads, departures and changes of store, caps hold and no waiter is stranded."""

from contextlib import ExitStack, closing

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from guardrail import Cap, Guard
from guardrail._core.waits import Pause
from guardrail._rules.settings import Settings
from guardrail._shared.shared import SharedStore
from guardrail._shared.store import Store
from guardrail.testing import ManualClock
from tests.support.permits import From, admit, permit_for
from tests.support.redis_servers import new_name

EACH_CLIENT = 2
index = st.integers(0, 9)


class TwoWorkers(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.clock, self.stack, self.limit = ManualClock(), ExitStack(), 3
        self.guards = [Guard(**self.options()) for _ in range(2)]
        self.running, self.waiting, self.stores = [], [], []
        self.replace_the_file(through_a_private_store=False)

    def options(self):
        caps = [Cap(self.limit), Cap(EACH_CLIENT, per="client")]
        queue = {"max_queueing_time": 10**6, "max_queue_size": 50}
        return {"clock": self.clock, "adaptive": False, "max_concurrency": caps, **queue}

    def tick(self):
        """Does what the workers' background threads do, and lets granted waiters run."""
        for guard in self.guards * 2:
            guard._runtime.binder.caps.update()
        for each in [x for x in self.waiting if x[2].waiter.granted]:
            self.waiting.remove(each)
            self.follow(*each[:2])

    def follow(self, client, permit):
        if (step := admit(permit)) is None:
            self.running.append((client, permit))
        elif isinstance(step, Pause):
            self.waiting.append((client, permit, step))
        assert step is not None or len(self.running) <= self.limit

    @rule(worker=st.integers(0, 1), client=st.integers(1, 4))
    def arrive(self, worker, client):
        self.follow(client, permit_for(self.guards[worker], request=From(f"192.0.2.{client}")))

    @precondition(lambda self: self.running)
    @rule(which=index)
    def finish(self, which):
        self.running.pop(which % len(self.running))[1].release()
        self.tick()

    @precondition(lambda self: self.waiting)
    @rule(which=index)
    def leave(self, which):
        self.waiting.pop(which % len(self.waiting))[1].release()
        self.tick()

    @rule(limit=st.integers(1, 4))
    def reload(self, limit):
        self.limit = limit
        for guard in self.guards:
            guard._runtime.reconfigure(Settings.read(self.options()))
        self.tick()

    @rule(through_a_private_store=st.booleans())
    def replace_the_file(self, through_a_private_store):
        name, runtimes = new_name(), [guard._runtime for guard in self.guards]
        for runtime in runtimes if through_a_private_store else ():
            runtime.use(Store(runtime.store), None)
        if through_a_private_store:
            self.tick()
        for runtime in runtimes:
            store = SharedStore.join(name, name, 0, earlier=runtime.store)
            runtime.use(self.stack.enter_context(closing(store)), None)
            self.stores.append(store)
        while len(self.stores) > 2:
            self.stores.pop(0).close()
        self.tick()

    @rule()
    def settle(self):
        self.clock.advance(2)
        self.tick()
        assert not self.waiting or len(self.running) >= self.limit

    @invariant()
    def no_client_has_more_than_its_own_cap(self):
        clients = [each[0] for each in self.running + self.waiting]
        assert all(clients.count(each) <= EACH_CLIENT for each in clients)

    def teardown(self):
        with self.stack:
            while self.running or self.waiting:
                self.settle()
                self.finish(0)
            snapshot = self.guards[0].snapshot()
            assert not any(each.in_flight for each in (*snapshot.caps.values(), *snapshot.limits))


TestTwoWorkers = TwoWorkers.TestCase
TestTwoWorkers.settings = settings(max_examples=40, stateful_step_count=30)
