"""Keeps an httpx client's own settings, above all its proxies, when its transport is guarded.

Given `transport=`, httpx drops the environment's proxies, `verify` and `limits`. Given `proxy=` as
well, it sends nothing through that transport. It has no hook for either, and never shows a
transport its client, so the clients' constructors are wrapped. Other clients are built as before.
"""

from functools import cache, wraps
from typing import Any


class Wrapper:
    """A transport that leaves the sending to another."""

    has_own_transport: bool  # the user has chosen that other one

    def around(self, transport: Any) -> Any:
        """Returns a copy of itself that sends through `transport`."""
        raise NotImplementedError


@cache
def adapt(client_class: Any) -> None:
    """Makes clients of that class put a `Wrapper` around each transport that they build."""
    if not isinstance(client_class, type):  # a test has replaced it
        return
    build: Any = client_class.__init__  # type: ignore[misc]

    @wraps(build)
    def __init__(client: Any, *args: Any, **options: Any) -> None:
        wrapper = options.get("transport")
        if not isinstance(wrapper, Wrapper):
            build(client, *args, **options)
            return
        if wrapper.has_own_transport:
            build(client, *args, **options)
        else:
            build(client, *args, **options | {"transport": None})
            client._transport = wrapper.around(client._transport)
        left_alone = [None, *(options.get("mounts") or {}).values()]
        for pattern, transport in client._mounts.items():
            if transport not in left_alone:
                client._mounts[pattern] = wrapper.around(transport)

    client_class.__init__ = __init__  # type: ignore[misc]
