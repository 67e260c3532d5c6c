"""What servers share through Redis: rate limits, and overrides that are meant for all of them."""

from guardrail.cluster._broadcasts import broadcast

__all__ = ["broadcast"]
