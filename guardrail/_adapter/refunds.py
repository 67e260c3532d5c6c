"""What a request gets back from its rate limits. A handler that has run has spent from them.

So a spend comes back whole only if no work followed it: a redirect or a preflight was answered
without the handler, or another limit refused first. Otherwise only `count_statuses` gives back.
"""

from collections.abc import Container, Iterator, Sequence

from guardrail._core.permit import Permit
from guardrail._redis.script import Operation

# Most work cannot be seen, but it takes time. This is less than checking a password does.
WORK_TAKES = 0.05


def without_work(
    spent: Sequence[Permit], refused: Permit, worked: Permit | None
) -> Iterator[Permit]:
    """Yields the latest of a request's permits, as far back as no work lies before the refusal.

    `worked` is the latest that is known to have been followed by work.
    """
    following = refused
    for permit in reversed(spent):
        if permit is worked or following.arrived - (permit.started or 0.0) > WORK_TAKES:
            return
        yield (following := permit)


def give_back(
    spent: Sequence[Permit], status: int, whole: Container[Permit]
) -> list[Operation[None]]:
    """Refunds those that come back `whole`, and the rest by status. Returns Redis's parts."""
    return [part for each in spent for part in each.refund(None if each in whole else status)]
