"""Whatever order things happen in, caps hold, slots come back and the breaker can close."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from guardrail import Breaker, Guard, RateLimit, Rule
from guardrail._core.counters import IGNORED
from guardrail._core.permit import Permit
from guardrail._core.request import Request
from guardrail._core.waits import Pause
from guardrail._routing.tables import RouteTable
from guardrail.testing import ManualClock

CAPS = {"*": 3, "/a/*": 2, "/a/b": 1}
COVERED_BY = {"/a/b": CAPS.keys(), "/a/c": {"*", "/a/*"}, "/d": {"*"}}
index = st.integers(0, 9)


class Requests(RuleBasedStateMachine):
    @initialize(
        window=st.sampled_from([{"window": 10}, {"window_calls": 4}]),
        wait=st.sampled_from([0, 20]),
        probes=st.integers(1, 3),
        slow=st.sampled_from([None, 2]),
    )
    def build(self, window, wait, probes, slow):
        self.clock, self.probes = ManualClock(), probes
        self.guard = Guard(
            clock=self.clock,
            adaptive=False,
            max_concurrency=CAPS["*"],
            max_queue_size=2,
            max_queueing_time=wait,
            breaker=Breaker(
                min_calls=2, probes=probes, slow_call_duration=slow, max_open_for=40, **window
            ),
            rules={
                "/a/*": Rule(max_concurrency=CAPS["/a/*"], priority="low"),
                "/a/b": Rule(max_concurrency=CAPS["/a/b"], priority="high"),
                "/d": Rule(rate_limit=RateLimit("4/second", per="all")),
            },
        )
        self.router = self.guard._runtime.app(RouteTable()).router
        self.running, self.waiting, self.arrivals = [], [], 0

    def permit(self, path):
        return Permit(self.router.find("GET", path), Request())

    def follow(self, path, permit, step):
        if step is None:
            self.running.append((path, permit))
        elif isinstance(step, Pause):
            self.waiting.append((path, permit, step))
        else:
            assert step.retry_after >= 1
            permit.release()

    @rule(path=st.sampled_from(list(COVERED_BY)))
    def arrive(self, path):
        self.arrivals += 1
        permit = self.permit(path)
        self.follow(path, permit, permit.admit())

    @precondition(lambda self: self.running)
    @rule(which=index, status=st.sampled_from([200, 500, 500, "ignored"]), ends=st.booleans())
    def answer(self, which, status, ends):
        _, permit = self.running[which % len(self.running)]
        if status == "ignored":
            permit.mark(IGNORED)
        permit.respond(200 if status == "ignored" else status)
        if ends:
            self.finish_or_cancel(which)

    @precondition(lambda self: self.running)
    @rule(which=index)
    def finish_or_cancel(self, which):
        _, permit = self.running.pop(which % len(self.running))
        permit.release()
        permit.release()

    @precondition(lambda self: self.running)
    @rule(which=index, reading=st.booleans())
    def read_upload(self, which, reading):
        _, permit = self.running[which % len(self.running)]
        permit.begin_upload_wait() if reading else permit.end_upload_wait()

    @precondition(lambda self: self.waiting)
    @rule(which=index)
    def wake_or_time_out(self, which):
        path, permit, _ = self.waiting.pop(which % len(self.waiting))
        self.follow(path, permit, permit.admit())

    @precondition(lambda self: self.waiting)
    @rule(which=index)
    def cancel_a_waiter(self, which):
        self.waiting.pop(which % len(self.waiting))[1].release()

    @rule(seconds=st.sampled_from([0.5, 3, 10, 31]))
    def advance(self, seconds):
        self.clock.advance(seconds)

    @invariant()
    def caps_hold_and_no_slot_idles_beside_a_waiter(self):
        snapshot = self.guard.snapshot()
        assert (snapshot.in_flight, snapshot.queued) == (len(self.running), len(self.waiting))
        for name, cap in snapshot.caps.items():
            running = sum(name in COVERED_BY[path] for path, _ in self.running)
            assert running <= cap.in_flight <= CAPS[name]
            assert not cap.queued or cap.in_flight == CAPS[name]

    def teardown(self):
        if not hasattr(self, "guard"):
            return
        for _, permit, *_ in self.running + self.waiting:
            permit.release()
        snapshot = self.guard.snapshot()
        assert not any(cap.in_flight or cap.queued for cap in snapshot.caps.values())
        counted = [(r.outcomes, r.refusals) for r in snapshot.routes.values()]
        assert sum(sum(each.values()) for pair in counted for each in pair) == self.arrivals

        # A count window may still hold failures, which can open the breaker once more.
        for path in COVERED_BY:
            for _ in range(4 + self.probes):
                self.clock.advance(40)
                permit = self.permit(path)
                assert permit.admit() is None
                permit.respond(200)
                permit.release()
        assert {r.breaker.state for r in self.guard.snapshot().routes.values()} == {"closed"}


TestRequests = Requests.TestCase
TestRequests.settings = settings(max_examples=60, stateful_step_count=50)
