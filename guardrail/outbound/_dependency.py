"""`Dependency`: something that this service calls, and must be able to do without."""

import weakref
from collections.abc import Awaitable, Callable, Coroutine
from typing import (
    TYPE_CHECKING,
    Any,
    Literal,
    ParamSpec,
    Protocol,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from guardrail._config.errors import ConfigError
from guardrail._config.signatures import takes
from guardrail._config.values import DurationLike
from guardrail._runtime.clearing import dependencies
from guardrail._runtime.snapshots import take_snapshot
from guardrail.outbound._binding import Binding
from guardrail.outbound._block import GuardedBlock
from guardrail.outbound._fallbacks import Fallbacks
from guardrail.outbound._settings import DependencySettings, Protection
from guardrail.outbound._wrapping import wrap
from guardrail.snapshot import RouteSnapshot

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
Async = Coroutine[Any, Any, T]


class Options(TypedDict, total=False):
    """What `protect` takes beside a fallback, for type checkers."""

    last_good: DurationLike | None
    last_good_size: int
    coalesce: bool
    key: Callable[..., object] | None
    timeout: DurationLike | None


class WithFallback(Protocol[R_co]):
    """A decorator, after which a function may also return what its fallback does."""

    @overload
    def __call__(self, function: Callable[P, Async[T]], /) -> Callable[P, Async[T | R_co]]: ...
    @overload
    def __call__(self, function: Callable[P, T], /) -> Callable[P, T | R_co]: ...


class Dependency:
    """Makes calls to a failing or slow dependency fail fast, with `Refused`.

        payments = Dependency("payments", max_concurrency=10, timeout="2s")

        @payments.protect
        async def charge(order): ...

    The breaker is on unless `breaker=False`. Inside a guarded server, all workers share the state.
    """

    @takes(DependencySettings)
    def __init__(self, name: str, **options: Any) -> None:
        settings = DependencySettings.read({"name": name, **options})
        self.name = settings.name
        self._binding = Binding(settings)  # the HTTP transports reach it; users do not
        self._fallbacks = weakref.WeakSet[Fallbacks]()
        dependencies.add(self)

    def __repr__(self) -> str:
        return f"Dependency({self.name!r})"

    if not TYPE_CHECKING:  # so that a type checker finds the mistake too

        def __call__(self, *_args, **_kwargs):
            raise ConfigError(f"{self!r} is not a decorator; write @dependency.protect")

    @overload
    def protect(
        self, function: F, /, *, fallback: None = None, **options: Unpack[Options]
    ) -> F: ...
    @overload
    def protect(
        self,
        function: Callable[P, Async[T]],
        /,
        *,
        fallback: Callable[..., Awaitable[R]],
        **options: Unpack[Options],
    ) -> Callable[P, Async[T | R]]: ...
    @overload
    def protect(
        self,
        function: Callable[P, Async[T]],
        /,
        *,
        fallback: Callable[..., R],
        **options: Unpack[Options],
    ) -> Callable[P, Async[T | R]]: ...
    @overload
    def protect(
        self,
        function: Callable[P, T],
        /,
        *,
        fallback: Callable[..., R],
        **options: Unpack[Options],
    ) -> Callable[P, T | R]: ...
    @overload
    def protect(
        self, /, *, fallback: None = None, **options: Unpack[Options]
    ) -> Callable[[F], F]: ...
    @overload
    def protect(
        self, /, *, fallback: Callable[..., Awaitable[R]], **options: Unpack[Options]
    ) -> WithFallback[R]: ...
    @overload
    def protect(
        self, /, *, fallback: Callable[..., R], **options: Unpack[Options]
    ) -> WithFallback[R]: ...
    def protect(self, function: Any = None, /, **options: Any) -> Any:
        """Decorates a function, a method or a generator, plain or async.

        When a call fails or is refused, `last_good="5m"` returns what the same arguments last
        gave, if it is no older than that. Otherwise `fallback` is called with them. `timeout`
        replaces the dependency's own.

        With `coalesce=True`, equal calls in flight share one result. `key` gets the arguments, and
        returns what makes calls equal, for `last_good` too.
        """
        if options.get("timeout") is None:
            options["timeout"] = self._binding.settings.timeout
        protection = Protection.read(options)

        def decorate(function: Any) -> Any:
            self._fallbacks.add(fallbacks := Fallbacks(self._binding, protection))
            return wrap(function, self._binding, protection, fallbacks)

        return decorate if function is None else decorate(function)

    def guarded(self, *, timeout: DurationLike | Literal[False] | None = None) -> GuardedBlock:
        """Counts a `with` or `async with` block as one call. A block is never retried."""
        if timeout is None:
            return GuardedBlock(self._binding, self._binding.settings.timeout, may_cancel=True)
        seconds = Protection.read({"timeout": timeout}).timeout
        return GuardedBlock(self._binding, seconds, may_cancel=bool(seconds))

    def snapshot(self) -> RouteSnapshot:
        """Returns its live figures, which stand under "dependency:NAME" in a guard's snapshot."""
        self._binding.bound()
        runtime = self._binding.runtime()
        runtime.binder.before_snapshot()
        return take_snapshot(runtime.store, runtime.clock()).routes[self._binding.key]

    def reset(self) -> None:
        """Closes the breaker, refills the retry budget and forgets last good values: for tests."""
        self._binding.reset()
        for fallbacks in list(self._fallbacks):
            fallbacks.clear()
