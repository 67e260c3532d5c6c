"""Follows a rules file, and keeps the last good rules while it is broken, missing or empty."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from guardrail._config.errors import ConfigError
from guardrail._routing.rulebook import parse_rules
from guardrail._rules.file import parse_settings, read_bytes
from guardrail._rules.settings import Settings
from guardrail._runtime.last_rules import keep_rules, kept_rules
from guardrail.events import Event, ReloadFailed, RulesReloaded

# They decide where state lies, and so cannot change under it.
_NEED_A_RESTART = ("name", "share", "redis", "secret", "rate_table_size")


class RulesFile:
    """A rules file, and the settings last read from it."""

    settings: Settings
    _good: bytes
    _seen: bytes | str  # at the last poll: the content, or the trouble
    _applied: bytes | str

    def __init__(self, path: str | os.PathLike[str], from_code: Mapping[str, Any]) -> None:
        # Not resolved: a ConfigMap changes by swapping a symlink.
        self.path, self._from_code = Path(path).absolute(), from_code
        try:
            self._begin_with(read_bytes(self.path))
        except ConfigError as error:
            if (kept := kept_rules(self.path)) is None:
                raise self._located(error) from None
            self._begin_with(kept)  # `catch_up` reports what is wrong with the file
        self._kept: bytes | None = None

    def poll(self, apply: Callable[[Settings], None]) -> Event | None:
        """Applies a change once two polls agree on it, since half a file can be valid TOML."""
        before, self._seen = self._seen, self._read()
        return self._adopt(self._seen, apply) if self._seen == before else None

    def catch_up(self, apply: Callable[[Settings], None]) -> Event | None:
        """Applies any change at once, for a worker that was forked long after the last read."""
        self._seen = self._read()
        event = self._adopt(self._seen, apply)
        if isinstance(event, ReloadFailed) and (kept := kept_rules(self.path)):
            self._adopt(kept, apply)
            self._applied = self._seen
        return event

    def keep_for_new_workers(self) -> None:
        if self._good != self._kept and keep_rules(self.path, self._good):
            self._kept = self._good

    def _begin_with(self, content: bytes) -> None:
        self.settings = parse_settings(content, self._from_code)
        parse_rules(self.settings)  # here, so that a bad pattern's error names the file
        self._good = self._seen = self._applied = content

    def _adopt(self, found: bytes | str, apply: Callable[[Settings], None]) -> Event | None:
        if found == self._applied:
            return None
        self._applied = found
        try:
            if isinstance(found, str):
                raise ConfigError(found)
            settings = parse_settings(found, self._from_code)
            for name in _NEED_A_RESTART:
                if getattr(settings, name) != getattr(self.settings, name):
                    raise ConfigError(f"{name}: cannot change while running; restart the server")
            apply(settings)
        except Exception as error:
            return ReloadFailed(str(self.path), str(self._located(error)))
        self.settings, self._good = settings, found
        return RulesReloaded(str(self.path), len(settings.rules))

    def _read(self) -> bytes | str:
        """The content, or why it cannot be read. Times and sizes can hide a change."""
        try:
            return read_bytes(self.path)
        except ConfigError as error:
            return str(error)

    def _located(self, error: Exception) -> ConfigError:
        problems = error.problems if isinstance(error, ConfigError) else [repr(error)]
        return ConfigError(*(f"{self.path}: {problem}" for problem in problems))
