import os

import anyio
import pytest

from guardrail._runtime.serving import serving


@pytest.fixture(autouse=True)
def _no_server_in_this_process(monkeypatch):
    """Another test may have run one, and its guard would keep every dependency."""
    monkeypatch.setattr(serving, "_runtime", None)
    monkeypatch.setattr(serving, "on_a_server", False)


@pytest.fixture(autouse=True)
def _no_proxies(monkeypatch):
    for name in [each for each in os.environ if each.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(params=["plain", "thread", "asyncio", "trio"])
def style(request):
    return Style(request.param)


class Style:
    """Lets one scenario drive every way of calling."""

    def __init__(self, name):
        self.name = name
        self.options = {"isolation": "thread"} if name == "thread" else {}

    def protect(self, dependency, function, **options):
        """Takes and returns a plain function."""
        if self.name in ("plain", "thread"):
            return dependency.protect(function, **options)

        @dependency.protect(**options)
        async def protected(*args, **kwargs):
            return function(*args, **kwargs)

        return lambda *a, **k: anyio.run(lambda: protected(*a, **k), backend=self.name)
