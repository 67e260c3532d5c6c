"""What happened, as frozen records for `on_event` listeners."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class BreakerChanged:
    """A breaker changed state. The figures are those of its window at that moment."""

    route: str
    old: str
    new: str
    cause: str
    calls: int
    failures: int
    slow_calls: int
    open_for: float
    at: float  # Unix time
    shadow: bool = False  # it is in shadow mode, and refuses nothing
    one_client: bool = False  # it refuses only the one client whose calls failed

    def __str__(self) -> str:
        breaker = f"{'shadow ' if self.shadow else ''}breaker of {self.route!r}"
        text = f"{breaker} went from {self.old} to {self.new}: {self.cause}"
        if self.old == "closed" and self.cause != "another_server":
            text += f" ({self.failures} failed and {self.slow_calls} slow of {self.calls} calls)"
        if self.new == "open":
            text += f"; it probes in {round(self.open_for, 3):g} s"
            text += "; the calls came from one address, so others pass" if self.one_client else ""
        return text


@dataclass(frozen=True, slots=True)
class RequestRefused:
    """`shadow` is true if the request would have been refused, and ran.

    `key` is the one that the app gave, or else the client's address. It is never a header's value.
    """

    route: str
    reason: str
    retry_after: int
    shadow: bool
    rule: str | None = None  # the pattern of the rule that refused, or "*" for the guard
    limit: str | None = None  # a named limit's name, or else what the limit allows
    key: object = None
    method: str | None = None
    path: str | None = None


@dataclass(frozen=True, slots=True)
class CountsDropped:
    """A full table, or Redis, has forgotten a rate limit's clients. At most one a minute."""

    rule: str
    clients: int  # since the server's start
    store: str = "workers"  # or "redis"

    def __str__(self) -> str:
        if self.store == "redis":
            return (
                f"Redis has dropped counts of the rule {self.rule!r} ({self.clients:,} so far), "
                "and this server restores those that it has seen; unless Redis was restarted or "
                "flushed, give it more memory or maxmemory-policy noeviction"
            )
        return (
            f"a rate limit of the rule {self.rule!r} has no room for more clients, so it forgets "
            f"those that have spent least ({self.clients:,} so far); raise rate_table_size"
        )


@dataclass(frozen=True, slots=True)
class OverloadStarted:
    """This worker has begun to shed. `cause` is "queue", "concurrency" or "cpu"."""

    cause: str

    def __str__(self) -> str:
        return f"this worker is overloaded ({self.cause}), and sheds what it cannot serve in time"


@dataclass(frozen=True, slots=True)
class OverloadEnded:
    seconds: float

    def __str__(self) -> str:
        return f"this worker's overload ended after {self.seconds:.1f} s"


@dataclass(frozen=True, slots=True)
class RouteIsolated:
    """A route has been given a cap, because it took what other routes need."""

    route: str
    cap: int  # at first; it then follows the other routes' waits
    cause: str  # such as "holds 7 of 8 threads; its requests take 3 s, usually 50 ms"
    shadow: bool = False  # it is in shadow mode, and refuses nothing

    def __str__(self) -> str:
        verb = "would be" if self.shadow else "is"
        return f"{self.route} {self.cause}; it {verb} isolated, with a cap of {self.cap}"


@dataclass(frozen=True, slots=True)
class IsolationEnded:
    route: str
    seconds: float
    shadow: bool = False

    def __str__(self) -> str:
        isolation = f"{'shadow ' if self.shadow else ''}isolation of {self.route}"
        return f"the {isolation} ended after {self.seconds:.1f} s"


@dataclass(frozen=True, slots=True)
class RulesReloaded:
    path: str
    rules: int

    def __str__(self) -> str:
        return f"reloaded {self.rules} rule{'' if self.rules == 1 else 's'} from {self.path!r}"


@dataclass(frozen=True, slots=True)
class ReloadFailed:
    path: str
    problem: str

    def __str__(self) -> str:
        return f"keeping the last good rules: {'; '.join(self.problem.splitlines())}"


@dataclass(frozen=True, slots=True)
class StoreFailed:
    """`store` is "workers" (the shared file) or "redis"."""

    store: str
    problem: str

    def __str__(self) -> str:
        if self.store == "redis":
            return f"Redis cannot be used, so each server keeps its limits alone: {self.problem}"
        return (
            f"state cannot be shared between workers, so limits count per process: {self.problem}"
        )


@dataclass(frozen=True, slots=True)
class StoreRecovered:
    store: str

    def __str__(self) -> str:
        return f"the {self.store} store is in use again"


Event = (
    BreakerChanged
    | RequestRefused
    | CountsDropped
    | OverloadStarted
    | OverloadEnded
    | RouteIsolated
    | IsolationEnded
    | RulesReloaded
    | ReloadFailed
    | StoreFailed
    | StoreRecovered
)
