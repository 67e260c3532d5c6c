"""The two loops that take a permit through its waits: one blocks, and one suspends a task.

A caller may take a `Pause` in its own way. If its function returns False, so that the pause was not
taken or is the request's last, the driver returns that pause.
"""

from collections.abc import Awaitable, Callable

from guardrail._core.permit import Permit
from guardrail._core.refusal import Refusal
from guardrail._core.waits import Pause, Wait


def drive(
    permit: Permit, step: Refusal | Wait | None, take_pause: Callable[[Pause], bool] | None = None
) -> Refusal | Pause | None:
    """Returns None once the request may run. `step` is what `permit.admit` last returned."""
    while isinstance(step, Wait):
        if not (take_pause and isinstance(step, Pause)):
            step.block()
        elif not take_pause(step):
            return step
        step = permit.admit()
    return step


async def drive_async(
    permit: Permit,
    step: Refusal | Wait | None,
    take_pause: Callable[[Pause], Awaitable[bool]] | None = None,
) -> Refusal | Pause | None:
    """Like `drive`, for a task of asyncio or trio."""
    while isinstance(step, Wait):
        if not (take_pause and isinstance(step, Pause)):
            await step.wait()
        elif not await take_pause(step):
            return step
        step = permit.admit()
    return step


async def decline_pause(pause: Pause) -> bool:
    """Makes `drive_async` stop at the first pause."""
    return False
