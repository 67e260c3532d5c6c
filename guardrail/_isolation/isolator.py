"""One worker's isolation of slow routes. Every method needs the thread lock."""

from collections import defaultdict
from collections.abc import Callable
from math import inf
from weakref import WeakValueDictionary

from guardrail._core.gate import Passage
from guardrail._core.grouping import Groups
from guardrail._isolation.blame import (
    Leavers,
    blocker_of_loop,
    describe_latency,
    describe_share,
    holders_of_pool,
    suspect,
)
from guardrail._isolation.cap import ON, PROBING, Isolation, Isolations
from guardrail._isolation.pools import Pool, WorkerPool
from guardrail._isolation.reserve import Reserve
from guardrail._isolation.usage import LONG, RouteUsage
from guardrail.events import Event, IsolationEnded, RouteIsolated

_UNUSED_FOR = 3.0  # seconds, or two of its latencies; then a cap that stops nobody is lifted
_TRIES_EVERY = 2.0  # seconds; only a new request can show that a hung route has recovered
_CLEARED_FOR = 60.0  # seconds, once a cap on the route has helped nobody
_JUDGES_EVERY = 0.05
_RECOVERED_AFTER = 4  # quick requests in a row
_ACTIVE_FOR = 20.0
_HELPED = 3 / 4  # of the victim's wait


