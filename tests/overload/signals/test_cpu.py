import os
import sys

import pytest

from guardrail._core.queue import LEVELS
from guardrail._overload.signals.cpu import CpuMeter
from guardrail._overload.watermark import Watermark
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CPU use is read from /proc")


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def cgroup_v2(seconds):
    return {
        "proc/self/cgroup": "0::/pod/app\n",
        "sys/fs/cgroup/pod/app/cpu.max": "max 100000\n",
        "sys/fs/cgroup/pod/app/cpu.stat": "usage_usec 0\n",
        "sys/fs/cgroup/pod/cpu.max": "50000 100000\n",
        "sys/fs/cgroup/pod/cpu.stat": f"usage_usec {round(seconds * 1e6)}\nuser_usec 1\n",
    }


def cgroup_v1(seconds):
    return {
        "proc/self/cgroup": "5:memory:/docker/1\n4:cpu,cpuacct:/docker/1\n",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000\n",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/cpuacct/cpuacct.usage": f"{round(seconds * 1e9)}\n",
    }


def no_quota(seconds):
    busy, idle = round(seconds * 200), round(seconds * 50)
    cores = "".join(f"cpu{n} {busy} 0 0 {idle} 0 0 0 0 0 0\n" for n in os.sched_getaffinity(0))
    return {"proc/self/cgroup": "0::/\n", "proc/stat": f"cpu 1 1 1 1 1 1 1 1\n{cores}ctxt 5\n"}


@pytest.mark.parametrize("system", [cgroup_v2, cgroup_v1, no_quota])
def test_use_is_a_share_of_the_allowance(system, tmp_path):
    meter = CpuMeter(tmp_path)
    write(tmp_path, system(10))
    assert meter.sample(100) is None
    write(tmp_path, system(10.4))
    assert meter.sample(101) == pytest.approx(0.8)


def admitted(watermark, priority="normal"):
    return sum(not watermark.refuses(LEVELS[priority]) for _ in range(1000)) / 1000


def test_the_admitted_share_falls_quickly_and_rises_gently():
    watermark = Watermark()
    for _ in range(4):
        watermark.sample(1.0, 0.9)
    low = admitted(watermark)
    assert low < 0.35
    assert (admitted(watermark, "low"), admitted(watermark, "high")) == (0, 1)
    for _ in range(4):
        watermark.sample(0.5, 0.9)
    assert low < admitted(watermark) < low + 0.15


def test_cpu_settles_about_the_watermark():
    watermark, used = Watermark(), []
    for _ in range(400):
        used.append(min(1.0, 0.2 + 2.0 * watermark.share))
        watermark.sample(used[-1], 0.8)
    assert 0.7 < sum(used[100:]) / 300 < 0.8


def test_a_guard_refuses_while_the_real_cpu_is_above_its_watermark(guarded):
    service = guarded(max_cpu=0.001)

    def refused_while_busy():
        sum(range(300_000))
        return service.call().reason == "overload"

    eventually(refused_while_busy, seconds=30)
    assert service.call("/healthz").status == 200
