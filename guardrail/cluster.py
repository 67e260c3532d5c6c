"""What servers share through Redis: rate limits, and overrides that are meant for all of them."""

from guardrail._runtime.broadcast_log import broadcast

__all__ = ["broadcast"]
