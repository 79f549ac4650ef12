"""The real daemon through its client: one suite, which each transport passes."""

import contextlib
import errno
import itertools
import json
import mmap
import os
import random
import shutil
import signal
import threading
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import psutil
import pytest
import trio

from agentenv import errors
from agentenv.files import opened
from agentenv.storage import cache, client, files, layers, remote
from agentenv.storage.client import Storage, open_storage
from agentenv.storage.protocol import TransportName
from tests import fio
from tests.remote_layers import new_content, packed
from tests.running_server import eventually
from tests.transports import TRANSPORTS, ublk_traces

KIB, MIB = 1 << 10, 1 << 20
NOBODY = 65534


@pytest.fixture(scope="module", params=TRANSPORTS)
def transport(request: pytest.FixtureRequest) -> TransportName:
    return request.param


@pytest.fixture(scope="module")
def home(tmp_path_factory: pytest.TempPathFactory, transport: TransportName) -> Iterator[Path]:
    """Tests share its daemon, which is slow to start in the lab."""
    yield (home := tmp_path_factory.mktemp(transport) / ("longer-than-a-socket-address-" * 4))
    trio.run(Storage(home).stop)
    eventually(lambda: not ublk_traces(home))


@pytest.fixture
async def storage(home: Path, transport: TransportName, monkeypatch: pytest.MonkeyPatch) -> Storage:
    monkeypatch.setattr(client, "REQUEST_SECONDS_MAX", client.START_SECONDS_MAX)  # In the lab a restart is slow.
    async with open_storage(home, transport) as storage:
        for device in await storage.devices():
            await storage.remove(device)
    for layer in (home / "layers").iterdir():
        layer.unlink()
    return storage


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
def refused(*numbers: int) -> Iterator[None]:
    """The block layer has fewer ways to say no than FUSE has."""
    with pytest.raises(OSError) as refusal:
        yield
    assert refusal.value.errno in numbers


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
            with mmap.mmap(fd, 4 * MIB, mmap.MAP_PRIVATE) as mapping:
                assert mapping[:] == (layer.encode() * 8192).ljust(4 * MIB, b"\0")
            with refused(errno.EROFS, errno.EPERM), opened(f"/proc/self/fd/{fd}", os.O_RDWR) as reopened:
                os.pwrite(reopened, b"x" * 512, 0)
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


async def test_a_full_upper_refuses_writes_until_a_discard(storage: Storage) -> None:
    await storage.create("disk", 4 * MIB, [], writable=True, upper_bytes_max=100 * KIB)
    async with new_device(storage, "disk") as fd:
        os.pwrite(fd, b"a" * 64 * KIB, 0)
        with refused(errno.ENOSPC):
            os.pwrite(fd, b"b" * 64 * KIB, 64 * KIB)
        files.punch_hole(fd, 0, 64 * KIB)
        os.pwrite(fd, b"c" * 64 * KIB, 64 * KIB)
        assert os.pread(fd, 128 * KIB, 0) == bytes(64 * KIB) + b"c" * 64 * KIB


async def test_a_flush_puts_buffered_writes_into_the_next_seal(storage: Storage) -> None:
    async with new_device(storage, "disk") as fd:
        with opened(f"/proc/self/fd/{fd}", os.O_RDWR) as buffered:
            os.pwrite(buffered, b"a" * 4096, 0)
            os.fsync(buffered)
            assert await storage.seal("disk", "flushed") == ("flushed",)
    async with new_device(storage, "copy", "flushed") as fd:
        assert os.pread(fd, 4096, 0) == b"a" * 4096


async def test_an_unprivileged_process_reopens_its_descriptor(storage: Storage) -> None:
    async with new_device(storage, "disk") as fd:
        command = ["dd", f"of=/proc/self/fd/{fd}", "bs=512", "oflag=direct", "conv=notrunc,fsync", "status=none"]
        await trio.run_process(command, stdin=b"u" * 512, pass_fds=[fd], user=NOBODY, group=NOBODY, cwd="/")
        assert os.pread(fd, 512, 0) == b"u" * 512


async def test_bad_io_is_refused_and_the_daemon_lives(storage: Storage, home: Path) -> None:
    daemon = await storage.daemon_pid()
    async with new_device(storage, "disk") as fd:
        for size, offset in [(512, 1), (100, 0), (512, 4 * MIB), (512, 1 << 40)]:
            with refused(errno.EINVAL, errno.ENOSPC):
                os.pwrite(fd, b"x" * size, offset)
            with refused(errno.EINVAL):
                files.punch_hole(fd, offset, size)
        with refused(errno.EINVAL):
            os.pread(fd, 1, 0)
        with refused(errno.EPERM, errno.EINVAL):
            os.ftruncate(fd, 0)
        assert os.pread(fd, 1024, 4 * MIB - 512) == bytes(512)
        os.pwrite(fd, b"x" * 512, 0)
        await storage.remove("disk")
        await storage.remove("disk")
        with refused(errno.ENXIO, errno.EIO, errno.ENOSPC):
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
        for number in itertools.count():
            depths.append(len(await storage.seal("disk", f"layer{number}")))
            await trio.sleep(0.002)
            if done.is_set() or depths[-1] == 200:
                return

    daemons, depths = set(), [0]
    async with new_device(storage, "disk") as fd, trio.open_nursery() as nursery:
        for base in (0, MIB):
            nursery.start_soon(trio.to_thread.run_sync, write_and_verify, fd, base)
        nursery.start_soon(seal_repeatedly)
        try:
            for round_number in range(6):
                daemons.add(daemon := await storage.daemon_pid())
                await trio.sleep(0.007 * round_number)
                enough = min(depths[-1] + 3, 200) if round_number % 2 else 0  # The others may die while they recover.
                while depths[-1] < enough:  # noqa: ASYNC110
                    await trio.sleep(0.005)
                os.kill(daemon, signal.SIGKILL)
            await trio.sleep(0.05)
        finally:
            done.set()
    assert len(daemons) == 6
    assert len((await storage.devices())["disk"]) > 6


