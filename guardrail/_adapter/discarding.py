"""The body of a refused request is read and thrown away, after the refusal has been sent.

Closing a connection with unread data resets it, and a proxy then loses the refusal and sends a 502.
On HTTP/2, hypercorn ends the whole connection if data comes for a request that it has answered.
"""

from guardrail._clients.descriptors import is_multiplexed
from guardrail._core.request import SAFE_METHODS, Request

MOST_BYTES, MOST_SECONDS = 64 << 20, 2.0


def has_a_body_to_discard(request: Request) -> bool:
    """Returns False also after `Expect`, as reading would ask the client for its body."""
    has_a_length = request.header("content-length") not in (None, "", "0")
    may_stream = request.header("transfer-encoding") or (
        request.method not in SAFE_METHODS and is_multiplexed(request.raw)  # no header tells there
    )
    return bool(has_a_length or may_stream) and not request.header("expect")
