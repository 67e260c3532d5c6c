"""The response to a request whose handler let a dependency's `Refused` escape."""

from guardrail._admission.marks import permits_of
from guardrail._admission.permit import Permit
from guardrail._admission.refusal import Refusal, Response, passed_on, refused_in, responses_for
from guardrail._state.counters import IGNORED


def pass_on(error: BaseException, permit: Permit) -> Refusal | None:
    """If the error is a refusal, it is no failure of this route's, and the client is told of it.

    Returns None for any other error, and once the response has started.
    """
    if (refused := refused_in(error)) is None:
        return None
    has_started = permit.outcome is not None
    permit.mark(IGNORED)
    permit.record(IGNORED)
    return None if has_started else passed_on(refused, permit.route.responses)


def response_to(error: BaseException, request: object, method: str) -> Response | None:
    """The same for frameworks that catch errors inside the guard. None unless it is a refusal."""
    if (refused := refused_in(error)) is None:
        return None
    refusal = None
    for permit in permits_of(request):  # the innermost comes last, and its fallback wins
        refusal = pass_on(refused, permit)
    # No CORS headers: this response goes out through the app's own CORS layer.
    return (refusal or passed_on(refused, responses_for(method))).response