async def test_killing_the_daemon_under_fio_fails_no_verification(storage: Storage, tmp_path: Path) -> None:
    def written() -> int:
        return psutil.Process(daemon).io_counters().write_count

    async with new_device(storage, "disk") as fd:
        job = fio.command(
            name="verify", filename=f"/proc/self/fd/{fd}", size="4m", rw="randwrite", bsrange="512-16k",
            direct=1, ioengine="libaio", iodepth=128, verify="crc32c", verify_backlog=256, verify_fatal=1,
            time_based=1, runtime="1h", thread=1, verify_state_save=0, output=tmp_path / "report",
        )  # fmt: skip
        running = await trio.lowlevel.open_process([*job, "--output-format=json"], pass_fds=[fd])
        try:
            for kills_left in (3, 2, 1, 0):
                daemon = await storage.daemon_pid()
                enough = written() + 2000
                eventually(lambda: running.poll() is not None or written() > enough, 120)  # noqa: B023
                assert running.poll() is None
                if kills_left:
                    os.kill(daemon, signal.SIGKILL)
        finally:
            running.send_signal(signal.SIGINT)
            await running.wait()
    (report,) = json.loads("{" + (await trio.Path(tmp_path / "report").read_text()).partition("{")[2])["jobs"]
    assert report["error"] == 0
    assert min(report["write"]["total_ios"], report["read"]["total_ios"]) > 256


async def test_reads_that_wait_for_a_remote_layer_survive_a_kill_and_end_with_their_device(
    storage: Storage, home: Path, tmp_path: Path
) -> None:
    def read(fd: int, offset: int) -> None:
        try:
            results.append(os.pread(fd, 4096, offset) == content[offset : offset + 4096])
        except OSError as error:
            results.append(error.errno)

    @contextlib.asynccontextmanager
    async def stalled(name: str, offsets: range) -> AsyncIterator[None]:
        async with new_device(storage, name, "remote") as fd:
            readers = [threading.Thread(target=read, args=(fd, offset)) for offset in offsets]
            fetcher.suspend()
            shutil.rmtree(cache.directory_of(home), ignore_errors=True)
            try:
                for reader in readers:
                    reader.start()
                await trio.sleep(0.5)
                assert not results
                yield
            finally:
                fetcher.resume()
                for reader in readers:
                    await trio.to_thread.run_sync(reader.join)

    (tmp_path / "raw").write_bytes(content := new_content(4 * MIB))
    layers.import_raw(tmp_path / "raw", tmp_path / "layer")
    await trio.to_thread.run_sync(remote.link, packed(tmp_path / "layer", tmp_path / "blob"), home / "layers/remote")
    siblings = psutil.Process(await storage.daemon_pid()).parent().children()
    fetcher = next(each for each in siblings if "agentenv.fetcher" in each.cmdline())
    results: list[object] = []
    async with stalled("removed", range(3 * MIB, 3 * MIB + 4096, 4096)):
        await storage.remove("removed")
        eventually(lambda: results == [errno.EIO])
    results.clear()
    async with stalled("kept", range(0, 80 * 8192, 8192)):  # More than a ublk device has in flight.
        os.kill(await storage.daemon_pid(), signal.SIGKILL)
    assert results == [True] * 80


async def test_a_second_client_adopts_and_concurrent_callers_get_their_own_answers(
    storage: Storage, home: Path
) -> None:
    async def use(name: str) -> None:
        async with new_device(adopted, name) as fd:
            os.pwrite(fd, b"a" * 512, 0)
        assert await adopted.seal(name, name) == (name,)

    async with open_storage(home, storage.transport) as adopted, trio.open_nursery() as nursery:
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
    eventually(lambda: not ublk_traces(home))
    async with open_storage(home, storage.transport) as again, new_device(again, "disk") as fd:
        assert os.pread(fd, 512, 0) == b"a" * 512


async def test_a_killed_keeper_is_replaced(storage: Storage) -> None:
    daemon = await storage.daemon_pid()
    async with new_device(storage, "disk") as fd:
        os.pwrite(fd, b"a" * 512, 0)
        os.kill(int(status_of(daemon, "PPid")), signal.SIGKILL)
        for _ in range(10_000):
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
        eventually(lambda: {status_of(each.id, "State") for each in psutil.Process(daemon).threads()} == {"T"})
        with monkeypatch.context() as patch, pytest.raises(errors.Unavailable, match="did not answer"):
            patch.setattr(client, "REQUEST_SECONDS_MAX", 0.1)
            await storage.create("late", MIB, [], writable=True)
    finally:
        os.kill(daemon, signal.SIGCONT)
    assert await storage.devices() == {}
