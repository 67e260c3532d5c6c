"""How many requests at once, and for whom."""

from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, model_validator

from guardrail._config.counted import Exempt, Per, describe_per
from guardrail._config.fallback import Fallback
from guardrail._config.model import Model
from guardrail._config.signatures import default
from guardrail._config.values import Choice, Count, Mode, OrOff


class Cap(Model):
    """At most so many requests at once: `Cap(8)` in all, or `Cap(2, per="client")` for each.

    A request over its own share is refused with a 429, and never waits. With
    `scope="cluster"` the limit is for all servers together, and is counted in the guard's Redis.
    """

    limit: Count = Field(kw_only=False)
    per: Per = "all"
    scope: Choice[Literal["server", "cluster"]] = "server"
    exempt: Exempt = default(())
    fallback: OrOff[Fallback] = None
    mode: Choice[Mode] | None = None  # or else its rule's

    if not TYPE_CHECKING:  # a type checker reads the signature from the fields

        def __init__(self, /, limit=None, **options):
            super().__init__(limit=limit, **options)

    @property
    def is_total(self) -> bool:
        return self.per in ("all", None)

    def describe(self) -> str:
        scope = ", on all servers" if self.scope == "cluster" else ""
        return f"{self.limit} at once{describe_per(self.per)}{scope}"

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        if self.is_total and self.exempt:
            raise ValueError('nobody is exempt from a cap on everybody; add per="client"')
        return self
