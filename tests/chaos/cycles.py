"""Create and kill, over and over: neither the server's memory nor the time of a cycle may creep."""

import time
from statistics import median

import psutil
from e2b import Sandbox

from tests.chaos.client import SDK
from tests.chaos.model import require

# Warming a clone costs ten cycles' worth of CPU, and a pool that grew would look like a leak.
CONFIG = "pool = { warm.enabled = false, low_watermark = 2, high_watermark = 2 }\n"
PARTS = 10
JUDGED_CYCLES_MIN = 500  # Fewer are all warm-up and noise.
BYTES_PER_CYCLE_MAX = 8 << 10  # The latest 10,000 endings are kept, so that the API can give their reasons.
SLOWDOWN_MAX = 1.5


def cycle(rig, count, say):
    processes = [psutil.Process(pid) for pid in (rig.process.pid, *rig.pids("agentenv.storage.daemon"))]
    memory, latency, work, each = [], [], [], max(1, count // PARTS)
    for part in range(PARTS):
        seconds, cpu = [], _cpu_seconds(processes)
        for _ in range(each):
            began = time.perf_counter()
            require(Sandbox.create(**SDK).kill(), "a new sandbox could not be killed")
            seconds.append(time.perf_counter() - began)
        memory.append(sum(process.memory_info().rss for process in processes))
        latency.append(median(seconds))
        work.append((_cpu_seconds(processes) - cpu) / each)
        say(
            f"{(part + 1) * each} cycles: median {latency[-1] * 1000:.0f} ms, {work[-1] * 1000:.1f} ms of CPU and "
            f"{memory[-1] / 2**20:.1f} MiB in the server and the storage daemon"
        )
    if count >= JUDGED_CYCLES_MIN:
        growth = (memory[-1] - memory[1]) / (each * (PARTS - 2))
        require(growth < BYTES_PER_CYCLE_MAX, f"memory grows by {growth:.0f} bytes a cycle")
        for name, series in (("latency", latency), ("CPU time", work)):  # The best of three: others use the host too.
            require(min(series[-3:]) < SLOWDOWN_MAX * min(series[1:4]), f"the {name} of a cycle creeps up")


def _cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)
