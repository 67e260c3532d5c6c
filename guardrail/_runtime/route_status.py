"""What a route publishes of its configuration, for snapshots and for the command."""

from collections.abc import Sequence
from ctypes import Structure, c_bool, c_char, c_double, c_int32, c_uint32
from zlib import crc32

from guardrail._breaker.records import BreakerShape
from guardrail._cap.settings import OwnedCap
from guardrail._core.gate import Gate
from guardrail._routing.overrides import Override
from guardrail._routing.rulebook import ResolvedRules
from guardrail._shared.store import Store
from guardrail._warm_up.gate import WarmUpGate

POLICIES = ("overload", "breaker", "cap", "rate_limit", "cache", "fallback", "deadline", "warm_up")
_MOST_CAPS = 8  # of one route, that snapshots name


class RouteStatus(Structure):
    """The configuration that a route's counts are read against. It has the route's name."""

    _fields_ = [
        ("max_concurrency", c_int32),
        ("cap_is_for_all_servers", c_bool),
        ("caps", c_uint32 * _MOST_CAPS),  # the `cap_number` of each that applies, and then zeros
        ("client_timeout", c_double),  # or 0
        ("warm_up", c_double),  # or 0
        ("warm_up_number", c_uint32),
        ("breaker", BreakerShape),
        ("forced", c_char * 8),  # "open" or "close", by an override
        ("enforced", c_bool * len(POLICIES)),
        ("in_shadow", c_bool * len(POLICIES)),
    ]

    def publish(self, store: Store, route: str) -> None:
        memoryview(store.record(RouteStatus, route)).cast("B")[:] = bytes(self)


def status_of(
    rules: ResolvedRules,
    totals: Sequence[OwnedCap],
    forced: Override | None,
    gates: Sequence[Gate],
    shadow_gates: Sequence[Gate],
) -> RouteStatus:
    """Returns the status of a route with those gates, and those enforced caps on everybody."""
    status = RouteStatus(forced=forced.action.encode() if forced else b"")
    status.client_timeout = (rules.shadow or rules).settings.client_timeout or 0.0
    if tightest := min((each.config for each in totals), key=lambda c: c.limit, default=None):
        status.max_concurrency = tightest.limit
        status.cap_is_for_all_servers = tightest.scope == "cluster"
    numbers = [cap_number(each.owner.key) for each in totals[:_MOST_CAPS]]
    status.caps[: len(numbers)] = numbers
    for own, own_gates, policies in (
        (rules.shadow, shadow_gates, status.in_shadow),
        (rules, gates, status.enforced),
    ):
        names = {gate.policy for gate in own_gates}
        for gate in own_gates:
            if isinstance(gate, WarmUpGate):
                status.warm_up, status.warm_up_number = gate.seconds, gate.number
        if own and own.settings.breaker:  # an override takes its gate away, but not its figures
            status.breaker = BreakerShape.of(own.settings.breaker, is_shadow=own is not rules)
            names.add("breaker")
        policies[:] = [each in names for each in POLICIES]
    for number, policy in enumerate(POLICIES):
        status.in_shadow[number] |= any(gate.policy == f"{policy} in shadow" for gate in gates)
    return status


def cap_number(key: str) -> int:
    return crc32(key.encode(errors="backslashreplace")) or 1
