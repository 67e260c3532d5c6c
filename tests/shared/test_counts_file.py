"""Counts that outlive a restart: their file, its format, and its removal."""

import gzip
import time
from pathlib import Path

import pytest

from guardrail import Guard, RateLimit
from guardrail._shared import counts_file
from tests.support.service import Service

STORED = Path(__file__).with_name("counts_v1.gz")
NOW = 1_800_000_000.0


@pytest.fixture
def start(join, monkeypatch):
    """Starts a server at a Unix time. Each has a clock that began at another moment."""
    stores = []

    def start(unix_time, rate="3/day", **options):
        for store in stores:
            store.close()
        now = [1000.0 * (1 + len(stores))]
        monkeypatch.setattr("guardrail._shared.shared.time", _Time(unix_time, now[0]))
        monkeypatch.setattr(counts_file, "time", _Time(unix_time, now[0]))
        guard = Guard(rate_limit=RateLimit(rate, per="client"), adaptive=False, **options)
        stores.append(join(run_id=f"run {len(stores)}"))
        guard._runtime.clock = lambda: now[0]
        guard._runtime.use(stores[-1], None)
        return Service("wsgi", guard=guard)

    return start


class _Time:
    def __init__(self, unix_time, monotonic):
        self.time = lambda: unix_time
        began = time.monotonic()
        self.monotonic = lambda: monotonic + time.monotonic() - began


def files(root):
    return list(root.glob("counts-v1-*"))


def clients(count):
    return [f"10.0.0.{number}" for number in range(count)]


def spend_over_three_restarts(start):
    for hours in 0, 2, 4:
        service = start(NOW + 3600 * hours)
        assert {service.call(client=each).status for each in clients(100)} == {200}


def test_counts_go_on_from_where_they_were_and_expire_on_time(start):
    spend_over_three_restarts(start)
    service = start(NOW + 3600 * 23, rate_table_size=64)
    assert {round(service.call(client=each).retry_after, -1) for each in clients(100)} == {3600}
    service = start(NOW + 3600 * 25)
    assert [service.call(client="10.0.0.7").status for _ in range(2)] == [200, 429]


def test_a_file_of_the_first_format_is_read(start, root):
    """It was written by `spend_over_three_restarts`."""
    service, path = start(NOW + 3600 * 25), root / "counts-v1-277d7f0aec94f2ac4223415dbc8d0f17"
    path.write_bytes(gzip.decompress(STORED.read_bytes()))
    path.chmod(0o600)
    for each in clients(100):
        assert [service.call(client=each).status for _ in range(2)] == [200, 429]


def test_the_file_is_removed_once_its_counts_have_expired_and_nobody_uses_it(start, root):
    service = start(NOW)
    service.call()
    counts_file.time.time = lambda: NOW + 10**6
    counts_file.remove_expired()
    assert len(files(root)) == 1
    start(NOW + 86_000)
    assert len(files(root)) == 1
    start(NOW + 87_000)
    assert files(root) == []


def test_shorter_periods_leave_no_file(start, root):
    assert start(NOW, rate="3/59 minutes").call().status == 200
    assert files(root) == []


@pytest.mark.parametrize("keep", [0, 20, 100, 3000])
def test_a_file_that_was_cut_short_between_runs_does_no_harm(start, root, keep):
    spend_over_three_restarts(start)
    service = start(NOW + 3600 * 5)
    [path] = files(root)
    path.write_bytes(path.read_bytes()[:keep])
    assert [service.call(client="192.0.2.9").status for _ in range(4)] == [200, 200, 200, 429]


def test_a_file_that_cannot_be_opened_is_reported_and_the_limit_still_holds(start, monkeypatch):
    def no_space(*arguments, **named):
        raise OSError("No space left on device")

    service = start(NOW)
    with monkeypatch.context() as patch:
        patch.setattr(counts_file, "reserve", no_space)
        assert [service.call().status for _ in range(4)] == [200, 200, 200, 429]
    store = service.guard._runtime.store
    assert "No space" in str(store.trouble)
    store.share_private_records()
    assert store.trouble is None
