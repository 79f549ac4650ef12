"""The real daemon behind real FUSE, through its client."""

import contextlib
import errno
import mmap
import os
import random
import signal
import threading
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import pytest
import trio

from agentenv import errors
from agentenv.storage import client, files
from agentenv.storage.client import Storage, open_storage
from tests.running_server import eventually

MIB = 1 << 20
NOBODY = 65534


@pytest.fixture
def home(tmp_path: Path) -> Path:
    return tmp_path / ("longer-than-a-socket-address-" * 4)


@pytest.fixture
async def storage(home: Path) -> AsyncIterator[Storage]:
    async with open_storage(home) as storage:
        try:
            yield storage
        finally:
            with trio.CancelScope(shield=True):
                await storage.stop()


@contextlib.asynccontextmanager
async def new_device(storage: Storage, name: str, *layers: str, writable: bool = True) -> AsyncIterator[int]:
    await storage.create(name, 4 * MIB, layers, writable=writable)
    fd = await storage.open(name)
    try:
        yield fd
    finally:
        os.close(fd)


async def make_layer(storage: Storage, name: str, content: bytes) -> None:
    async with new_device(storage, "maker") as fd:
        os.pwrite(fd, content, 0)
    await storage.seal("maker", name)
    await storage.remove("maker")


@contextlib.contextmanager
def refused(number: int) -> Iterator[None]:
    with pytest.raises(OSError) as refusal:
        yield
    assert refusal.value.errno == number


def status_of(pid: int, field: str) -> str:
    return Path(f"/proc/{pid}/status").read_text().partition(f"\n{field}:")[2].split()[0]


async def test_siblings_share_a_seal_and_nothing_after_it(storage: Storage, home: Path) -> None:
    async with new_device(storage, "parent") as parent:
        assert await storage.seal("parent", "empty") == ()
        os.pwrite(parent, b"a" * 1024, 0)
        assert await storage.seal("parent", "one") == ("one",)
        async with new_device(storage, "child", "one") as child:
            os.pwrite(parent, b"p" * 512, 0)
            files.punch_hole(child, 512, 512)
            assert os.pread(parent, 1024, 0) == b"p" * 512 + b"a" * 512
            assert os.pread(child, 1024, 0) == b"a" * 512 + bytes(512)
    assert await storage.seal("parent", "one") == ("one",)
    assert await storage.devices() == {"parent": ("one",), "child": ("one",)}
    assert os.listdir(home / "layers") == ["one"]
    assert (home / "layers/one").stat().st_mode & 0o777 == 0o444


async def test_a_spare_gets_its_layers_while_open(storage: Storage) -> None:
    await make_layer(storage, "base", b"a" * 512)
    async with new_device(storage, "spare") as fd:
        assert os.pread(fd, 512, 0) == bytes(512)
        await storage.rebase("spare", ["base"])
        await storage.create("spare", MIB, [], writable=True)
        assert os.pread(fd, 512, 0) == b"a" * 512


async def test_a_read_only_device_maps_and_its_name_can_be_used_again(storage: Storage) -> None:
    for layer in ("a", "b"):
        await make_layer(storage, layer, layer.encode() * 8192)
        async with new_device(storage, "memory", layer, writable=False) as fd:
            with mmap.mmap(fd, 0, mmap.MAP_PRIVATE) as mapping:
                assert mapping[:] == (layer.encode() * 8192).ljust(4 * MIB, b"\0")
            with refused(errno.EROFS):
                os.open(f"/proc/self/fd/{fd}", os.O_RDWR)
        with pytest.raises(errors.Conflict, match="read-only"):
            await storage.rebase("memory", [])
        await storage.remove("memory")


async def test_rewrites_stay_bounded_and_one_discard_frees_its_space(storage: Storage, home: Path) -> None:
    await storage.create("disk", 32 * MIB, [], writable=True, upper_bytes_max=36 * MIB)
    fd, data = await storage.open("disk"), mmap.mmap(-1, MIB)
    try:
        for number in range(128):
            assert os.pwrite(fd, data, number % 32 * MIB) == MIB
        files.punch_hole(fd, 0, 32 * MIB)
    finally:
        os.close(fd)
    (upper,) = (home / "devices").glob("*.data")
    eventually(lambda: upper.stat().st_blocks * 512 < MIB)


async def test_an_unprivileged_process_reopens_its_descriptor(storage: Storage) -> None:
    async with new_device(storage, "disk") as fd:
        command = ["dd", f"of=/proc/self/fd/{fd}", "bs=512", "oflag=direct", "conv=notrunc,fsync", "status=none"]
        await trio.run_process(command, stdin=b"u" * 512, pass_fds=[fd], user=NOBODY, group=NOBODY, cwd="/")
        assert os.pread(fd, 512, 0) == b"u" * 512


async def test_bad_io_is_refused_and_the_daemon_lives(storage: Storage, home: Path) -> None:
    daemon = await storage.daemon_pid()
    async with new_device(storage, "disk") as fd:
        for size, offset in [(512, 1), (100, 0), (512, 4 * MIB), (1024, 4 * MIB - 512), (512, 1 << 40)]:
            with refused(errno.EINVAL):
                os.pwrite(fd, b"x" * size, offset)
            with refused(errno.EINVAL):
                files.punch_hole(fd, offset, size)
        with refused(errno.EINVAL):
            os.pread(fd, 1, 0)
        with refused(errno.EPERM):
            os.ftruncate(fd, 0)
        assert os.pread(fd, 1024, 4 * MIB - 512) == bytes(512)
        os.pwrite(fd, b"x" * 512, 0)
        await storage.remove("disk")
        await storage.remove("disk")
        with refused(errno.ENXIO):
            os.pwrite(fd, b"x" * 512, 0)
    assert await storage.daemon_pid() == daemon
    assert sorted(os.listdir(home / "devices")) == ["daemon.lock", "daemon.log", "daemon.sock", "fetcher.sock"]


