"""Memory layers, against child processes that hold RAM as a VMM does."""

import os
import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest
import trio

from agentenv import errors
from agentenv.storage import layers, memory, remote
from agentenv.tasks import in_thread
from tests.remote_layers import new_content, packed, running_node

PAGE = 4096
PAGES = 4096
SIZE = PAGES * PAGE

HOLDER = f"""
import ctypes, mmap, os, sys
fd, offset = (os.open(sys.argv[1], os.O_RDONLY), {memory.FLAT_OFFSET}) if sys.argv[1:] else (-1, 0)
ram = mmap.mmap(fd, {SIZE}, mmap.MAP_PRIVATE, offset=offset)
ram.madvise(mmap.MADV_NOHUGEPAGE)
print(ctypes.addressof(ctypes.c_char.from_buffer(ram)), flush=True)
sys.stdin.read()
"""

Spawn = Callable[..., memory.Ram]


@pytest.fixture
def spawn() -> Iterator[Spawn]:
    """Start a process with anonymous RAM, or with a private mapping of a flat layer."""
    with ExitStack() as children:

        def start(*base: Path) -> memory.Ram:
            command = [sys.executable, "-S", "-c", HOLDER, *map(str, base)]
            child = children.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            assert child.stdout
            return memory.Ram(child.pid, int(child.stdout.readline()), SIZE)

        yield start


def poke(ram: memory.Ram, pages: dict[int, bytes]) -> None:
    with open(f"/proc/{ram.pid}/mem", "wb", buffering=0) as file:
        for number, content in pages.items():
            os.pwrite(file.fileno(), content, ram.address + number * PAGE)


def peek(ram: memory.Ram) -> bytes:
    with open(f"/proc/{ram.pid}/mem", "rb", buffering=0) as file:
        return os.pread(file.fileno(), SIZE, ram.address)


def save_flat(ram: memory.Ram, parent: list[Path], target: Path) -> Path:
    memory.start_flat(ram, memory.written_pages(ram), target).finish(parent)
    return target


@pytest.fixture
def base(spawn: Spawn, tmp_path: Path) -> Path:
    booted = spawn()
    poke(booted, {0: b"a" * PAGE * 10, 10: bytes(PAGE), PAGES - 1: b"z" * PAGE})
    return save_flat(booted, [], tmp_path / "base")


def test_a_flat_layer_is_sparse_and_maps_as_the_ram_it_came_from(spawn: Spawn, base: Path) -> None:
    assert peek(spawn(base)) == (b"a" * PAGE * 10).ljust(SIZE - PAGE, b"\0") + b"z" * PAGE
    assert memory.is_flat(base)
    assert (layers.stored_bytes(base), layers.virtual_bytes(base)) == (11 * PAGE, SIZE)
    assert base.stat().st_blocks * 512 < 20 * PAGE


def test_reading_a_page_does_not_count_as_writing_it(spawn: Spawn, base: Path) -> None:
    ram = spawn(base)
    peek(ram)
    poke(ram, {3: b"x", 2000: b"y"})
    assert memory.written_pages(ram).tolist() == [3, 2000]


def test_a_delta_stores_only_what_differs(spawn: Spawn, base: Path, tmp_path: Path) -> None:
    ram, delta = spawn(base), tmp_path / "delta"
    assert not memory.save_delta(ram, memory.written_pages(ram), [base], delta)
    poke(ram, {1: b"a", 500: b"\0"})
    assert not memory.save_delta(ram, memory.written_pages(ram), [base], delta)
    assert os.listdir(tmp_path) == ["base"]
    poke(ram, {2: bytes(PAGE), 3: b"new"})
    assert memory.save_delta(ram, memory.written_pages(ram), [base], delta)
    assert (layers.stored_bytes(delta), memory.is_flat(delta)) == (PAGE, False)
    memory.write_delta(clone := spawn(base), [delta])
    assert memory.written_pages(clone).tolist() == [2, 3]
    assert peek(clone) == peek(ram)