class Isolator:
    """Isolates the routes that harm others, steers their caps, and lifts them."""

    def __init__(
        self,
        own: Isolations,
        of_server: Isolations,
        workers: WorkerPool,
        emit: Callable[[Event], None],
        is_shadow: bool,
    ) -> None:
        """`of_server` has the routes that hold whole `workers`. `emit` may run under the lock."""
        self.own, self.of_server, self.workers = own, of_server, workers
        self._emit, self._is_shadow = emit, is_shadow
        self._by_key = WeakValueDictionary[int, RouteUsage]()
        self.usages, self.reserve = Groups(self._new_usage), Reserve(self._by_key)
        self.active: dict[RouteUsage, Pool | None] = {}  # with requests lately, and their pools
        self.waiters_who_left = Leavers()
        self._victims_who_left = defaultdict[bool, Leavers](Leavers)  # inside the app, or not
        self._for_connections: set[int] = set()  # the keys of routes isolated for holding those
        own.size = 0  # they may be an earlier worker's

    def find(self, usage: RouteUsage, pool: Pool | None) -> tuple[Isolation | None, Pool | None]:
        """Returns a route's isolation, and the pool that its requests then hold."""
        if self.of_server.size and (isolation := self.of_server.find(usage.key)):
            return isolation, self.workers
        return self.own.find(usage.key) if self.own.size else None, pool

    def is_isolating(self) -> bool:
        return bool(self.own.size or self.of_server.size)

    def has_any(self, pool: Pool) -> bool:
        """Returns whether any route is isolated for holding such a pool."""
        active = self._table(pool).active()
        return any(x.is_of_a_pool and x.key not in self._for_connections for x in active)

    def admits(
        self,
        now: float,
        permit: Passage,
        usage: RouteUsage,
        isolation: Isolation,
        pool: Pool | None,
    ) -> bool:
        """Returns whether an isolated route has room for a request that has joined its pool."""
        if pool and isolation.is_of_a_pool:
            isolated = {each.key for each in self._table(pool).active()}
            keys = [each.key for each in pool.holders(but=permit) if each.key in isolated]
            has_room = (
                isolation.has_room(now, keys.count(usage.key))
                and len(keys) < isolation.most
                and permit.queued < LONG  # or others are waiting behind it
                and not (pool is self.workers and usage.running)
            )
        else:
            latest = max(next(reversed(usage.running.values()), -inf), *usage.ends, -inf)
            has_room = isolation.has_room(now, len(usage.running)) or now - latest > _TRIES_EVERY
        if not has_room:
            isolation.hit_at = now
        return has_room

    def isolate(
        self, now: float, usage: RouteUsage, pool: Pool, victim: RouteUsage | None = None
    ) -> None:
        """Isolates a route that holds a known pool."""
        table, size = self._table(pool), pool.size()
        if (before := table.find(usage.key)) and before.is_of_a_pool:
            return
        if before:
            table.remove(before)
        ages = [now - each.since for each in pool.holders() if each.key == usage.key]
        if pool is self.workers and self.active.get(usage) is not pool:
            held = "blocks the event loop"
        else:
            held = describe_share(len(ages), size, pool.unit)
        new = Isolation(cap=pool.unreserved(), most=max(1, size - 1), is_of_a_pool=True)
        new.victim = victim.key if victim else 0
        self._add(now, table, new, usage, f"{held}; {describe_latency(usage, max([0.0, *ages]))}")

    def isolate_for_connections(
        self, now: float, usage: RouteUsage, held: str, oldest: float, cap: int
    ) -> None:
        """Isolates a route that holds a pool of connections. `held` says how much of it."""
        if before := self.find(usage, None)[0]:
            if (before.is_of_a_pool and before.most <= cap) or self.of_server.find(usage.key):
                return
            self.own.remove(before)
        cause = f"{held}; {describe_latency(usage, oldest)}"
        self._add(now, self.own, Isolation(cap=cap, most=cap, is_of_a_pool=True), usage, cause)
        self._for_connections.add(usage.key)

    def isolate_hung(self, now: float, usage: RouteUsage) -> None:
        """Isolates a route that has stopped responding, until it responds."""
        if usage.running and not self.find(usage, None)[0]:
            oldest = now - next(iter(usage.running.values()))
            cause = f"has {len(usage.running)} requests hanging; {describe_latency(usage, oldest)}"
            self._add(now, self.own, Isolation(cap=1, most=1), usage, cause)

    def note_end(self, now: float, usage: RouteUsage, pool: Pool | None, seconds: float) -> None:
        """Records that a request has ended, and has left its pool."""
        usage.note_end(now, seconds)
        isolation, pool = self.find(usage, pool)
        if isolation:
            held = self._held(usage, isolation, pool)
            isolation.note_end(now, held + 1, seconds)
            oldest = now - next(iter(usage.running.values()), now)
            is_quick = usage.quick >= _RECOVERED_AFTER and not usage.is_slow(oldest)
            if has_recovered := is_quick and held < isolation.cap:
                usage.longest = seconds
            if has_recovered or not (isolation.is_of_a_pool or isolation.victim):
                self._lift(now, self._table(pool), isolation)

    def note_wait(
        self, now: float, usage: RouteUsage, arrived: float, queued: float, inside: float
    ) -> None:
        """Steers the caps by how long a request of any other route has waited."""
        if self._is_shadow or self.find(usage, None)[0]:  # in shadow mode a cap helps nobody
            return
        for table in self.own, self.of_server:
            for isolation in list(table.active()):
                is_victim = isolation.victim == usage.key
                waited = (queued if isolation.is_of_a_pool else 0.0) + (
                    inside if is_victim else 0.0
                )
                if arrived > isolation.settled_at and (is_victim or waited > LONG):
                    self._steer(now, table, isolation, waited)

    def note_harm(
        self, now: float, victim: RouteUsage, waited: float, is_inside: bool, is_sure: bool
    ) -> None:
        """Records that a client has left after such a wait, or if `is_sure` any clearer harm."""
        if self.find(victim, None)[0]:
            return
        if not (self._victims_who_left[is_inside].left(now, waited) or is_sure):
            return
        if now < victim.judged_at + _JUDGES_EVERY:  # a flood harms thousands a second
            return
        pool, victim.judged_at = self.active.get(victim), now
        if is_inside:
            self._probe(now, victim, waited)
        elif (blocker := blocker_of_loop(now, waited, self.active)) and blocker is not victim:
            self.isolate(now, blocker, self.workers, victim)
        elif pool:
            sharing = [usage for usage, its_pool in self.active.items() if its_pool is pool]
            for usage in holders_of_pool(now, victim, waited, sharing, pool.holders()):
                self.isolate(now, usage, pool, victim)

    def note_patience(self, waited: float, is_inside: bool) -> None:
        """Records that a client has stayed for its response after such a wait."""
        self._victims_who_left[is_inside].stayed(waited)

    def update(self, now: float) -> None:
        """Lifts the caps that have long stopped nobody."""
        for usage, own_pool in list(self.active.items()):
            isolation, pool = self.find(usage, own_pool)
            if isolation:
                is_unused = now - isolation.hit_at > max(_UNUSED_FOR, 2 * usage.last)
                if is_unused and self._held(usage, isolation, pool) < isolation.slots():
                    self._lift(now, self._table(pool), isolation)
            elif not usage.running and now - usage.seen_at > _ACTIVE_FOR:
                del self.active[usage]

    def _probe(self, now: float, victim: RouteUsage, waited: float) -> None:
        """Lets a suspect run three quarters of what it has been holding, by Little's law."""
        usage, kept_for = suspect(now, victim, self.active) or (None, 0.0)
        if usage and not self.find(usage, None)[0]:
            cap = int(_HELPED * usage.throughput(now, waited) * kept_for)
            new = Isolation(cap=max(1, cap), most=inf, victim=victim.key, victim_wait=waited)
            cause = f"keeps {victim.name} waiting; {describe_latency(usage, 0.0)}"
            self._add(now, self.own, new, usage, cause, ON if self._is_shadow else PROBING)

    def _steer(self, now: float, table: Isolations, isolation: Isolation, waited: float) -> None:
        if (usage := self._by_key.get(isolation.key)) is None:
            return
        pool = self.workers if table is self.of_server else self.active.get(usage)
        if self._held(usage, isolation, pool) > isolation.slots():
            isolation.settled_at = now
        elif waited < LONG:
            if isolation.state == PROBING:
                self._confirm(isolation)
        elif isolation.state == PROBING and waited > _HELPED * isolation.victim_wait:
            usage.cleared_until = now + _CLEARED_FOR
            table.remove(isolation)
        else:
            isolation.fall(now)

    def _held(self, usage: RouteUsage, isolation: Isolation, pool: Pool | None) -> int:
        if pool and isolation.is_of_a_pool:
            return sum(each.key == usage.key for each in pool.holders())
        return len(usage.running)

    def _add(
        self,
        now: float,
        table: Isolations,
        new: Isolation,
        usage: RouteUsage,
        cause: str,
        state: int = ON,
    ) -> None:
        new.state, new.key = PROBING, usage.key
        self._for_connections.discard(usage.key)
        new.since = new.settled_at = new.hit_at = now
        cause = (
            cause if usage.name == usage.route else f"has the path {usage.name!r}, which {cause}"
        )
        new.route = usage.route.encode(errors="replace")[: Isolation.route.size - 1]
        new.cause = cause.encode(errors="replace").replace(b"\0", b"")[: Isolation.cause.size - 1]
        if (isolation := table.add(new)) and state == ON:
            self._confirm(isolation)

    def _confirm(self, isolation: Isolation) -> None:
        isolation.state = ON
        route, cause = (
            each.decode(errors="replace") for each in (isolation.route, isolation.cause)
        )
        self._emit(RouteIsolated(route, isolation.slots(), cause, self._is_shadow))

    def _lift(self, now: float, table: Isolations, isolation: Isolation) -> None:
        if isolation.state == ON:
            route = isolation.route.decode(errors="replace")
            self._emit(IsolationEnded(route, now - isolation.since, self._is_shadow))
        self._for_connections.discard(isolation.key)
        (table if table.find(isolation.key) else self.own).remove(isolation)

    def _table(self, pool: Pool | None) -> Isolations:
        return self.of_server if pool is self.workers else self.own

    def _new_usage(self, name: str) -> RouteUsage:
        usage = RouteUsage(name)
        return self._by_key.setdefault(usage.key, usage)
