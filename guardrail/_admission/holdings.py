"""What a request gathers on its way in, and giving each thing back exactly once."""

from guardrail._admission.refusal import RateFigures
from guardrail._admission.route import Route
from guardrail._policies.breaker.circuit import NOT_A_PROBE, Ticket
from guardrail._policies.cap import Waiter
from guardrail._policies.rate_limit.check import Bill


class Holdings:
    __slots__ = (
        *("route", "ticket", "slots_held", "waiter"),
        *("bill", "rate_figures", "charged_at", "remote_receipt"),
    )

    route: Route
    ticket: Ticket | None
    slots_held: int  # of the route's caps, the first so many
    waiter: Waiter | None  # for the next of them
    bill: Bill
    rate_figures: RateFigures | None  # set once the bill is paid; only then do the next two count
    charged_at: float | None
    remote_receipt: object

    def leave_queue(self, now: float) -> bool | None:
        """Says whether it was given the slot. Call it under the entry lock."""
        waiter, route = self.waiter, self.route
        assert waiter is not None
        self.waiter = None
        route.tally.queued -= 1
        if waiter.granted is None:
            route.caps[self.slots_held].leave(now, waiter)
        self.slots_held += bool(waiter.granted)
        return waiter.granted

    def put_back_slots(self) -> bool:
        """Says whether anybody waits for them. Call it under either lock."""
        caps, contended = self.route.caps, False
        while self.slots_held:
            self.slots_held -= 1
            contended = caps[self.slots_held].give_back() or contended
        return contended

    def turn_back(self) -> None:
        """Returns what a request that will not run has gathered on its way in."""
        route = self.route
        if self.waiter or self.rate_figures or (self.ticket and self.ticket[1] != NOT_A_PROBE):
            with route.entry_lock:
                if self.waiter:
                    self.leave_queue(route.clock())
                if route.circuit and self.ticket:
                    route.circuit.withdraw(self.ticket)
                if self.rate_figures and self.charged_at is not None:
                    self.bill.refund(self.charged_at)
            if self.rate_figures and route.remote and self.remote_receipt:
                route.remote.refund(self.remote_receipt)
            self.rate_figures = None
        self.ticket = None
        if self.slots_held or route.effects:
            self._release()

    def _release(self, outcome: int | None = None) -> None:
        route = self.route
        route.thread_lock.acquire()
        try:
            is_contended = self.put_back_slots()
            if outcome is not None:
                route.outcomes[outcome] += 1
        finally:
            route.thread_lock.release()
        if is_contended:
            with route.entry_lock:
                for cap in route.caps:
                    if cap.record.contended:
                        cap.dispatch(route.clock())
        if route.effects:
            route.ledger.store.run_effects()
