"""Finds a request's deadline. That of `client_timeout` is worked out only when it is asked for."""

from guardrail._core.permit import Permit
from guardrail._core.request import QueueWait
from guardrail._deadline.deadline import Deadline
from guardrail._rate_limit.spending import Spending
from guardrail._runtime.runtime import Runtime


def deadline_of(permit: Permit, wait: QueueWait | None, runtime: Runtime) -> Deadline | None:
    """`wait` is that in the server's queue. It goes unread only while there is no queue."""
    if permit.status and (permit.is_complete or permit.is_released):
        return None  # nobody waits for what runs after the response
    deadline: Deadline | None = permit.tokens.get(Deadline)
    if deadline or not (timeout := permit.route.options.client_timeout):
        return deadline
    before = runtime.binder.overload.read_wait(permit.request) if wait else 0.0
    if spending := permit.tokens.get(Spending):
        before += spending.delay  # a paced request arrives anew
    return Deadline(permit.clock, permit.arrived - before + timeout)
