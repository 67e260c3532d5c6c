"""Which requests overload control judges together: a route's, or else those to like paths."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache

from guardrail._overload.latency import RouteLatency

_LONGEST_PATH = 200  # a longer one is cut short, so that the caches are bounded in bytes too
_MOST_PATHS = 512  # the latest; one that is asked for often enough to matter stays among them
_AN_ID = re.compile(r"[^/0-9]*+[0-9][^/]*+(?<!/v[0-9])")  # a segment with a digit, but no version


class RouteLatencies:
    """Each route's latencies in one worker. A catch-all goes by path, as it hides many routes."""

    def __init__(self) -> None:
        self._by_route = defaultdict[str, RouteLatency](RouteLatency)
        by_shape = lru_cache(_MOST_PATHS)(lambda shape: RouteLatency())
        self._by_path = lru_cache(_MOST_PATHS)(lambda path: by_shape(_AN_ID.sub("", path)))

    def of(self, route: str, is_catch_all: bool) -> Callable[[str], RouteLatency]:
        """Returns a function from the path of a request on that route to its latency."""
        latency, by_path = self._by_route[route], self._by_path
        if is_catch_all:
            return lambda path: by_path(path[:_LONGEST_PATH])
        return lambda path: latency
