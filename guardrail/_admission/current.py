"""The request that this code is running for. It is kept only by a guard that has named limits."""

from contextvars import ContextVar
from typing import Any, Protocol

from guardrail._admission.permit import Permit
from guardrail._admission.steps import Request


class Current(Request, Protocol):
    permit: Permit

    @property
    def raw(self) -> Any:
        """The ASGI scope or the WSGI environ."""


current = ContextVar[Current | None]("guardrail request", default=None)
