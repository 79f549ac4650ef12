"""A snapshot after a large write, a first start from S3, and a sandbox that is paused again and again."""

import statistics
import tempfile
import time
from pathlib import Path

from e2b import Sandbox

from agentenv.storage import cache
from agentenv.storage.repository import Address
from benches.timing import Samples
from tests.prepared import CACHE
from tests.running_server import eventually, running_server
from tests.s3 import running_s3
from tests.shared_repository import at, node, on_s3, seeded_bucket

LARGE_ROUNDS_MAX = 3  # For the cases that move gigabytes in each round.
LONG_SECONDS = 3600
PIECE_MIB = 8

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


def write(sandbox, mib):
    """Past the guest's page cache, so that it is the disk that changes and not the memory. It does not compress."""
    script = f"""
        test -e /dev/shm/piece || head -c {PIECE_MIB}M /dev/urandom > /dev/shm/piece
        for n in $(seq 0 {mib // PIECE_MIB - 1}); do
            dd if=/dev/shm/piece of=large bs={PIECE_MIB}M seek=$n oflag=direct conv=notrunc status=none
        done; sync"""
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
            idle.append(stop_ms(server, sandbox))
            write(sandbox, mib)
            written.append(stop_ms(server, sandbox))
    idle_ms, written_ms = statistics.median(idle), statistics.median(written)
    return {
        "stop for a snapshot, idle, ms": idle_ms,
        f"stop for a snapshot after writing {mib} MiB, ms": written_ms,
        "stop after writing, times idle (target: 1.5 at most)": written_ms / idle_ms,
    }


def from_s3(rounds, mib):
    samples, fetched = Samples(), []
    with running_s3() as s3:
        repository = seeded_bucket(s3)
        with node(on_s3(s3)) as maker:
            source = Sandbox.create(timeout=LONG_SECONDS, **at(maker))
            write(source, mib)
            snapshot(maker, source, "large")
            layers = maker.record(source).snapshot.layers
        addresses = [repository.read(f"addresses/{layer}.json", Address) for layer in layers]
        for _ in range(rounds):
            with tempfile.TemporaryDirectory(dir=CACHE) as directory, samples.timing("download"):
                for each in addresses:
                    repository.objects.download(f"blobs/{each.name}", Path(directory, each.name))
            with node(on_s3(s3)) as empty:
                with samples.timing("lazy"):
                    assert Sandbox.create("large", **at(empty)).commands.run("echo done").stdout == "done\n"
                fetched.append(bytes_in(cache.directory_of(empty.home)) + bytes_in(empty.home / "layers"))
    lazy_ms, download_ms = (statistics.median(samples[each]) for each in ("lazy", "download"))
    share = 100 * statistics.median(fetched) / sum(each.size for each in addresses)
    return {
        f"first result from a {mib} MiB template in S3, ms": lazy_ms,
        "download of its blobs, without unpacking or starting, ms": download_ms,
        "first result, times the download (target: 0.25 at most)": lazy_ms / download_ms,
        "fetched and unpacked, % of its stored bytes (target: under 10)": share,
    }


def bytes_in(directory):
    return sum(path.stat().st_blocks * 512 for path in directory.glob("*"))


def after_pauses(rounds, pauses):
    samples, sizes = Samples(), {}
    with running_server("[orchestrator]\nfrozen_secs = 0\n") as server:
        server.wait_for_pools()
        before = bytes_in(server.home / "layers")
        sandbox = Sandbox.create(timeout=LONG_SECONDS)
        for number in range(pauses + rounds):
            sandbox.commands.run("head -c 64K /dev/urandom > rewritten; sync rewritten")
            sandbox.pause()
            if number < rounds or number >= pauses:
                eventually(lambda: not server.record(sandbox).vm)
                with samples.timing("first" if number < rounds else "last"):
                    sandbox.connect(timeout=LONG_SECONDS)
                    sandbox.commands.run("true")
            else:
                sandbox.connect(timeout=LONG_SECONDS)
            if number + 1 in (pauses // 10, pauses):
                time.sleep(1)  # For the sweeper.
                sizes[f"layers after {number + 1} pauses, MiB"] = (bytes_in(server.home / "layers") - before) / 2**20
    first_ms, last_ms = (statistics.median(samples[each]) for each in ("first", "last"))
    return sizes | {
        "resume and a command after the first pauses, ms": first_ms,
        f"resume and a command after {pauses} pauses, ms": last_ms,
        "late resume, times an early one (target: 1.5 at most)": last_ms / first_ms,
    }


def measure(rounds=5, written_mib=1024, template_mib=2048, pauses=1000):
    few = min(rounds, LARGE_ROUNDS_MAX)
    figures = after_writing(few, written_mib) | from_s3(few, template_mib) | after_pauses(min(rounds, 5), pauses)
    return {"figures": figures}