@pytest.mark.parametrize("seed", range(3))
def test_any_line_of_captures_restores_exactly(seed: int, spawn: Spawn, base: Path, tmp_path: Path) -> None:
    rng, ram, stack = random.Random(seed), spawn(base), [base]
    for step, kind in enumerate(["delta", "delta", "flat", "delta", "delta", "flat"]):
        contents = [bytes(PAGE), b"a" * PAGE, rng.randbytes(PAGE), rng.randbytes(8)]
        poke(ram, {number: rng.choice(contents) for number in rng.sample(range(PAGES), rng.choice([20, 2500]))})
        expected, target = peek(ram), tmp_path / f"layer{step}"
        if kind == "flat":
            flat = memory.start_flat(ram, memory.written_pages(ram), target)
            poke(ram, {7: rng.randbytes(PAGE)})  # The guest runs again before the layer is finished.
            flat.finish(stack)
            stack = [target]
        else:
            assert memory.save_delta(ram, memory.written_pages(ram), stack, target)
            stack.append(target)
        memory.write_delta(clone := spawn(stack[0]), stack[1:])
        assert peek(clone) == expected, f"step {step}"
        ram = rng.choice([ram, clone])


def test_a_flat_layer_hides_the_layers_below(spawn: Spawn, base: Path, tmp_path: Path) -> None:
    empty = save_flat(spawn(), [], tmp_path / "empty")
    memory.write_delta(clone := spawn(base), [base, empty])
    assert peek(clone) == bytes(SIZE)


def test_a_failed_or_discarded_capture_leaves_no_file(spawn: Spawn, base: Path, tmp_path: Path) -> None:
    poke(ram := spawn(base), {0: b"x"})
    pages, target = memory.written_pages(ram), tmp_path / "next"
    memory.start_flat(ram, pages, target).discard()
    with pytest.raises(errors.Damaged, match="missing"):
        memory.start_flat(ram, pages, target).finish([tmp_path / "absent"])
    with pytest.raises(errors.Damaged, match="bytes of RAM"):
        memory.save_delta(memory.Ram(ram.pid, ram.address, SIZE // 2), pages, [base], target)
    unmapped = memory.Ram(ram.pid, 0, SIZE)
    with pytest.raises(OSError, match="process_vm_readv"):
        memory.save_delta(unmapped, pages, [base], target)
    with pytest.raises(OSError, match="process_vm_readv"):
        memory.start_flat(unmapped, pages, target)
    assert os.listdir(tmp_path) == ["base"]


@pytest.mark.parametrize("count", [1, PAGES])
@pytest.mark.parametrize("call", ["save_delta", "write_delta"])
async def test_the_error_of_a_lost_vmm_keeps_no_layer_mapped(spawn: Spawn, tmp_path: Path, call, count) -> None:
    """It lives until the next collection, and so would the space of a deleted layer."""
    poke(ram := spawn(), dict.fromkeys(range(0, count, 2), b"x"))
    layer, lost = save_flat(ram, [], tmp_path / "layer"), memory.Ram(ram.pid, 0, SIZE)
    arguments = (memory.written_pages(ram), [layer], tmp_path / "next") if call == "save_delta" else ([layer],)
    with pytest.raises(errors.AgentEnvError, match="process_vm_") as held:
        await in_thread(getattr(memory, call), lost, *arguments)
    assert str(layer) not in await trio.Path("/proc/self/maps").read_text(), held


def test_remote_memory_layers_serve_every_call(spawn: Spawn, tmp_path: Path) -> None:
    with running_node(tmp_path / "home") as node:
        booted = spawn()
        poke(booted, {0: new_content(600 * PAGE), PAGES - 1: b"z" * PAGE})
        flat = save_flat(booted, [], node.new_path())
        ram = spawn(flat)
        poke(ram, {3: b"x", 5: bytes(PAGE), 1000: new_content(300 * PAGE)})
        memory.save_delta(ram, memory.written_pages(ram), [flat], delta := node.new_path())
        base, top = (node.linked(packed(layer, tmp_path / layer.name)) for layer in (flat, delta))
        assert not memory.is_flat(base)

        memory.write_delta(clone := spawn(flat), [top])
        assert peek(clone) == peek(ram)
        poke(clone, {4: b"y", 300: peek(ram)[300 * PAGE :][:PAGE], 310: bytes(PAGE)})
        memory.save_delta(clone, memory.written_pages(clone), [base, top], later := node.new_path())
        assert layers.stored_bytes(later) == 2 * PAGE  # Page 300 is as it was, but that is not worth a fetch.
        memory.write_delta(restored := spawn(), [base, top, later])
        assert peek(restored) == peek(clone)
        assert peek(spawn(save_flat(clone, [base, top], node.new_path()))) == peek(clone)

        remote.download(base)
        assert memory.is_flat(base)
        assert peek(spawn(base)) == peek(booted)
        assert base.stat().st_blocks * 512 < 620 * PAGE
