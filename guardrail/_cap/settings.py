"""How many requests at once, and for whom."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from guardrail._config.counted import Exempt, Per, describe_per, is_a_function
from guardrail._config.fallback import Fallback
from guardrail._config.model import Model
from guardrail._config.owner import NAMED, Owner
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


class OwnedCap(NamedTuple):
    """A cap, with the rule that it is written on and the names under which it is counted."""

    owner: Owner
    config: Cap
    queue_size: int | None
    name: str  # on a server
    cluster_name: str  # keys in Redis are made from it

    @property
    def mode(self) -> Mode:
        return self.config.mode or self.owner.mode

    def for_each_key(self) -> "OwnedCap":
        """Returns a named cap that has no `per`, as it counts the keys that the app passes."""
        return self._replace(config=self.config.model_copy(update={"per": None}))


def own_caps(owner: Owner, caps: Sequence[Cap], queue_size: int | None) -> Iterator[OwnedCap]:
    """Yields one rule's caps. Those that count by different functions get different names."""
    functions = [cap.per for cap in caps if is_a_function(cap.per)]
    unnamed = [each for each in functions if callable(each)]  # no reload can change these
    for cap in caps:
        cap = cap.model_copy(update={"per": "all"}) if cap.per is None else cap
        per = f"function {unnamed.index(cap.per)}" if callable(cap.per) else str(cap.per)
        in_redis = "function" if functions == [cap.per] else per
        if owner.key.startswith(NAMED):
            per = in_redis = ""
        mode = cap.mode or owner.mode
        yield OwnedCap(
            owner, cap, queue_size, f"{per} {owner.key}", f"{owner.key} {in_redis} {mode}"
        )
