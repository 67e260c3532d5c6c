"""The body of a refused request is read and thrown away, after the refusal has been sent.

Closing a connection with unread data resets it, and a proxy then loses the refusal and sends a 502.
"""

from guardrail._core.request import Request

MOST_BYTES, MOST_SECONDS = 64 << 20, 2.0


def has_a_body_to_discard(request: Request) -> bool:
    """Returns False also after `Expect`, as reading would ask the client for its body."""
    has_a_length = request.header("content-length") not in (None, "", "0")
    return bool(has_a_length or request.header("transfer-encoding")) and not request.header(
        "expect"
    )
