"""Which requests overload control judges together: a route's, or else those to like paths."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache

from guardrail._overload.latency import RouteLatency

LONGEST_PATH = 200  # callers cut a longer one short, so that the caches are bounded in bytes too
_MOST_PATHS = 512  # the latest; one that is asked for often enough to matter stays among them
_AN_ID = re.compile(r"[^/0-9]*+[0-9][^/]*+(?<!/v[0-9])")  # a segment with a digit, but no version


class RouteLatencies:
    """One worker's loads. Under a catch-all they go by path, to spare a flood's neighbours."""

    def __init__(self) -> None:
        self.by_route = defaultdict[str, RouteLatency](RouteLatency)
        by_shape = lru_cache(_MOST_PATHS)(lambda shape: RouteLatency())
        self.by_path: Callable[[str], RouteLatency] = lru_cache(_MOST_PATHS)(
            lambda path: by_shape(_AN_ID.sub("", path))
        )
