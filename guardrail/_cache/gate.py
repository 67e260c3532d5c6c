"""The cache's gates. Their token is a `Lookup`, and the key for that is the class."""

from collections.abc import Hashable, Iterable
from http import HTTPStatus

from guardrail._cache.keys import describe_request, usual_name
from guardrail._cache.lookup import BYPASS, CacheUse, Lookup
from guardrail._cache.store import ResponseStore
from guardrail._clients.functions import call_functions, function_of, result_of
from guardrail._clients.keys import KeySources, is_a_name
from guardrail._core.gate import Gate, Passage, Verdict
from guardrail._core.response import Response
from guardrail._core.waits import Pause, SkipGates

_OF_THE_CLIENT = frozenset(
    {
        "forwarded",
        "x-forwarded-for",
        "x-real-ip",
        "x-client-ip",
        "true-client-ip",
        "cf-connecting-ip",
    }
)
_NO_NAME = "a cache's per= function failed or gave no name, so its requests go past the cache"


class KeyGate(Gate):
    """Reads a request's key before any gate can refuse it, and so before a stand-in is needed."""

    def __init__(self, use: CacheUse, sources: KeySources) -> None:
        self._use, self._per = use, use.config.per
        self._function = function_of(self._per, sources.functions)
        is_a_header = isinstance(self._per, str) and self._per.startswith("header:")
        self._header = str(self._per).removeprefix("header:") if is_a_header else None

    def prepare(self, permit: Passage, now: float) -> Verdict:
        if self._function and (wait := call_functions(permit, [self._function])):
            return wait
        if (who := self._who(permit)) and (asked := describe_request(permit.request, who)):
            permit.tokens[Lookup] = Lookup(self._use, permit, asked)
        return None

    def _who(self, permit: Passage) -> Hashable:
        """Returns nothing for a request that lacks the value of `per`."""
        request = permit.request
        if self._function:
            try:
                if is_a_name(name := result_of(permit, self._function)):
                    return name not in (None, "", b"") and ascii((type(name), name, str(name)))
                self._use.context.reporter.once(_NO_NAME)
            except Exception as error:
                self._use.context.reporter.once(_NO_NAME, error)
            return None
        if self._header:
            wanted = usual_name(self._header)
            lines = tuple(each for each in request.headers() if usual_name(each[0]) == wanted)
            return lines if lines and all(value.strip() for _, value in lines) else None
        if self._per == "all":
            return "all"
        # Behind a proxy that the guard does not trust, only these tell one client from another.
        claimed = (each for each in request.headers() if usual_name(each[0]) in _OF_THE_CLIENT)
        return (address := request.client_address()) and (address, *claimed)


class CacheGate(Gate):
    """Answers from the cache. A task waits here for an equal request, and holds no slot."""

    def __init__(self, use: CacheUse) -> None:
        self._use, self.policy = use, "cache in shadow" if use.is_shadow else "cache"

    def enter(self, permit: Passage, now: float) -> Verdict:
        lookup: Lookup | None = permit.tokens.get(Lookup)
        if lookup is None:
            return None
        step = lookup.fresh(now) if permit.request.blocks_a_thread else lookup.step(now)
        if isinstance(step, Response):
            permit.request.answer = lambda: step
            return SkipGates()
        return step

    def stand_in(self, permit: Passage, status: int, reason: str) -> Response | None:
        # The two refer to each other, and would wait for the collector.
        take = permit.tokens.pop if permit.is_released else permit.tokens.get
        lookup: Lookup | None = take(Lookup, None)
        return lookup.stand_in(permit.clock(), reason) if lookup else None

    def undo(self, permit: Passage, now: float) -> None:
        if lookup := permit.tokens.get(Lookup):
            permit.keeps_spent = lookup.has_a_stand_in(now)
            lookup.leave()

    def left(self, permit: Passage, now: float) -> None:
        if lookup := permit.tokens.pop(Lookup, None):
            lookup.leave()
        else:
            self._use.counters.cache[BYPASS] += 1


class ThreadWaitGate(Gate):
    """Comes last. A thread waits for an equal request only once it counts as running."""

    def enter(self, permit: Passage, now: float) -> Verdict:
        lookup: Lookup | None = permit.tokens.get(Lookup)
        if lookup is None or not permit.request.blocks_a_thread or not (step := lookup.step(now)):
            return None
        permit.request.answer = (
            lookup.wait_in_this_thread if isinstance(step, Pause) else lambda: step
        )
        return SkipGates()


class WriteGate(Gate):
    """Forgets a path's responses once a write to it has worked, as RFC 9111 asks."""

    def __init__(self, stores: Iterable[ResponseStore]) -> None:
        self._stores = stores

    def decided(self, permit: Passage, now: float) -> None:
        if 0 < permit.status < HTTPStatus.BAD_REQUEST:
            for responses in self._stores:
                responses.invalidate(permit.request.path)
