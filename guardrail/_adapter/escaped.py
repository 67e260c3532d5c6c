"""The answer to a request whose handler let a `Refused` escape, for frameworks that catch it."""

from guardrail._admission.marks import calls_of
from guardrail._admission.permit import Permit
from guardrail._admission.refusal import Reply, passed_on, refused_in, reply_for
from guardrail._state.counters import REASONS


def answer_for(request: object, method: str, error: BaseException) -> Reply | None:
    """None unless the error is a refusal. No guard of the request will count it as a failure."""
    if (refused := refused_in(error)) is None:
        return None
    refusal = None
    for call in calls_of(request):  # the innermost comes last, and its fallback wins
        if isinstance(call, Permit):
            refusal = call.pass_on(refused)
    if refusal is None:
        refusal = passed_on(refused, [reply_for(each, method) for each in range(len(REASONS))])
    # No CORS headers: this answer goes out through the app's own CORS layer.
    return refusal.reply
