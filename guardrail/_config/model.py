"""The base class of all settings."""

from collections.abc import Callable, Mapping
from typing import Any, Self, dataclass_transform

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from guardrail._config.errors import ConfigError, shown
from guardrail._config.wording import problems


# BaseModel declares this too, but pydantic's mypy plugin turns that declaration off.
@dataclass_transform(kw_only_default=True, field_specifiers=(Field,))
class Model(BaseModel):
    """A frozen group of settings, which raises `ConfigError` for a bad value or an unknown name."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def __init__(self, /, **given: Any) -> None:
        # pydantic calls this for a nested table too, so each model words its own errors.
        try:
            super().__init__(**given)
        except ValidationError as error:
            title = self.model_config.get("title") or type(self).__name__
            raise ConfigError(*problems(error, title, self.setting_names())) from None

    @classmethod
    def read(cls, value: object) -> Self:
        """An instance from an instance, or from a table of its settings."""
        return value if isinstance(value, cls) else cls(**cls._keywords(value))

    @classmethod
    def setting_names(cls) -> list[str]:
        """The names of the settings, as users write them."""
        return [field.alias or name for name, field in cls.model_fields.items()]

    def given(self) -> dict[str, Any]:
        """The settings that were written, as opposed to left at their defaults."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    @classmethod
    def _keywords(cls, value: object) -> dict[str, Any]:
        if isinstance(value, Mapping):
            return {str(key): each for key, each in value.items()}
        name = cls.__name__
        raise ValueError(
            f"{shown(value)} is not a {name}; write {name}(...) or a table of settings"
        )

    @model_validator(mode="wrap")
    @classmethod
    def _from_any_mapping(cls, value: object, handler: Callable[[object], Self]) -> Self:
        # pydantic goes through `__init__` only for a dict, and its keys must be strings.
        return value if isinstance(value, cls) else handler(cls._keywords(value))
