"""Takes permits through real routes, with no adapter."""

from guardrail._core.permit import Permit
from guardrail._core.request import Request
from guardrail._core.waits import Pause, Wait
from guardrail._routing.tables import RouteTable


class From(Request):
    """A request from that address."""

    has_client = True

    def __init__(self, address):
        self.address = address

    def peer(self):
        return self.address


def permit_for(guard, path="/", request=None):
    route = guard._runtime.app(RouteTable()).router.find("GET", path)
    return Permit(route, request or Request())


def admit(permit):
    """Returns None, a refusal or a pause. Any other wait is taken."""
    while isinstance(step := permit.admit(), Wait) and not isinstance(step, Pause):
        step.block()
    return step
