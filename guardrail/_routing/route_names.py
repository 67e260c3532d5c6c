"""The names that a `route_name` function gives, checked and bounded in number."""

from collections.abc import Callable
from typing import Any

from guardrail._config.owner import DEPENDENCY
from guardrail._reporter import Reporter

_MOST_NAMES = 500  # each is a record in shared memory, and a label of every metric
_LONGEST_NAME = 200


class RouteNames:
    """Calls the app's `route_name` function, and rejects names that are unusable or too many."""

    def __init__(self, function: Callable[[Any], object], reporter: Reporter) -> None:
        self._function, self._reporter = function, reporter
        self._known: set[str] = set()

    def of(self, request: Any) -> str | None:
        """Returns the name for an ASGI scope or WSGI environ, or None for the usual one."""
        try:
            name = self._function(request)
        except Exception as error:
            self._reporter.once("route_name raised, so a request kept its usual name", error)
            return None
        if name is None or (isinstance(name, str) and name in self._known):
            return name
        if not (isinstance(name, str) and _is_usable(name)):
            self._reporter.once(
                f"route_name must return None, or 1 to {_LONGEST_NAME} printable characters "
                f'other than "*" and "{DEPENDENCY}NAME"; a request kept its usual name'
            )
        elif len(self._known) >= _MOST_NAMES:
            self._reporter.once(
                f"route_name has given {_MOST_NAMES} names, so requests with a new one keep their "
                "usual name; leave ids out of names"
            )
        else:
            self._known.add(name)
            return name
        return None


def _is_usable(name: str) -> bool:
    is_taken = name == "*" or name.startswith(DEPENDENCY)
    return 0 < len(name) <= _LONGEST_NAME and name.isprintable() and not is_taken
