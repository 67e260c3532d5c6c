import gc
import os
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from guardrail import Guard
from guardrail._runtime import forks
from guardrail._runtime.serving import serving
from guardrail._shared.shared import SharedStore
from tests.support.fleet import Fleet
from tests.support.redis_servers import RedisServer
from tests.support.service import ADAPTERS, Service

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# It would also draw constants from whatever has been imported, which varies with the tests' order.
providers._get_local_constants = providers.Constants


@pytest.fixture(autouse=True, scope="session")
def _own_state_folder():
    """Keeps the tests' servers apart from any that the user is running."""
    memory = "/dev/shm" if os.path.isdir("/dev/shm") else None
    with tempfile.TemporaryDirectory(dir=memory) as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("GUARDRAIL_STATE_DIR", folder)
        yield


@pytest.fixture(autouse=True, scope="module")
def _end_background_threads():
    """A guard's thread goes on logging until the guard is collected."""
    yield
    gc.collect()


@pytest.fixture(autouse=True)
def _no_polls_after_the_test():
    """A guard polls until it is collected, and its Redis's port may by then be somebody else's."""

    yield
    serving._with_redis = None
    for runtime in list(forks._objects):
        if redis := getattr(runtime, "redis", None):
            redis.store.connection.close()
            redis._poll_at, redis.store.announce = time.monotonic() + 86_400, bool
            redis.store.send_what_is_due = bool


@pytest.fixture(params=ADAPTERS)
def guarded(request):
    """Builds a `Service` from `Guard`'s arguments, once for each adapter."""
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(closing(Service(request.param, **options)))


@pytest.fixture
def own_log(caplog):
    """The log, without the lines of any earlier test's background thread."""

    def is_own(record):
        return record.threadName != "guardrail"

    caplog.handler.addFilter(is_own)
    yield caplog
    caplog.handler.removeFilter(is_own)


# State that workers share.


@pytest.fixture
def state_dir(monkeypatch):
    """An empty one for this test, so that it can count its files and damage them."""
    with tempfile.TemporaryDirectory(dir=os.environ["GUARDRAIL_STATE_DIR"]) as folder:
        monkeypatch.setenv("GUARDRAIL_STATE_DIR", folder)
        yield Path(folder)


@pytest.fixture
def root(state_dir):
    return state_dir / f"guardrail-{os.geteuid()}"


@pytest.fixture
def join(state_dir):
    """Each store that it returns acts as a worker, and closing one acts as its death."""
    with ExitStack() as stack:

        def join(identity="shop", run_id="run", supervisor=0):
            return stack.enter_context(closing(SharedStore.join(identity, run_id, supervisor)))

        yield join


# State that hosts share.


@pytest.fixture(scope="session")
def redis_server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def host():
    """Builds a `Service` on the real clock."""
    with ExitStack() as stack:

        def build(adapter="wsgi", **options):
            service = Service(adapter, guard=Guard(adaptive=False, **options))
            return stack.enter_context(closing(service))

        yield build


@pytest.fixture(params=["process", "workers", "redis"], scope="session")
def new_fleet(request):
    url = request.getfixturevalue("redis_server").url if request.param == "redis" else None
    return lambda **options: Fleet(request.param, url, options)


@pytest.fixture
def fleet(new_fleet):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(new_fleet(**options))
