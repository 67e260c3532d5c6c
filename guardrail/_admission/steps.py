"""What a permit can ask its adapter to do. The adapter then calls `then`, for the next step."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Union

from guardrail._admission.refusal import Refusal
from guardrail._policies.cap import Waiter


class Caller(Protocol):
    """A request, as admission needs to see it."""

    def header(self, name: str) -> str | None:
        """`name` is in lower case. Repeated headers are joined by commas."""

    def peer(self) -> str | None: ...

    def may_wait(self) -> bool: ...


class Pause(NamedTuple):
    """Wait that long, or until the waiter is answered. Set its `wake` before reading `granted`."""

    seconds: float
    waiter: Waiter | None
    then: Callable[[], "Step"]


class Ask(NamedTuple):
    """Call the user's functions with the request. An exception stands in for its answer."""

    functions: Sequence[Callable[[Any], object]]
    then: Callable[[list[object]], "Step"]


class Block(NamedTuple):
    """Run a function that does I/O, off any event loop."""

    function: Callable[[], Any]
    then: Callable[[Any], "Step"]


Step = Union[Refusal, Pause, Ask, Block, None]  # noqa: UP007 - None: the request may run