async def test_bad_requests_name_their_cause(storage: Storage, home: Path) -> None:
    await make_layer(storage, "whole", b"a" * 512)
    (home / "layers/broken").write_bytes(b"not a layer")
    for size, layer, error, cause in [
        (4 * MIB, "broken", errors.Damaged, "layer broken is damaged"),
        (4 * MIB, "absent", errors.Damaged, "layer absent is missing"),
        (4 * MIB, "../whole", errors.Invalid, "layers"),
        (MIB, "whole", errors.Invalid, "the device only"),
        (1000, "whole", errors.Invalid, "size_bytes"),
    ]:
        with pytest.raises(error, match=cause):
            await storage.create("disk", size, [layer], writable=True)
    with pytest.raises(errors.NotFound, match="disk"):
        await storage.open("disk")
    async with new_device(storage, "disk") as fd:
        os.pwrite(fd, b"b" * 512, 0)
    with pytest.raises(errors.Conflict, match="already exists"):
        await storage.seal("disk", "whole")


async def test_killing_the_daemon_under_load_and_seals_is_only_a_stall(storage: Storage) -> None:
    done = threading.Event()

    def write_and_verify(fd: int, base: int) -> None:
        rng, model = random.Random(base), bytearray(MIB // 2)
        while not done.is_set():
            offset, size = rng.randrange(0, len(model) - 8192, 512), 512 * rng.randint(1, 16)
            model[offset : offset + size] = data = rng.randbytes(size)
            assert os.pwrite(fd, data, base + offset) == size
            assert os.pread(fd, len(model), base) == model

    async def seal_repeatedly() -> None:
        for number in range(200):
            await storage.seal("disk", f"layer{number}")
            await trio.sleep(0.002)
            if done.is_set():
                return

    daemons = set()
    async with new_device(storage, "disk") as fd, trio.open_nursery() as nursery:
        for base in (0, MIB):
            nursery.start_soon(trio.to_thread.run_sync, write_and_verify, fd, base)
        nursery.start_soon(seal_repeatedly)
        try:
            for round_number in range(6):
                daemons.add(daemon := await storage.daemon_pid())
                await trio.sleep(0.02 + 0.007 * round_number)
                os.kill(daemon, signal.SIGKILL)
            await trio.sleep(0.05)
        finally:
            done.set()
    assert len(daemons) == 6
    assert len((await storage.devices())["disk"]) > 6


async def test_a_second_client_adopts_and_concurrent_callers_get_their_own_answers(
    storage: Storage, home: Path
) -> None:
    async def use(name: str) -> None:
        async with new_device(adopted, name) as fd:
            os.pwrite(fd, b"a" * 512, 0)
        assert await adopted.seal(name, name) == (name,)

    async with open_storage(home) as adopted, trio.open_nursery() as nursery:
        assert await adopted.daemon_pid() == await storage.daemon_pid()
        for number in range(50):
            nursery.start_soon(use, f"disk{number}")
    assert len(await storage.devices()) == 50


async def test_stop_leaves_no_process_and_devices_come_back(storage: Storage, home: Path) -> None:
    async with new_device(storage, "disk") as fd:
        os.pwrite(fd, b"a" * 512, 0)
    assert str(home) not in await trio.Path("/proc/self/mounts").read_text()
    daemon = await storage.daemon_pid()
    keeper = int(status_of(daemon, "PPid"))
    assert os.getsid(daemon) == keeper
    await storage.stop()
    for pid in (daemon, keeper):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            assert status_of(pid, "State") in "ZX"
    async with open_storage(home) as again:
        try:
            async with new_device(again, "disk") as fd:
                assert os.pread(fd, 512, 0) == b"a" * 512
        finally:
            await again.stop()


async def test_a_killed_keeper_is_replaced(storage: Storage) -> None:
    daemon = await storage.daemon_pid()
    async with new_device(storage, "disk") as fd:
        os.pwrite(fd, b"a" * 512, 0)
        os.kill(int(status_of(daemon, "PPid")), signal.SIGKILL)
        for _ in range(2000):
            if (successor := await storage.daemon_pid()) != daemon:
                break
            await trio.sleep(0.01)
        assert int(status_of(successor, "PPid")) == daemon
        os.kill(successor, signal.SIGKILL)
        assert os.pread(fd, 512, 0) == b"a" * 512


async def test_a_silent_daemon_is_unavailable_and_drops_the_abandoned_request(
    storage: Storage, monkeypatch: pytest.MonkeyPatch
) -> None:
    os.kill(daemon := await storage.daemon_pid(), signal.SIGSTOP)
    try:
        with monkeypatch.context() as patch, pytest.raises(errors.Unavailable, match="did not answer"):
            patch.setattr(client, "REQUEST_SECONDS_MAX", 0.1)
            await storage.create("late", MIB, [], writable=True)
    finally:
        os.kill(daemon, signal.SIGCONT)
    assert await storage.devices() == {}
