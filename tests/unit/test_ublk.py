"""What only the ublk transport has. `test_storage_daemon.py` holds what it shares with FUSE."""

import errno
import mmap
import os
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil
import pytest

from agentenv import errors, linux
from agentenv.storage import files, ublk_disks, ublk_kernel
from agentenv.storage.choice import StorageConfig, choose_transport
from agentenv.storage.ublk_host import Host
from tests.remote_layers import Node, new_content, running_node
from tests.running_server import eventually
from tests.transports import needs_ublk, ublk_traces

MIB = 1 << 20
NOBODY = 65534


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with running_node(tmp_path_factory.mktemp("home"), "ublk") as node:
        yield node
    eventually(lambda: not ublk_traces(node.home))


def in_sysfs(fd):
    number = os.fstat(fd).st_rdev
    return Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve()


def id_of(fd):
    return int(in_sysfs(fd).name.removeprefix("ublkb"))


def spares(node):
    return {int(path.stem) for path in Host(node.home).directory.glob("*.spare")}


def kill_keeper_and_daemon(node):
    daemon = psutil.Process(node.daemon_pid())
    keeper = daemon.parent()
    keeper.suspend()
    for process in (daemon, keeper):
        process.kill()
    eventually(lambda: not psutil.pid_exists(keeper.pid))


def test_without_the_driver_auto_is_fuse_and_ublk_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(ublk_kernel, "CONTROL", str(tmp_path / "absent"))
    assert choose_transport(StorageConfig()) == "fuse"
    with pytest.raises(errors.Invalid, match=r"storage\.transport.*ublk_drv"):
        choose_transport(StorageConfig("ublk"))


@needs_ublk
def test_with_the_driver_auto_is_ublk():
    assert [choose_transport(StorageConfig(each)) for each in ("auto", "ublk", "fuse")] == ["ublk", "ublk", "fuse"]


@needs_ublk
def test_a_device_is_a_spare_that_is_never_used_again(node):
    layer = node.layer_of(content := new_content(MIB))
    with node.device(layer):
        eventually(lambda: len(spares(node)) == ublk_disks.SPARES_PER_SIZE)
    before = spares(node)
    with node.device(layer) as (_, fd):
        used = id_of(fd)
        assert used in before
        assert os.pread(fd, MIB, 0) == content
    eventually(lambda: used not in ublk_traces(node.home) and len(spares(node)) == ublk_disks.SPARES_PER_SIZE)


@needs_ublk
def test_only_root_finds_a_device_and_a_kept_descriptor_dies_with_it(node):
    def read_as_a_vmm(path, *fds):
        command = ["dd", f"if={path}", "count=1", "status=none"]
        return subprocess.run(command, pass_fds=fds, user=NOBODY, group=NOBODY, cwd="/", capture_output=True)

    with node.device(node.layer_of(b"a" * MIB)) as (_, fd):
        used, kept = id_of(fd), os.open(f"/proc/self/fd/{fd}", os.O_PATH)
        assert read_as_a_vmm(f"/proc/self/fd/{kept}", kept).stdout == b"a" * 512
        for path in (os.readlink(f"/proc/self/fd/{fd}"), f"/dev/ublkb{used}"):
            assert b"Permission denied" in read_as_a_vmm(path).stderr
    try:
        eventually(lambda: used not in ublk_traces(node.home))
        assert b"Permission denied" in read_as_a_vmm(f"/proc/self/fd/{kept}", kept).stderr
    finally:
        os.close(kept)


@needs_ublk
def test_the_host_reads_no_partition_table_of_a_guests(node):
    table = bytes(446) + bytes([0, 0, 0, 0, 0x83, 0, 0, 0, 8, 0, 0, 0, 8, 0, 0, 0]) + bytes(48) + b"\x55\xaa"
    with node.device(node.layer_of(table.ljust(MIB, b"\0")), writable=False) as (_, fd):
        assert os.pread(fd, 512, 0) == table
        assert not list(in_sysfs(fd).glob("ublkb*"))


