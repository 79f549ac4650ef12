"""The block engine and its records, with no transport."""

import errno
import itertools
import os
import random
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import pytest

from agentenv import errors, linux
from agentenv.storage import cache, dead_space, layers, lsmt, protocol, remote, upper
from agentenv.storage.devices import Device, Devices
from agentenv.storage.stacks import Stacks
from tests.remote_layers import Node, blob_at, packed, running_node

MIB = 1 << 20
SIZE = MIB // 4
MOVES = {"write": 60, "discard": 20, "seal": 3, "merge": 1, "reopen": 3, "offload": 3, "download": 1, "evict": 1}


def load(home: Path) -> Devices:
    for name in ("devices", "layers"):
        (home / name).mkdir(parents=True, exist_ok=True)
    return Devices(home / "devices", Stacks((home / "layers").resolve(), lambda job: job()))


def open_disk(home: Path, size: int = SIZE, upper_bytes_max: int | None = None) -> Device:
    """The home's one device, as a new daemon would find or make it."""
    devices = load(home)
    devices.create(protocol.Create("disk", size, (), True, upper_bytes_max))
    return devices.get("disk")


def reopen(home: Path, disk: Device) -> Device:
    disk.image().close()
    return open_disk(home)


def read(disk: Device, offset: int = 0, size: int = SIZE) -> bytes:
    buffer = bytearray(b"?" * size)
    disk.image().read_into(memoryview(buffer), offset)
    return bytes(buffer)


def write(disk: Device, data: bytes, offset: int = 0) -> None:
    disk.image().write(memoryview(data), offset)


def allocated_bytes(home: Path) -> int:
    return sum(path.stat().st_blocks * 512 for path in (home / "devices").iterdir())


@pytest.fixture(scope="module")
def node(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Node]:
    with running_node(tmp_path_factory.mktemp("home")) as node:
        yield node


@pytest.mark.parametrize("seed", range(8))
def test_an_image_equals_a_byte_array(seed: int, node: Node, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    for shared in ("layers", "remote-blocks"):
        shutil.rmtree(node.home / shared, ignore_errors=True)
    (node.home / "layers").mkdir()
    (tmp_path / "layers").symlink_to(node.home / "layers")
    monkeypatch.setattr(dead_space, "DEAD_BYTES_KEPT", 16384)
    monkeypatch.setattr(dead_space, "PUNCH_BYTES_MAX", 8192)
    monkeypatch.setattr(upper, "LOG_SPARE_BYTES", -4096)  # Rewrites the log every few records.
    rng, model, disk = random.Random(seed), bytearray(SIZE), open_disk(tmp_path)
    for step in range(600):
        offset = rng.randrange(0, SIZE, rng.choice([512, 4096]))
        size = min(SIZE - offset, rng.choice([512, 4096, 512 * rng.randint(1, 128)]))
        match rng.choices(list(MOVES), list(MOVES.values()))[0]:
            case "write":
                model[offset : offset + size] = data = rng.randbytes(size)
                write(disk, data, offset)
            case "discard":
                model[offset : offset + size] = bytes(size)
                disk.image().discard(offset, size)
            case "seal":
                disk.seal(f"sealed{step}")
            case "merge" if names := disk.record.layers:
                kept = rng.randrange(len(names))
                layers.merge([node.home / "layers" / name for name in names[kept:]], tmp_path / f"layers/merged{step}")
                disk.rebase((*names[:kept], f"merged{step}"))
            case "offload" if names := disk.record.layers:
                layer, stored = node.home / "layers" / rng.choice(names), tmp_path / f"blob{step}"
                is_compressed = remote.is_remote(layer) or rng.random() < 0.7
                remote.link(packed(layer, stored) if is_compressed else blob_at(shutil.copy(layer, stored)), layer)
                disk = reopen(tmp_path, disk)
            case "download" if names := disk.record.layers:
                remote.download(node.home / "layers" / rng.choice(names))
            case "evict":
                shutil.rmtree(cache.directory_of(node.home), ignore_errors=True)
            case "reopen":
                disk = reopen(tmp_path, disk)
        assert read(disk) == model, f"step {step}"
        offset = rng.randrange(0, SIZE - 8192, 512)
        assert read(disk, offset, 8192) == model[offset : offset + 8192], f"step {step}"


def dies_at(line: int, action: Callable[[], object]) -> bool:
    """Run `action` in a child that vanishes at its nth line of code that touches files. False if it got to the end."""
    lines = itertools.count()

    def trace(frame: FrameType, event: str, _: object) -> Any:
        if not frame.f_code.co_filename.endswith(("devices.py", "upper.py")) or frame.f_code.co_name == "_map":
            return None
        if event == "line" and next(lines) == line:
            os._exit(9)
        return trace

    if (child := os.fork()) == 0:
        status = 1
        try:
            sys.settrace(trace)
            action()
            status = 0
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 9)
    return status == 9


def test_dying_at_any_line_of_a_seal_loses_nothing(tmp_path: Path) -> None:
    outcomes = set()
    for line in itertools.count():
        disk = open_disk(home := tmp_path / str(line))
        write(disk, b"a" * 1024)
        died = dies_at(line, lambda disk=disk: disk.seal("layer"))  # type: ignore[misc]
        disk = reopen(home, disk)
        outcomes.add(disk.record.layers)
        assert os.listdir(home / "layers") == list(disk.record.layers)
        write(disk, b"b" * 512, 512)
        disk.seal("layer")
        disk = reopen(home, disk)
        assert (disk.record.layers, read(disk, 0, 1024)) == (("layer",), b"a" * 512 + b"b" * 512)
        disk.remove()
        assert os.listdir(home / "devices") == []
        if not died:
            break
    assert outcomes == {(), ("layer",)}


