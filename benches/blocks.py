"""The original AgentENV's six block cases, beside `qemu-storage-daemon` exporting a qcow2 chain over FUSE.

Both get the same content and the same batches of direct, asynchronous I/O. Reads follow an eviction of the layers from
the host's page cache. A compressed stack is read from a repository on disk, with an empty block cache and a full one.
In the shared case several readers in turn open one read-only device and read all of it, after another has.
"""

import ctypes
import itertools
import mmap
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from agentenv import linux
from agentenv.files import opened
from agentenv.storage import cache
from agentenv.vmm import debian
from benches.report import number
from benches.targets import at_least, beside
from tests.prepared import CACHE, DEPS, building
from tests.remote_layers import new_content, packed, running_node
from tests.running_server import eventually

KIB, MIB = 1 << 10, 1 << 20
DEVICE_BYTES = 64 * MIB
STRIPE_BYTES = 64 * KIB  # qcow2's cluster. The layers of a deep stack take turns.
RANDOM_REQUESTS = 2048
READERS = 4
DEPTHS = (1, 32)
SHARED = "warm shared reads"
CASES = {  # Bytes in a request, requests in a batch, and the least ratio to QEMU.
    "read_seq_1m_qd8": (MIB, 8, 1),
    "read_seq_128k_qd32": (128 * KIB, 32, 1),
    "read_rand_4k_qd1": (4 * KIB, 1, 0.5),
    "read_rand_4k_qd64": (4 * KIB, 64, 0.5),
    "write_rand_4k_qd1": (4 * KIB, 1, 0.5),
    "write_rand_4k_qd64": (4 * KIB, 64, 0.5),
}
BY_DEVICE = (list(CASES)[:-1], list(CASES)[-1:])  # Each write case finds the top layer empty.

_IO_SETUP, _IO_DESTROY, _IO_GETEVENTS, _IO_SUBMIT = 206, 207, 208, 209


def download():
    with building("block-bench"):
        return debian.unpacked(DEPS, "block-bench", ["qemu-utils"])


def qemu(program, *arguments):
    return [*debian.program(download(), f"/usr/bin/{program}"), *arguments]


def aio(number, *arguments):
    return linux.checked(linux.libc.syscall(number, *map(ctypes.c_long, arguments)), "asynchronous I/O")


@contextmanager
def aio_context():
    context = ctypes.c_long()
    aio(_IO_SETUP, 64, ctypes.addressof(context))
    try:
        yield context.value
    finally:
        aio(_IO_DESTROY, context.value)


def run_case(path, case, context):
    """Milliseconds for the whole case."""
    size, batch, _ = CASES[case]
    offsets = np.arange(0, DEVICE_BYTES, size)
    if "rand" in case:
        offsets = np.random.default_rng(0).permutation(offsets)[:RANDOM_REQUESTS]
    buffer = np.frombuffer(mmap.mmap(-1, size * batch), np.uint8)
    buffer[:] = 1
    with opened(path, os.O_RDWR | os.O_DIRECT) as fd:
        requests = np.zeros((len(offsets), 8), np.int64)  # Each row is a `struct iocb`.
        requests[:, 2] = fd << 32 | case.startswith("write")
        requests[:, 3] = buffer.ctypes.data + np.arange(len(offsets)) % batch * size
        requests[:, 4], requests[:, 5] = size, offsets
        pointers = requests.ctypes.data + np.arange(len(offsets)) * requests[0].nbytes
        events = np.zeros((len(offsets), 4), np.int64)
        pointers_at, events_at = pointers.ctypes.data, events.ctypes.data
        began = time.perf_counter()
        for first in range(0, len(offsets), batch):
            aio(_IO_SUBMIT, context, batch, pointers_at + first * 8)
            aio(_IO_GETEVENTS, context, batch, batch, events_at + first * 32, 0)
        elapsed = time.perf_counter() - began
    assert (events[:, 2] == size).all(), f"{case} failed on {path}"
    return elapsed * 1000


def read_whole(path, buffer):
    with opened(path) as fd:
        for offset in range(0, DEVICE_BYTES, MIB):
            assert os.preadv(fd, (memoryview(buffer)[offset : offset + MIB],), offset) == MIB


def run_shared(path, content):
    read_whole(path, buffer := bytearray(DEVICE_BYTES))
    assert buffer == content
    began = time.perf_counter()
    for _ in range(READERS):
        read_whole(path, buffer)
    return (time.perf_counter() - began) * 1000


def evict(paths):
    for path in paths:
        with opened(path) as fd:
            os.fdatasync(fd)
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


class Ours:
    def __init__(self, node, stack):
        self.node, self.stack = node, stack

    @contextmanager
    def device(self, *, writable):
        with self.node.device(*self.stack, writable=writable) as (_, fd):
            yield f"/proc/self/fd/{fd}"

    def evict(self):
        evict(self.stack)


