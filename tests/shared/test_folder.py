"""Whose files they are, and when they come and go."""

import os
import stat
import subprocess
import sys

import pytest

from guardrail._breaker.circuit import CircuitRecord
from guardrail._shared.file import Damaged
from guardrail._shared.folder import LAYOUT
from guardrail._shared.shared import SharedStore


def state(store):
    return store.record(CircuitRecord, "/a")


def test_records_are_found_by_name_whatever_the_order(join):
    old, new = join(), join()
    old.record(CircuitRecord, "/first").generation = 1
    new.record(CircuitRecord, "/second").generation = 2
    assert new.record(CircuitRecord, "/first").generation == 1
    assert old.record(CircuitRecord, "/second").generation == 2


@pytest.mark.parametrize(("run_id", "kept"), [("run", 7), ("the next run", 0)])
def test_counts_outlive_every_worker_of_a_run_but_not_the_run(join, run_id, kept):
    first = join(supervisor=os.getpid())
    state(first).generation = 7
    first.close()
    join("another server")  # which sweeps
    assert state(join(run_id=run_id)).generation == kept


def test_a_new_master_carries_on_while_the_old_ones_workers_drain(join):
    state(join(run_id="old")).generation = 7
    assert state(join(run_id="new")).generation == 7


def test_the_files_of_ended_servers_go_when_the_next_starts(join, root):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as master:
        for number in range(3):
            join(f"ended-{number}", supervisor=master.pid).close()
        assert len(list(root.iterdir())) == 3
        master.communicate(b"\n")
    join("running")
    join("next")
    assert sorted(path.name[3:] for path in root.iterdir()) == ["next", "running"]


@pytest.mark.skipif(sys.platform != "linux", reason="start times are read from /proc")
def test_a_process_that_has_a_dead_masters_id_does_not_keep_its_files(join, root):
    join("ended", supervisor=os.getpid()).close()
    (marker,) = root.glob("*/supervisor-*")
    marker.rename(marker.with_name(f"supervisor-{os.getpid()}-1"))
    join("next")
    assert len(list(root.iterdir())) == 1


def test_recycled_workers_reuse_rows_files_and_descriptors(join, root):
    join()
    before = len(os.listdir("/dev/fd"))
    for _ in range(300):
        SharedStore.join("shop", "run", 0).close()
    assert len(list(root.glob("*/*"))) == 5
    assert len(os.listdir("/dev/fd")) <= before


def test_nothing_is_open_to_other_users_whatever_the_umask(join, root):
    before = os.umask(0)
    try:
        join(supervisor=os.getpid())
    finally:
        os.umask(before)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (root, *root.rglob("*"))}
    assert modes == {0o700, 0o600}


@pytest.mark.parametrize("level", ["root", "server"])
@pytest.mark.parametrize("plant", ["open", "foreign", "symlink", "file"])
def test_a_planted_folder_is_refused_and_left_untouched(join, root, tmp_path, level, plant):
    path, target = root, tmp_path / "target"
    target.mkdir(0o700)
    if level == "server":
        root.mkdir(0o700)
        path = root / f"{LAYOUT}-shop"
    if plant == "symlink":
        path.symlink_to(target)
    elif plant == "file":
        path.touch(0o600)
    else:
        (target := path).mkdir(0o700)
        if plant == "open":
            path.chmod(0o755)
        elif os.geteuid():
            pytest.skip("only root can make a folder of another user's")
        else:
            os.chown(path, 12345, 12345)
    with pytest.raises(OSError, match=path.name):
        join()
    assert not list(target.iterdir())


def test_links_are_never_followed_to_write_or_to_sweep(join, root, tmp_path):
    (folder := tmp_path / "precious").mkdir(0o700)
    (file := folder / "file").write_text("precious")
    root.mkdir(0o700)
    (root / f"{LAYOUT}-link").symlink_to(folder)
    (root / f"{LAYOUT}-shop").mkdir(0o700)
    (root / f"{LAYOUT}-shop" / "state").symlink_to(file)
    (root / f"{LAYOUT}-shop" / "worker-junk").touch()
    state(join()).generation = 1
    assert file.read_text() == "precious"


@pytest.mark.parametrize("content", [b"", b"junk", b"\xff" * 100_000], ids=len)
def test_a_damaged_file_that_no_worker_holds_is_replaced(join, root, content):
    join(supervisor=os.getpid()).close()
    (root / f"{LAYOUT}-shop" / "state").write_bytes(content)
    state(join()).generation = 7
    assert state(join()).generation == 7


def test_one_workers_finding_of_a_damaged_name_is_every_workers(join, root):
    finder, other = join(), join()
    state(other)
    with open(root / f"{LAYOUT}-shop" / "state", "r+b") as file:
        file.seek(file.read().rindex(b"/a"))
        file.write(b"/b")
    state(finder)
    with pytest.raises(Damaged):
        other.check()