def test_dying_at_any_line_of_a_first_write_leaves_it_whole_or_absent(tmp_path: Path) -> None:
    outcomes = set()
    for line in itertools.count():
        disk = open_disk(home := tmp_path / str(line))
        died = dies_at(line, lambda disk=disk: write(disk, b"a" * 8192))  # type: ignore[misc]
        disk = reopen(home, disk)
        write(disk, b"b" * 512, 8192)
        disk = reopen(home, disk)
        outcomes.add(read(disk, 0, 8704))
        disk.remove()
        if not died:
            break
    assert outcomes == {bytes(8192) + b"b" * 512, b"a" * 8192 + b"b" * 512}


def test_rewriting_for_ever_takes_bounded_space(tmp_path: Path) -> None:
    disk = open_disk(tmp_path)
    for round_number in range(200):
        write(disk, bytes([round_number]) * SIZE)
    assert allocated_bytes(tmp_path) < dead_space.DEAD_BYTES_KEPT + MIB
    assert read(disk) == bytes([199]) * SIZE


def test_rewriting_single_sectors_across_restarts_takes_bounded_space(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(dead_space, "DEAD_BYTES_KEPT", 32768)
    monkeypatch.setattr(upper, "LOG_SPARE_BYTES", 4096)
    rng, disk = random.Random(0), open_disk(tmp_path)
    for step in range(5000):
        write(disk, b"a" * rng.choice([512, 512, 1536, 4096]), 512 * rng.randrange(8))
        if step % 50 == 0:
            disk = reopen(tmp_path, disk)
    assert allocated_bytes(tmp_path) < SIZE


def test_discarding_for_ever_takes_bounded_space(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(upper, "LOG_SPARE_BYTES", 4096)
    disk = open_disk(tmp_path)
    for _ in range(3000):
        disk.image().discard(0, 512)
    assert allocated_bytes(tmp_path) <= 24576


def test_an_upper_stops_at_its_limit_until_something_is_discarded(tmp_path: Path) -> None:
    disk = open_disk(tmp_path, 16 * MIB, upper_bytes_max=MIB)
    with pytest.raises(OSError, match="limit") as refusal:
        for offset in range(0, 2 * MIB, 4096):
            write(disk, b"a" * 4096, offset)
    assert refusal.value.errno == errno.ENOSPC
    assert 0.9 * MIB < offset < MIB
    disk.image().discard(0, SIZE)
    write(disk, b"b" * 4096, offset)
    assert read(disk, offset - 4096, 8192) == b"a" * 4096 + b"b" * 4096


@pytest.fixture
def small_disk(tmp_path: Path) -> Iterator[Path]:
    linux.mount("tmpfs", str(tmp_path), "tmpfs", options="size=1m")
    yield tmp_path
    linux.detach_mount(str(tmp_path))


def test_a_full_host_disk_fails_the_change_and_harms_nothing(small_disk: Path) -> None:
    disk = open_disk(small_disk)
    write(disk, b"a" * SIZE)
    disk.seal("first")
    write(disk, b"b" * 4096)
    with (small_disk / "filler").open("wb", buffering=0) as filler:
        filler.write(bytes(MIB))
    with pytest.raises(OSError, match="No space"):
        write(disk, b"c" * 8192)
    with pytest.raises(OSError, match="No space"):
        disk.seal("second")
    with pytest.raises(errors.NoSpace, match="layer merged"):
        layers.merge([small_disk / "layers/first"], small_disk / "layers/merged")
    assert os.listdir(small_disk / "layers") == ["first"]
    disk = reopen(small_disk, disk)
    (small_disk / "filler").unlink()
    disk.seal("second")
    assert read(reopen(small_disk, disk)) == b"b" * 4096 + b"a" * (SIZE - 4096)


def test_a_record_file_stays_small_however_often_it_changes(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("agentenv.storage.devices.RECORD_FILE_BYTES_MAX", 1000)
    disk = open_disk(tmp_path)
    for number in range(20):
        write(disk, bytes([number]) * 512)
        disk.seal(str(number))
        assert (tmp_path / f"devices/{disk.node}.device").stat().st_size <= 1000
        disk = reopen(tmp_path, disk)
        assert (len(disk.record.layers), read(disk, 0, 512)) == (number + 1, bytes([number]) * 512)


def test_a_stack_stops_at_its_depth_limit(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(lsmt, "LAYERS_MAX", 1)
    disk = open_disk(tmp_path)
    write(disk, b"a" * 512)
    disk.seal("first")
    write(disk, b"b" * 512)
    with pytest.raises(errors.TooLarge, match="merge"):
        disk.seal("second")
    assert read(reopen(tmp_path, disk), 0, 512) == b"b" * 512


def test_a_record_of_another_version_is_left_alone_and_strays_are_swept(tmp_path: Path) -> None:
    disk = open_disk(tmp_path)
    record = tmp_path / f"devices/{disk.node}.device"
    record.write_text(record.read_text().replace('"version":1', '"version":2'))
    (tmp_path / "devices/7.device").write_text('\n{"name":')
    (tmp_path / "devices/8.0.data").touch()
    assert load(tmp_path).by_name == {}
    assert os.listdir(tmp_path / "devices") == [record.name]
