"""Guards code that cannot be run again: a `with` block, or the life of a generator."""

from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import aclosing, closing
from typing import Any, Literal

import anyio

from guardrail._core.counters import SUCCESS
from guardrail.outbound._attempt import Attempt
from guardrail.outbound._binding import Binding
from guardrail.outbound._call import Call
from guardrail.outbound._running import admit, admit_async, check_blocking_use


class GuardedBlock:
    """What `Dependency.guarded()` returns. It serves one `with` or `async with`."""

    def __init__(self, binding: Binding, timeout: float | None, may_cancel: bool = False) -> None:
        """`may_cancel` is false where no time-out is wanted, not even a deadline's."""
        self._binding, self._timeout, self._may_cancel = binding, timeout, may_cancel
        self._attempt: Attempt | None = None
        self._scope: anyio.CancelScope | None = None

    def __enter__(self) -> None:
        check_blocking_use(self._binding.settings, self._timeout, can_move_to_a_thread=False)
        with self._begin(blocks_a_thread=True) as attempt:
            admit(self._call, attempt)
            attempt.kept = True

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> Literal[False]:
        assert self._attempt
        if error is None:
            self.responded()
        else:
            self._attempt.raised(error)
        self._attempt.release()
        return False

    async def __aenter__(self) -> None:
        with self._begin(blocks_a_thread=False) as attempt:
            await admit_async(self._call, attempt)
            attempt.kept = True
        if self._may_cancel and (left := self._call.time_left()) is not None:
            self._scope = anyio.move_on_after(left).__enter__()

    async def __aexit__(
        self, kind: Any, error: BaseException | None, traceback: Any
    ) -> Literal[False]:
        assert self._attempt
        try:
            if self._scope and self._scope.__exit__(kind, error, traceback):
                self._call.record_lateness(self._attempt)
                raise self._call.timeout_error() from None
            return self.__exit__(kind, error, traceback)
        finally:
            self._attempt.release()

    def responded(self) -> None:
        """Ends the call as far as latency goes."""
        if self._attempt and self._attempt.permit.outcome is None:
            self._attempt.permit.record(SUCCESS)

    def _begin(self, blocks_a_thread: bool) -> Attempt:
        if self._attempt:
            raise RuntimeError("this block has been used; call guarded() for each with statement")
        self._call = Call(self._binding, self._timeout)
        self._attempt = self._call.attempt(blocks_a_thread)
        return self._attempt


def guard_generator(binding: Binding, function: Callable[..., Any]) -> Callable[..., Any]:
    """It holds its slot to its end, and its latency is the wait for the first item."""

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        block = GuardedBlock(binding, None)
        with block, closing(function(*args, **kwargs)) as inner:
            resume, given = inner.send, None
            while True:
                try:
                    item = resume(given)
                except StopIteration as end:
                    return end.value
                block.responded()
                try:
                    resume, given = inner.send, (yield item)
                except Exception as error:
                    resume, given = inner.throw, error

    return generator


def guard_async_generator(binding: Binding, function: Callable[..., Any]) -> Callable[..., Any]:
    async def generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        block = GuardedBlock(binding, None)
        async with block, aclosing(function(*args, **kwargs)) as inner:
            resume, given = inner.asend, None
            while True:
                try:
                    item = await resume(given)
                except StopAsyncIteration:
                    return
                block.responded()
                try:
                    resume, given = inner.asend, (yield item)
                except Exception as error:
                    resume, given = inner.athrow, error

    return generator