class Compressed(Ours):
    def __init__(self, node, stack, *, cached):
        super().__init__(node, [node.linked(packed(layer, node.home / f"{layer.name}.{cached}")) for layer in stack])
        self.cached = cached

    @contextmanager
    def device(self, *, writable):
        with super().device(writable=writable) as path:
            if self.cached:
                read_whole(path, mmap.mmap(-1, DEVICE_BYTES))
            yield path

    def evict(self):
        if self.cached:
            evict(cache.directory_of(self.node.home).glob("*[0-9]"))
        else:
            shutil.rmtree(cache.directory_of(self.node.home), ignore_errors=True)


class Qemu:
    def __init__(self, chain):
        self.chain = chain

    @contextmanager
    def device(self, *, writable):
        top, point = self.chain[-1].with_name("top"), self.chain[-1].with_name("export")
        debian.run(*qemu("qemu-img", "create", "-f", "qcow2", "-F", "qcow2", "-b", self.chain[-1], top))
        point.touch()
        disk = f"driver=qcow2,node-name=disk,cache.no-flush=on,file.driver=file,file.filename={top}"
        export = f"type=fuse,id=export,node-name=disk,mountpoint={point},writable={'on' if writable else 'off'}"
        # In a mount namespace of its own, so that an interrupted run leaves nothing mounted.
        command = ["unshare", "--mount", *qemu("qemu-storage-daemon", "--blockdev", disk, "--export", export)]
        with subprocess.Popen(command) as daemon:
            try:
                path = f"/proc/{daemon.pid}/root{point}"
                eventually(lambda: os.path.getsize(path) == DEVICE_BYTES)
                yield path
            finally:
                daemon.kill()

    def evict(self):
        evict(self.chain)


def make_subjects(node, content, depth):
    stripes = np.frombuffer(content, np.uint8).reshape(-1, STRIPE_BYTES)
    stack, chain, raw = [], [], node.home / "part"
    for index in range(depth):
        part = np.zeros_like(stripes)
        part[index::depth] = stripes[index::depth]
        stack.append(node.layer_of(part.data))
        raw.write_bytes(part.data)
        chain.append(node.home / f"{depth}-{index}.qcow2")
        debian.run(*qemu("qemu-img", "convert", "-f", "raw", "-O", "qcow2", raw, chain[-1]))
    for lower, upper in itertools.pairwise(chain):
        debian.run(*qemu("qemu-img", "rebase", "-u", "-F", "qcow2", "-b", lower, upper))
    return {
        "AgentENV": Ours(node, stack),
        "QEMU": Qemu(chain),
        "compressed, cached": Compressed(node, stack, cached=True),
        "compressed, not cached": Compressed(node, stack, cached=False),
    }


def measure(rounds):
    samples, content = defaultdict(list), new_content(DEVICE_BYTES)
    with ExitStack() as closing:
        node = closing.enter_context(running_node(Path(closing.enter_context(tempfile.TemporaryDirectory(dir=CACHE)))))
        context = closing.enter_context(aio_context())
        for depth in DEPTHS:
            subjects = make_subjects(node, content, depth)
            for _, (name, subject) in itertools.product(range(rounds), subjects.items()):
                for cases in BY_DEVICE:
                    with subject.device(writable=True) as path:
                        for case in cases:
                            subject.evict()
                            samples[case, depth, name].append(run_case(path, case, context))
                with subject.device(writable=False) as path:
                    samples[SHARED, depth, name].append(run_shared(path, content))
    return summarise({key: statistics.median(values) for key, values in samples.items()})


def summarise(medians):
    targets, rows, names = [], [], list(dict.fromkeys(name for *_, name in medians))
    for case in (*CASES, SHARED):
        amount, ratio = (DEVICE_BYTES * READERS / MIB, 2) if case == SHARED else (DEVICE_BYTES / MIB, CASES[case][2])
        amount, unit = (RANDOM_REQUESTS, "IOPS") if "rand" in case else (amount, "MiB/s")
        speeds = {key[1:]: amount / ms * 1000 for key, ms in medians.items() if key[0] == case}
        rows.append([f"{case}, {unit}", *("; ".join(number(speeds[d, name]) for d in DEPTHS) for name in names)])
        for depth in DEPTHS:
            label, ours, theirs = f"{case}, {depth} deep, {unit}", speeds[depth, "AgentENV"], speeds[depth, "QEMU"]
            targets.append(at_least(label, ours, ratio * theirs, f"{ratio} x QEMU"))
            targets.append(beside("qemu-storage-daemon", label, ours, theirs, at_least))
    caption = "Medians, for stacks {} and {} deep. Both systems use FUSE.".format(*DEPTHS)
    return {"tables": {caption: [["Case", *names], *rows]}, "targets": targets}
