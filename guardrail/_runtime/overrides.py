"""The overrides in force on a server. They lie in its store, and every worker follows them."""

from dataclasses import asdict

from guardrail._breaker.records import close_circuit
from guardrail._config.errors import ConfigError
from guardrail._routing.overrides import Override, replaces
from guardrail._runtime.route_status import RouteStatus
from guardrail._shared.shared_json import SharedJson
from guardrail._shared.store import Store
from guardrail.events import BreakerChanged


class Overrides:
    """One store's list of overrides, for a worker or for the command."""

    def __init__(self, store: Store) -> None:
        self._store, self._list = store, SharedJson(store, "overrides")
        self._version_followed = 0

    def has_changed(self) -> bool:
        """Returns whether anybody has changed the list since the last `follow`."""
        return self._list.has_changed_since(self._version_followed)

    def follow(self, now: float) -> list[Override]:
        """Returns the overrides in force, for the one caller that keeps up with `has_changed`."""
        self._version_followed = self._list.read()[0]
        return self.active(now)

    def active(self, now: float) -> list[Override]:
        everything = (Override(**item) for item in self._list.read()[1])
        return [each for each in everything if each.until is None or now < each.until]

    def apply(self, now: float, new: Override) -> list[BreakerChanged]:
        """Stores an override, and returns the events of the breakers that it closed.

        A later override wins. What an earlier `set` gave holds again when that has expired.
        """
        with self._store.lock:
            kept = [old for old in self.active(now) if not replaces(new, old)]
            try:
                self._list.write([asdict(o) for o in (*kept, new) if o.action != "reset"])
            except ValueError as error:
                raise ConfigError(f"too many overrides ({error}); reset some") from None
        return self._close_breakers(now, new) if new.action == "close" or new.resets_all else []

    def _close_breakers(self, now: float, override: Override) -> list[BreakerChanged]:
        return [
            event
            for route, status in self._store.records(RouteStatus)
            if status.breaker.window and override.covers(route)
            for event in close_circuit(self._store, route, status.breaker, now)
        ]
