"""The guard that `settings.GUARDRAIL` describes. It follows `override_settings`."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress

from django.conf import settings
from django.core.signals import setting_changed

from guardrail._adapter.named import successors
from guardrail._cap.settings import Cap
from guardrail._config.errors import ConfigError, shown
from guardrail._rate_limit.settings import RateLimit
from guardrail._routing.decorated import HandlerRule
from guardrail._rules.settings import Settings
from guardrail.guard import Guard

# A setting's value and its guard: the project's own, and then one for each override in force.
_guards: list[tuple[object, Guard] | None] = [None]
_handlers: list[HandlerRule] = []  # views are decorated once, whichever guard is then in force
_building = threading.RLock()


def get_guard() -> Guard:
    """Returns the guard of `settings.GUARDRAIL`, which is a `Guard` or a dict of its arguments."""
    value = getattr(settings, "GUARDRAIL", None)
    if (known := _guards[-1]) is None or known[0] is not value:
        with _building:
            if (known := _guards[-1]) is None or known[0] is not value:
                runtime = (guard := _build(value))._runtime
                successors[runtime.reference] = lambda: get_guard()._runtime
                _handlers.extend([each for each in runtime.handlers if each not in _handlers])
                runtime.handlers = _handlers
                known = _guards[-1] = value, guard
    return known[1]


def _build(value: object) -> Guard:
    if isinstance(value, Guard):
        return value
    value = {} if value is None else value
    if not (isinstance(value, Mapping) and all(isinstance(name, str) for name in value)):
        raise ConfigError(f"GUARDRAIL: {shown(value)} is not a Guard, nor a dict of its arguments")
    options = dict(value)
    for hidden in _overridden():
        # Views refer to limits by name, and those to functions, so an override keeps both.
        limits = hidden.limits
        if not options.get("redis"):
            limits = {name: _on_one_server(each) for name, each in limits.items()}
        for name, kept in ("limits", limits), ("functions", hidden.functions):
            if kept and isinstance(own := options.get(name) or {}, Mapping):
                options[name] = {**kept, **own}
    return Guard(**options)


def _overridden() -> Iterator[Settings]:
    """Yields the values of `GUARDRAIL` that `override_settings` now hides, the latest first."""
    holder = settings._wrapped
    while (holder := getattr(holder, "default_settings", None)) is not None:
        if isinstance(value := getattr(holder, "GUARDRAIL", None), Guard):
            yield value._runtime.settings
        elif isinstance(value, Mapping):
            with suppress(ConfigError):  # it is reported when it is in force
                yield Settings.read(value)


def _on_one_server(limit: RateLimit | Cap) -> RateLimit | Cap:
    return limit.model_copy(update={"scope": "server"}) if isinstance(limit, Cap) else limit


def _follow_override(setting: str, enter: bool = True, **details: object) -> None:
    if setting == "GUARDRAIL":
        _guards[:] = [*_guards, None] if enter else _guards[:-1] or [None]


setting_changed.connect(_follow_override)
