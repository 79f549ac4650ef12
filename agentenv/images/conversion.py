"""The server's side of making a layer. It checks the digests itself, and so need not trust the worker."""

import fcntl
import hashlib
import os
import select
import subprocess
import sys
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing, suppress
from pathlib import Path

import trio

from agentenv import errors, files
from agentenv.errors import AgentEnvError, Invalid, TooLarge
from agentenv.images import oci
from agentenv.images.compression import CHUNK_BYTES, decompressed, taker
from agentenv.images.geometry import FEATURES, GROUP_BYTES
from agentenv.storage import layers
from agentenv.storage.protocol import DEVICE_BYTES_MAX
from agentenv.tasks import in_thread
from agentenv.vmm import debian

SIZING_BYTES_MAX = 64 << 20
CANCEL_SECONDS = 0.2  # How soon a thread that waits for the worker notices that the server is stopping.

_IMPORT_ROOT = Path(__file__).parents[2]


async def make_empty(target: Path) -> None:
    """Write the bottom layer of all images."""
    await in_thread(_make_empty, target)


async def convert(
    chunks: AsyncGenerator[bytes, None], layer: oci.Layer, lower: Sequence[Path], target: Path, bytes_max: int
) -> None:
    """Write the layer that, on top of `lower`, has this image layer applied. It is converted as it arrives."""
    async with aclosing(chunks):
        await in_thread(_run_worker, _tar_stream(chunks, layer, bytes_max), 0, lower, target, bytes_max)


async def verify(chunks: AsyncGenerator[bytes, None], layer: oci.Layer, bytes_max: int) -> None:
    async with aclosing(chunks):
        await in_thread(_drain, _tar_stream(chunks, layer, bytes_max))


async def cut(groups: int, lower: Sequence[Path], target: Path) -> None:
    """Write the layer that gives the file system its final size."""
    await in_thread(_run_worker, iter(()), groups, lower, target, SIZING_BYTES_MAX)


def _make_empty(target: Path) -> None:
    fd = os.memfd_create("empty-ext4")
    try:
        os.ftruncate(fd, DEVICE_BYTES_MAX)
        path = Path(f"/proc/{os.getpid()}/fd/{fd}")
        debian.run(
            "mke2fs", "-q", "-O", FEATURES, "-b", "4096", "-I", "256", "-i", "16384", "-m", "0",
            "-J", "size=32,location=1024", "-E", "assume_storage_prezeroed=1,num_backup_sb=0,nodiscard", path,
        )  # fmt: skip
        os.ftruncate(fd, GROUP_BYTES)  # Beyond is only the bitmap of the last group, which is never used.
        layers.import_raw(path, target)
    finally:
        os.close(fd)


def _tar_stream(chunks: AsyncGenerator[bytes, None], layer: oci.Layer, bytes_max: int) -> Iterator[bytes]:
    """It raises at its end if a digest is wrong."""
    packed, unpacked, take = hashlib.sha256(), hashlib.sha256(), taker(chunks)
    if layer.size > bytes_max:
        raise TooLarge("the image is over this server's limit, [image] max_size_gb")

    def take_hashed() -> bytes:
        packed.update(chunk := take())
        return chunk

    for chunk in decompressed(take_hashed, bytes_max, "the layer"):
        unpacked.update(chunk)
        yield chunk
    _drain(iter(take_hashed, b""))
    if layer.blob.startswith("sha256:") and layer.blob != f"sha256:{packed.hexdigest()}":
        raise Invalid(f"its content does not match its digest, {layer.blob}")
    if layer.diff_id != f"sha256:{unpacked.hexdigest()}":
        raise Invalid(f"its content does not match the diff id in the image's config, {layer.diff_id}")


def _drain(chunks: Iterable[bytes]) -> None:
    for _ in chunks:
        pass


def _run_worker(stream: Iterator[bytes], groups: int, lower: Sequence[Path], target: Path, bytes_max: int) -> None:
    with files.creating(target) as scratch, files.opened(scratch, os.O_WRONLY | os.O_CREAT) as output:
        os.fchmod(output, layers.LAYER_MODE)
        with subprocess.Popen(
            [sys.executable, "-m", "agentenv.images.worker", *map(str, (output, bytes_max, groups, *lower))],
            bufsize=0,
            cwd=_IMPORT_ROOT,
            env={"OPENBLAS_NUM_THREADS": "1"},  # Only a process with one thread can confine itself.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[output],
            start_new_session=True,
        ) as worker:
            try:
                _feed(worker, stream)
            finally:
                worker.kill()
        _drain(stream)  # The worker stops at the archive's end mark, and the digests cover what follows too.
        os.close(layers.Layer.open(scratch).fd)


def _write(pipe: int, content: bytes) -> None:
    rest, room = memoryview(content), select.poll()
    room.register(pipe, select.POLLOUT)
    while rest:
        if room.poll(CANCEL_SECONDS * 1000):
            rest = rest[os.write(pipe, rest) :]
        trio.from_thread.check_cancelled()


def _feed(worker: "subprocess.Popen[bytes]", stream: Iterator[bytes]) -> None:
    assert worker.stdin and worker.stdout
    with suppress(BrokenPipeError), worker.stdin:
        with suppress(PermissionError):
            fcntl.fcntl(worker.stdin, fcntl.F_SETPIPE_SZ, CHUNK_BYTES)
        os.set_blocking(worker.stdin.fileno(), False)
        for chunk in stream:
            _write(worker.stdin.fileno(), chunk)
    while True:
        with suppress(subprocess.TimeoutExpired):
            if not worker.wait(CANCEL_SECONDS):
                return
            break
        trio.from_thread.check_cancelled()
    said = worker.stdout.read(4096).decode(errors="replace").strip()
    kind, _, message = said.partition(" ")
    if kind in ("Invalid", "TooLarge", "NoSpace"):
        raise getattr(errors, kind)(message)
    raise AgentEnvError(f"the converter ended with status {worker.returncode}: {said}")
