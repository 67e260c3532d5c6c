"""The rule that a limit is written on, as features know it."""

from typing import NamedTuple

from guardrail._config.values import Mode

NAMED = "limit:"  # in front of the name of a named limit
DEPENDENCY = "dependency:"  # in front of the name of a dependency
HANDLER = "handler:"  # in front of the name of a decorated handler
DEFAULT = "default:"  # in front of the name of a route that has the default rule
OF_ROUTES = HANDLER, DEFAULT  # a process knows these rules only once it has read the app's routes


class Owner(NamedTuple):
    """A rule, a named limit, a dependency or the guard itself, as the owner of limits."""

    name: str
    key: str  # the same in every worker, however the pattern is spelt
    mode: Mode  # of its limits that have none of their own
