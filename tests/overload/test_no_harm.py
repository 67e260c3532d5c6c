"""Searches for traffic that the bare app serves in time, and the guarded one does not."""

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.overload.simulation import PLACES, Traffic, lognormal, simulate, steps, users

_HALF_THE_DEFAULT_TIMEOUT = 5.0


@st.composite
def workloads(draw):
    """Servers that can do 40 requests a second in all, and two kinds of traffic for them."""
    servers, sigma = draw(st.sampled_from([1, 4, 32])), draw(st.floats(0, 1))
    phase = st.tuples(st.integers(0, 44), st.floats(0.5, 8)) | st.tuples(
        st.integers(45, 400), st.floats(0.05, 1.5)
    )
    work = lognormal(servers / 40, sigma)
    open_loop = Traffic(steps(*draw(st.lists(phase, max_size=5))), work, clients=5)
    crowd = users(draw(st.integers(1, 150)), draw(st.floats(0, 5)), draw(st.floats(0, 10)))
    return servers, open_loop, Traffic(crowd, work, "loop", repeats_until=draw(st.floats(0, 20)))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.sampled_from(PLACES), workloads(), st.sampled_from([2, 4, 30]), st.integers(0, 99))
def test_all_is_served_in_time_that_the_bare_app_serves_in_time(where, workload, timeout, seed):
    bare = simulate(where, *workload, seed=seed, timeout=timeout, adaptive=False)
    assume(bare.latency(0, 99, quantile=0.99999) < min(timeout, _HALF_THE_DEFAULT_TIMEOUT))
    assert simulate(where, *workload, seed=seed, timeout=timeout).served() == 1
