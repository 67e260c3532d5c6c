from guardrail import ResponseCache, Rule
from tests.support.waiting import eventually


def cached(per="all", rule=None, **options):
    """Returns `Guard`'s arguments for a cache on every path."""
    rule = Rule(cache=ResponseCache(per=per, **options), **rule or {})
    return {"rules": {"/{path:path}": rule}, "adaptive": False}


def says(text, status=200, **headers):
    """Returns an answer with that body. Underscores in the headers' names stand for hyphens."""

    def answer(raw):
        named = [(name.replace("_", "-"), value) for name, value in headers.items()]
        raw["test.request"].response = [("Content-Length", str(len(text))), *named], text.encode()
        return status

    return answer


def start(service, target="/", **details):
    """Like `service.start`, which cannot see a thread that waits for another request."""
    before = waiters(service)
    service._has_queued = lambda request, queued: (
        waiters(service) > before or service.guard.snapshot().queued > queued
    )
    return service.start(target, **details)


def waiters(service):
    stores = service.guard._runtime.binder.caches._stores.values()
    return sum(len(x.waiters) for each in stores for x in [*each.flights.values()])


def next_leader(requests):
    """Waits until one runs the handler and the rest wait for it, and returns that one."""
    [leader] = eventually(lambda: [each for each in requests if each.entered and not each.done])
    return leader


def results(service):
    [route] = service.guard.snapshot().routes.values()
    return {name: count for name, count in route.cache.items() if count}
