"""A snapshot after a large write, and first starts from S3."""

import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from e2b import Sandbox

from agentenv.storage import cache
from agentenv.storage.repository import Address
from benches.targets import at_most, under
from benches.timing import Samples
from tests.prepared import CACHE
from tests.remote_layers import running_front
from tests.running_server import eventually, running_server
from tests.s3 import download as download
from tests.s3 import running_s3
from tests.shared_repository import at, empty_caches, node, on_s3, peers, seeded_bucket

LARGE_ROUNDS_MAX = 3  # For the cases that move gigabytes in each round.
LONG_SECONDS = 3600
PIECE_MIB = 8
S3_LATENCY_SECONDS = 0.02  # Added where that is said. On loopback a miss costs next to nothing.
WORK = "dd if=large iflag=direct bs=128K count=64 skip=64 status=none | cksum; git --version; python3 -c 'import json'"

# The agent sets the clock at each thaw, so the longest step of it is how long the guest stood still.
WATCH = """python3 -c '
import os, time
last, longest = time.time(), 0
print(flush=True)
while not os.path.exists("/dev/shm/stop"):
    time.sleep(0.002)
    now = time.time()
    last, longest = now, max(longest, now - last)
os.remove("/dev/shm/stop")
print(longest * 1000)'"""


def progress(text):
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)


def write(sandbox, mib):
    """Past the guest's page cache, so that it is the disk that changes and not the memory. It does not compress."""
    script = f"""python3 -c '
import mmap, os
piece = mmap.mmap(-1, {PIECE_MIB << 20})
piece.write(os.urandom(len(piece)))
file = os.open("large", os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o644)
for _ in range({mib // PIECE_MIB}):
    assert os.write(file, piece) == len(piece)
os.fsync(file)'"""
    sandbox.commands.run(script, timeout=LONG_SECONDS)


def snapshot(server, sandbox, name):
    path = f"/sandboxes/{sandbox.sandbox_id}/snapshots"
    server.http.post(path, json={"name": name}, timeout=LONG_SECONDS).raise_for_status()


def stop_ms(server, sandbox):
    watcher = sandbox.commands.run(WATCH, background=True, timeout=LONG_SECONDS)
    next(iter(watcher))
    snapshot(server, sandbox, "stopped")
    sandbox.files.write("/dev/shm/stop", "")
    return float(watcher.wait().stdout)


def after_writing(rounds, mib):
    idle, written = [], []
    with running_server() as server:
        server.wait_for_pools()
        sandbox = Sandbox.create(timeout=LONG_SECONDS)
        write(sandbox, PIECE_MIB)
        stop_ms(server, sandbox)
        for _ in range(rounds):
            progress(f"writing {mib} MiB")
            idle.append(stop_ms(server, sandbox))
            write(sandbox, mib)
            written.append(stop_ms(server, sandbox))
    idle_ms, written_ms = statistics.median(idle), statistics.median(written)
    return [at_most(f"stop for a snapshot after writing {mib} MiB, ms", written_ms, 1.5 * idle_ms, "1.5 x idle")]


def from_s3(rounds, mib):
    with running_s3() as s3, running_front(s3.endpoint.removeprefix("http://")) as front:
        progress("seeding the bucket")
        repository = seeded_bucket(s3)
        with node(on_s3(s3, "prefetch_record_secs = 0")) as maker:
            progress(f"making a template of {mib} MiB")
            with Sandbox.create(timeout=LONG_SECONDS, **at(maker)) as source:
                write(source, mib)
                progress("uploading it")
                snapshot(maker, source, "large")
                taken = maker.record(source).snapshot
        targets = against_download(s3, repository, taken, rounds, mib)
        return targets, with_prefetch(s3, repository, front, taken, rounds) | with_peers(s3, front)


def first_result(server, command):
    """When it came."""
    with Sandbox.create("large", request_timeout=LONG_SECONDS, **at(server)) as sandbox:
        sandbox.commands.run(command, timeout=LONG_SECONDS)
        return time.perf_counter()


def forget_layers(server):
    empty_caches(server)
    for descriptor in list(server.home.glob("layers/*")):
        descriptor.unlink()


def cold_start_ms(server, command):
    forget_layers(server)
    began = time.perf_counter()
    return (first_result(server, command) - began) * 1000


def against_download(s3, repository, taken, rounds, mib):
    samples, fetched = Samples(), []
    addresses = [repository.read(f"addresses/{layer}.json", Address) for layer in taken.layers]
    trace = f"traces/{taken.id}.json"
    with node(on_s3(s3)) as empty:
        for _ in range(rounds):
            progress("downloading it, and starting it without")
            with tempfile.TemporaryDirectory(dir=CACHE) as directory, samples.timing("download"):
                for each in addresses:
                    repository.objects.download(f"blobs/{each.name}", Path(directory, each.name))
            samples["lazy"].append(cold_start_ms(empty, "echo done"))
            fetched.append(bytes_in(cache.directory_of(empty.home)) + bytes_in(empty.home / "layers"))
            eventually(lambda: repository.objects.exists(trace))
            repository.objects.delete(trace)  # Each round is the first start anywhere.
    lazy_ms, download_ms = (statistics.median(samples[each]) for each in ("lazy", "download"))
    share = 100 * statistics.median(fetched) / sum(each.size for each in addresses)
    case = f"first result from a {mib} MiB template in S3"
    return [
        at_most(f"{case}, ms", lazy_ms, download_ms / 4, "0.25 x downloading it, without unpacking or starting it"),
        under(f"{case}: fetched and unpacked, % of its stored bytes", share, 10, "a tenth"),
    ]


def with_prefetch(s3, repository, front, taken, rounds):
    progress("starting it with and without a trace")
    samples, trace = Samples(), f"traces/{taken.id}.json"
    front.intercept = lambda _: time.sleep(S3_LATENCY_SECONDS)
    with node(on_s3(s3, front=front)) as server:
        for _ in range(rounds):
            samples["without"].append(cold_start_ms(server, WORK))
            eventually(lambda: repository.objects.exists(trace))
            samples["with"].append(cold_start_ms(server, WORK))
            repository.objects.delete(trace)
    front.intercept = lambda _: None
    case = f"a first job from S3 that is {S3_LATENCY_SECONDS * 1000:.0f} ms away"
    return {f"{case}, {name} a trace, ms": statistics.median(each) for name, each in samples.items()}


def with_peers(s3, front):
    def read_mib(servers):
        for each in fleet:
            forget_layers(each)
        front.blob_reads.clear()
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda each: first_result(each, WORK), servers))
        return front.blob_bytes() / 2**20

    progress("starting it on three peers")
    with peers(on_s3(s3, "prefetch_record_secs = 0", front), 3) as fleet:
        one, three = read_mib(fleet[:1]), read_mib(fleet)
    return {
        "read from S3 when one of three peers starts it, MiB": one,
        "read from S3 when all three start it at once, MiB": three,
    }


def bytes_in(directory):
    return sum(path.stat().st_blocks * 512 for path in directory.glob("*"))


def measure(rounds, written_mib=1024, template_mib=2048):
    few = min(rounds, LARGE_ROUNDS_MAX)
    targets = after_writing(few, written_mib)
    later_targets, figures = from_s3(few, template_mib)
    return {"targets": targets + later_targets, "figures": figures}