@needs_ublk
def test_memory_is_read_once_for_all_who_map_it(node):
    with node.device(node.layer_of(content := new_content(4 * MIB)), writable=False) as (name, first):
        for fd in (first, node.open(name)):
            with mmap.mmap(fd, 4 * MIB, mmap.MAP_PRIVATE) as mapping:
                assert mapping[:] == content
                mapping[:4] = b"mine"
        os.close(fd)
        assert int((in_sysfs(first) / "stat").read_text().split()[2]) * 512 == 4 * MIB


@needs_ublk
def test_many_reads_at_once_each_get_their_own_data_or_error(node):
    def read_together(fd, blocks):
        """The daemon finds them all waiting, and so reads them as one batch."""
        daemon.suspend()
        try:
            reads = [threads.submit(os.pread, fd, 4096, block * 4096) for block in blocks]
            eventually(lambda: int((in_sysfs(fd) / "inflight").read_text().split()[0]) == len(blocks))
        finally:
            daemon.resume()
        return [read.exception().errno if read.exception() else read.result() for read in reads]

    layer, daemon = node.layer_of(content := new_content(MIB)), psutil.Process(node.daemon_pid())
    blocks = range(0, 256, 8)
    expected = [content[block * 4096 :][:4096] for block in blocks]
    with node.device(layer) as (_, fd), ThreadPoolExecutor(len(blocks)) as threads:
        os.pwrite(fd, b"w" * 512, 512)
        expected[0] = content[:512] + b"w" * 512 + content[1024:4096]
        assert read_together(fd, blocks) == expected
        os.truncate(layer, MIB // 2)
        assert read_together(fd, blocks) == expected[:16] + [errno.EIO] * 16


@needs_ublk
def test_a_file_can_be_had_beside_block_devices(node):
    layer = node.layer_of(content := new_content(MIB))
    node.create("file", MIB, [layer.name], writable=False, as_file=True)
    with node.device(layer) as (_, block), open(node.open("file"), "rb") as file:
        assert stat.S_ISBLK(os.fstat(block).st_mode)
        assert (os.fstat(file.fileno()).st_size, file.read()) == (MIB, content)
    node.remove("file")


@needs_ublk
def test_devices_outlive_all_processes_and_a_stop_removes_its_own_only(node, tmp_path):
    other = Node(tmp_path, "ublk")
    try:
        other.create("disk", MIB, [], writable=True)
        with node.device(node.layer_of(b"a" * MIB)) as (_, ours), open(other.open("disk"), "r+b", 0) as theirs:
            os.pwrite(theirs.fileno(), b"b" * 512, 0)
            eventually(lambda: len(spares(other)) == ublk_disks.SPARES_PER_SIZE)
            kill_keeper_and_daemon(other)
            Node(tmp_path).daemon_pid()  # As the next server does.
            assert os.pread(theirs.fileno(), 512, 0) == b"b" * 512
            eventually(lambda: ublk_traces(tmp_path) == [id_of(theirs.fileno()), Host(tmp_path).directory])
            kill_keeper_and_daemon(other)
            Node(tmp_path).stop()  # As `uninstall` does.
            with pytest.raises(OSError):
                os.pwrite(theirs.fileno(), b"c" * 512, 0)
            assert os.pread(ours, 512, 0) == b"a" * 512
        eventually(lambda: not ublk_traces(tmp_path))
    finally:
        if ublk_traces(tmp_path):
            other.stop()


@needs_ublk
def test_a_write_waits_until_a_full_host_has_room(tmp_path):
    linux.mount("small", str(tmp_path), "tmpfs", options="size=1m")
    try:
        with running_node(tmp_path, "ublk") as node, ThreadPoolExecutor(1) as thread:
            node.create("disk", MIB, [], writable=True)
            with open(node.open("disk"), "r+b", 0) as disk:
                with pytest.raises(OSError, match="No space"):
                    (tmp_path / "filler").write_bytes(bytes(MIB))
                write = thread.submit(os.pwrite, disk.fileno(), b"a" * 8192, 0)
                try:
                    assert not wait([write], timeout=2).done
                finally:
                    (tmp_path / "filler").unlink()
                assert write.result() == 8192
                files.punch_hole(disk.fileno(), 0, 4096)
                assert os.pread(disk.fileno(), 8192, 0) == bytes(4096) + b"a" * 4096
    finally:
        linux.detach_mount(str(tmp_path))
