"""The original AgentENV's snapshot cases under their own names, with nothing pooled or frozen."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from e2b import Sandbox, Template

from benches.main_job import NOTHING_READY
from benches.repository import stop_ms
from benches.timing import Samples
from tests.building import on_base
from tests.prepared import ROOT
from tests.running_server import running_server

AT_ONCE = 50
LARGE_ROUNDS_MAX = 3
LARGE_MIB = 1536
STOP, DURABLE = "The guest's stop", "Until durable"
# The template's memory, and what its guest does first.
CREATIONS = {
    "snapshot_creation": (128, "true"),
    "snapshot_creation_1gdisk": (128, "dd if=/dev/zero of=big bs=1M count=1024 oflag=direct conv=fsync status=none"),
    "snapshot_creation_1gmem": (
        LARGE_MIB,
        "sudo mount -o remount,size=1100m /dev/shm; head -c 1G /dev/zero > /dev/shm/big",
    ),
}


def started(mib, script):
    sandbox = Sandbox.create(f"bench-{mib}", timeout=3600)
    sandbox.commands.run(script, timeout=900)
    return sandbox


def creations(server, samples, rounds):
    for case, (mib, script) in CREATIONS.items():
        for _ in range(rounds if script == "true" else min(rounds, LARGE_ROUNDS_MAX)):
            with started(mib, script) as sandbox, samples.timing((case, DURABLE)):
                sandbox.pause()
        for _ in range(min(rounds, LARGE_ROUNDS_MAX)):
            with started(mib, script) as sandbox:
                samples[case, STOP].append(stop_ms(server, sandbox))


def resume(sandbox):
    """Until its agent has answered."""
    began = time.perf_counter()
    assert sandbox.connect(request_timeout=600).files.exists("/", request_timeout=600)
    return (time.perf_counter() - began) * 1000


def resumes(server, samples, rounds):
    def timed(case, count):
        for _ in range(count):
            sandbox.pause()
            time.sleep(0.15)
            samples[case].append(resume(sandbox))

    with started(128, "true") as sandbox:
        timed("snapshot_resume_cold", rounds)
        with started(128, "true"):
            timed("snapshot_resume", rounds)
        crowd = [each for _ in range(AT_ONCE // 10) for each in sandbox.fork(count=10, timeout=3600)]
    with ThreadPoolExecutor(AT_ONCE) as threads:
        list(threads.map(lambda each: each.pause(request_timeout=600), crowd))
        samples["concurrent_resume"] = list(threads.map(resume, crowd))
    server.kill_sandboxes()


def build(mib):
    Template.build(on_base(ROOT), f"bench-{mib}", cpu_count=1, memory_mb=mib)


def measure(rounds):
    samples = Samples()
    with running_server(NOTHING_READY) as server:
        for mib in (128, LARGE_MIB):
            build(mib)
        resumes(server, samples, rounds)
        creations(server, samples, rounds)
    times = samples.summary()
    rows = [[f"`{case}`", *(times.pop((case, each))["median"] for each in (STOP, DURABLE))] for case in CREATIONS]
    caption = "Medians in milliseconds: what a polling program in the guest sees of a snapshot, and a pause's time."
    figures = {"concurrent_resume: mean, ms": statistics.mean(samples["concurrent_resume"])}
    return {"tables": {caption: [["Case", STOP, DURABLE], *rows]}, "times": times, "figures": figures}
