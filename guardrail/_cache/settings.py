"""Whose requests are equal, and for how long a response serves them."""

from typing import Annotated, Self

from pydantic import ByteSize, Field, model_validator

from guardrail._config.counted import PER, Per
from guardrail._config.errors import ConfigError, Problem
from guardrail._config.model import Model
from guardrail._config.signatures import Converted, default
from guardrail._config.values import Duration
from guardrail._config.wording import refused_as

_Size = Annotated[ByteSize, refused_as("size", Field(ge=2**16, le=2**36))]


class ResponseCache(Model):
    """Lets equal GET and HEAD requests share a response: `ResponseCache(per="all", fresh_for=2)`.

    Those in flight share one run of the handler. A 200 is then reused for `fresh_for`, and after
    that stands in for an error or a refusal for `stale_for`.
    """

    per: Per = None
    fresh_for: Duration = default(0.0)
    stale_for: Duration = default(0.0)
    max_size: Converted[int | str, _Size] = default(32 * 2**20)  # bytes, in each worker

    @model_validator(mode="after")
    def _says_who(self) -> Self:
        if self.per is None:
            raise ConfigError(Problem(("per",), f"say who may share a response; write {PER}"))
        return self
