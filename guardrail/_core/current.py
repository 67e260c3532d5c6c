"""The request that this code is running for."""

from contextvars import ContextVar
from typing import Any, Protocol

from guardrail._core.permit import Permit
from guardrail._core.refusal import Refused
from guardrail._core.waits import Request


class Current(Request, Protocol):
    permit: Permit
    escaped: BaseException | None  # a refusal; the 500 that the app makes of it is dropped

    @property
    def raw(self) -> Any:
        """The ASGI scope or the WSGI environ."""


current = ContextVar[Current | None]("guardrail request", default=None)


def noted(refused: Refused) -> Refused:
    """Tells the request's permit of a refusal that is about to be raised."""
    if request := current.get():
        request.permit.saw_a_refusal = True
    return refused
