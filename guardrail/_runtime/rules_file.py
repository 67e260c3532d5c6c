"""Follows a rules file. A worker has the newest version of it that passes all of its checks.

That is one rule for a worker that runs and for one that starts. Some checks come late, with a
middleware or a limit's handle, and one that fails takes the worker back to an earlier version.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from guardrail._config.errors import ConfigError
from guardrail._rules.file import parse_settings, read_bytes
from guardrail._rules.settings import Settings
from guardrail._runtime.checks import UsedLimit, check_rules
from guardrail._runtime.last_rules import keep_rules, kept_rules, kept_uses, newest_first
from guardrail._shared.processes import is_a_worker
from guardrail.events import Event, ReloadFailed, RulesReloaded

# They decide where state lies, and so cannot change under it.
_NEED_A_RESTART = ("name", "share", "redis", "secret", "rate_table_size")

Apply = Callable[[Settings], None]  # raises ConfigError, and then changes nothing


class RulesFile:
    """A rules file, and the settings last read from it."""

    settings: Settings
    _seen: bytes | str  # at the last poll: the content, or the trouble
    _applied: bytes | str

    def __init__(self, path: str | os.PathLike[str], from_code: Mapping[str, Any]) -> None:
        # Not resolved: a ConfigMap changes by swapping a symlink.
        self.path, self._from_code = Path(path).absolute(), from_code
        self._good: list[bytes] = []  # the versions that it has used, newest first
        self._kept: bytes | None = None
        has_kept_rules = self.fall_back(check_rules)  # first, for what needs a restart
        try:
            self._apply(read_bytes(self.path), check_rules)
        except ConfigError as error:
            if not has_kept_rules:  # or else `catch_up` reports it
                raise self._located(error) from None
        self._seen = self._applied = self._good[0]
        if not has_kept_rules and is_a_worker():
            self.keep_for_new_workers()

    def poll(self, apply: Apply) -> Event | None:
        """Applies a change once two polls agree on it, since half a file can be valid TOML."""
        before, self._seen = self._seen, self._read()
        return self._adopt(self._seen, apply) if self._seen == before else None

    def catch_up(self, apply: Apply) -> Event | None:
        """Applies any change at once, for a worker that was forked long after the last read."""
        self._seen = self._read()
        event = self._adopt(self._seen, apply)
        if isinstance(event, ReloadFailed):
            self.fall_back(apply)
            self._applied = self._seen
        return event

    def fall_back(self, apply: Apply) -> bool:
        """Applies the newest earlier version that passes, if any. Polls judge the file anew."""
        for version in kept_rules(self.path) + self._good:
            with suppress(ConfigError):
                self._apply(version, apply)
                self._applied = version
                return True
        return False

    def keep_for_new_workers(self) -> None:
        if (good := self._good[0]) != self._kept and keep_rules(self.path, good):
            self._kept = good

    def _adopt(self, found: bytes | str, apply: Apply) -> Event | None:
        if found == self._applied:
            return None
        self._applied = found
        try:
            if isinstance(found, str):
                raise ConfigError(found)
            self._apply(found, apply)
        except Exception as error:
            return ReloadFailed(str(self.path), str(self._located(error)))
        return RulesReloaded(str(self.path), len(self.settings.rules))

    def _apply(self, content: bytes, apply: Apply) -> None:
        settings = parse_settings(content, self._from_code)
        for name in _NEED_A_RESTART if self._good else ():
            if getattr(settings, name) != getattr(self.settings, name):
                raise ConfigError(f"{name}: cannot change while running; restart the server")
        for use in kept_uses(self.path) if self._good else ():
            UsedLimit(*use)(settings)
        apply(settings)
        self.settings, self._good = settings, newest_first([content], self._good)

    def _read(self) -> bytes | str:
        """The content, or why it cannot be read. Times and sizes can hide a change."""
        try:
            return read_bytes(self.path)
        except ConfigError as error:
            return str(error)

    def _located(self, error: Exception) -> ConfigError:
        problems = error.problems if isinstance(error, ConfigError) else [repr(error)]
        return ConfigError(*(f"{self.path}: {problem}" for problem in problems))
