"""`watch(engine)`, which keeps one slow route from taking all of SQLAlchemy's connections."""

from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

from sqlalchemy import Engine, event, exc
from sqlalchemy.pool import ConnectionPoolEntry, PoolProxiedConnection, QueuePool
from sqlalchemy.util import await_only

from guardrail._adapter.exchange import current
from guardrail._config.fallback import Fallback
from guardrail._core.counters import ISOLATED, OVERLOAD
from guardrail._core.gate import Gate
from guardrail._core.permit import Permit
from guardrail._core.refusal import LimitRefused, soon
from guardrail._introspection import is_on_an_event_loop
from guardrail._isolation.checkouts import Checkouts, NoConnection
from guardrail._isolation.connections import Checkout
from guardrail._isolation.gate import IsolationGate
from guardrail._runtime.forks import watch_forks
from guardrail._shadow.gate import ShadowGate

__all__ = ["watch"]

_CHECKOUT = "guardrail.checkout"  # its key in a connection's `record_info`


def watch(engine: Any) -> None:
    """Makes the pool of an `Engine` or an `AsyncEngine` known to every guard in this process.

    A route whose queries hang then leaves a quarter of the connections to the others. A request
    that gets no connection raises SQLAlchemy's `TimeoutError`, which becomes a 503 if it escapes.
    It does nothing for a pool that has no bound, or that it already watches.
    """
    engine = getattr(engine, "sync_engine", engine)
    if not isinstance(engine, Engine):
        raise TypeError(
            f"watch() takes an Engine or an AsyncEngine, not {type(engine).__name__}; "
            "pass what create_engine() returned, or db.engine with Flask-SQLAlchemy"
        )
    # `execution_options` gives a copy, which would not hear when the original is disposed of.
    while (original := getattr(engine, "_proxied", None)) is not None:
        engine = original
    if not event.contains(engine, "engine_disposed", _watch_pool):
        event.listen(engine, "engine_disposed", _watch_pool)
    _watch_pool(engine)


def _watch_pool(engine: Engine) -> None:
    pool = engine.pool
    if not isinstance(pool, QueuePool) or isinstance(pool.connect, _WatchedConnect):
        return
    overflow = pool._max_overflow  # nothing public gives it
    if overflow < 0 or not pool.size():
        return
    # No event comes before a checkout's wait, or tells of its time-out.
    checkouts = Checkouts(pool.size() + overflow, pool.timeout())
    watch_forks(checkouts)
    pool.connect = _WatchedConnect(pool.connect, checkouts, engine.dialect.is_async)  # type: ignore[method-assign]
    for name in "checkin", "detach":
        if _give_back not in getattr(pool.dispatch, name):  # a new pool inherits its listeners
            event.listen(pool, name, _give_back)


def _give_back(connection: object, entry: ConnectionPoolEntry) -> None:
    if entry.record_info and (found := entry.record_info.pop(_CHECKOUT, None)):
        checkouts, checkout = found
        checkouts.give_back(checkout)


class PoolTimeout(exc.TimeoutError, LimitRefused):  # type: ignore[misc]
    """A request got no connection. SQLAlchemy's class is first, so its error handlers win."""

    def __init__(self, message: str, reason: int, fallback: Fallback | None) -> None:
        LimitRefused.__init__(self, reason, soon(), "", fallback)
        # Both bases have a `code`, and here it must be the refusal's.
        self.args, self.code = (message,), reason  # type: ignore[assignment]

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return exc.TimeoutError, self.args


class _WatchedConnect:
    """Stands in for one pool's `connect`."""

    def __init__(
        self, connect: Callable[[], PoolProxiedConnection], checkouts: Checkouts, is_async: bool
    ) -> None:
        self._connect, self._checkouts, self._is_async = connect, checkouts, is_async

    def __call__(self) -> PoolProxiedConnection:
        exchange = current.get()
        if exchange is None or exchange.permit.is_released or exchange.permit.is_complete:
            return self._check_out(Checkout())
        permit, checkout = exchange.permit, Checkout()
        gates, fallback = permit.route.whole.gates, permit.route.options.fallback
        gate = _isolation_among(gates)
        on_trial = (_isolation_among(x.route.gates) for x in gates if isinstance(x, ShadowGate))
        shadow = None if gate else next(on_trial, None)
        try:
            self._wait(checkout, permit, gate or shadow, is_shadow=shadow is not None)
            return self._check_out(checkout)
        except NoConnection as refused:
            why = "its route is isolated" if refused.reason == ISOLATED else "the pool timed out"
            message = f"QueuePool limit reached; this request got no connection, as {why}"
            raise PoolTimeout(message, refused.reason, fallback) from None
        except exc.TimeoutError as error:
            if shadow:
                raise
            raise PoolTimeout(str(error), OVERLOAD, fallback) from error

    def _wait(
        self, checkout: Checkout, permit: Permit, gate: IsolationGate | None, is_shadow: bool
    ) -> None:
        # Blocking an event loop would also stop the requests that are to return a connection.
        may_wait = not is_shadow and (self._is_async or not is_on_an_event_loop())
        with closing(self._checkouts.waits(checkout, permit, gate, may_wait)) as pauses:
            for pause in pauses:
                if self._is_async:
                    await_only(pause.wait())
                else:
                    pause.block()

    def _check_out(self, checkout: Checkout) -> PoolProxiedConnection:
        try:
            connection = self._connect()
        except BaseException:
            self._checkouts.give_back(checkout, was_used=False)
            raise
        if (info := connection.record_info) is not None:
            self._checkouts.note_connected(checkout)
            info[_CHECKOUT] = self._checkouts, checkout
        return connection


def _isolation_among(gates: Iterable[Gate]) -> IsolationGate | None:
    return next((each for each in gates if isinstance(each, IsolationGate)), None)
