"""The base of every configuration class: frozen, strict about names, and clear when it refuses."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from guardrail._config.errors import ConfigError, Problem, shown, suggestion


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def __init__(self, /, **given: Any) -> None:
        try:
            super().__init__(**given)
        except ValidationError as error:
            raise ConfigError(*self._problems(error)) from None

    @classmethod
    def read(cls, value: object) -> Self:
        """An instance from an instance, or from a table of its settings."""
        if isinstance(value, cls):
            return value
        if isinstance(value, Mapping):
            return cls(**{str(key): each for key, each in value.items()})
        name = cls.__name__
        raise ValueError(
            f"{shown(value)} is not a {name}; write {name}(...) or a table of settings"
        )

    @classmethod
    def setting_names(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    def given(self) -> dict[str, Any]:
        """The settings that were written, as opposed to left at their defaults."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    @classmethod
    def _problems(cls, error: ValidationError) -> Iterator[Problem]:
        title = cls.model_config.get("title") or cls.__name__
        for detail in error.errors():
            path, cause = detail["loc"], detail.get("ctx", {}).get("error")
            if isinstance(cause, ConfigError):
                yield from (Problem(path + inner.path, inner.message) for inner in cause.problems)
            elif cause is not None:
                yield Problem(path, str(cause))
            elif detail["type"] == "extra_forbidden":
                hint = suggestion(str(path[-1]), cls.setting_names())
                yield Problem(path, f"{title} has no such setting; {hint}")
            elif detail["type"] == "missing":
                yield Problem(path, f"{title} needs this setting; add it")
            else:
                yield Problem(path, f"{shown(detail['input'])} cannot be used; {detail['msg']}")
