"""What only the ublk transport has. `test_storage_daemon.py` holds what it shares with FUSE."""

import errno
import mmap
import os
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from agentenv import errors, linux
from agentenv.storage import choice, files, ublk_disks, ublk_host, ublk_kernel, ublk_probe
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


@pytest.fixture
def made_up_host(monkeypatch, tmp_path):
    """Ubuntu 24.04, whose driver is not loaded yet. Gives the commands that were run on it."""

    def run(*command):
        ran.append(" ".join(command))
        (tmp_path / "control").touch()

    ran = []
    (tmp_path / "ublks_max").write_text("64\n")
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(release="6.8.0-51-generic"))
    monkeypatch.setattr(choice, "_HOSTS_PID_NAMESPACE", os.stat("/proc/self/ns/pid").st_ino)
    monkeypatch.setattr(ublk_host, "_UDEV", tmp_path)
    monkeypatch.setattr(ublk_kernel, "CONTROL", str(tmp_path / "control"))
    monkeypatch.setattr(ublk_probe, "DEVICE_LIMIT", tmp_path / "ublks_max")
    monkeypatch.setattr(ublk_kernel, "controlling", lambda: nullcontext(SimpleNamespace(features=lambda: 0xFF)))
    monkeypatch.setattr(ublk_probe, "try_to_run", run)
    return ran


def test_the_drivers_limit_on_devices_is_raised_or_else_auto_is_fuse(made_up_host, monkeypatch):
    with monkeypatch.context() as read_only:
        read_only.setattr(Path, "write_text", lambda *_: os.close(-1))
        assert choose_transport(StorageConfig()) == "fuse"
        with pytest.raises(errors.Invalid, match="only 64 devices; load it with ublks_max=100000"):
            choose_transport(StorageConfig("ublk"))
    assert choose_transport(StorageConfig()) == "ublk"
    assert (made_up_host, ublk_probe.DEVICE_LIMIT.read_text()) == (["modprobe ublk_drv ublks_max=100000"], "100000")


def test_a_container_gets_ublk_only_by_asking(made_up_host, monkeypatch):
    monkeypatch.setattr(choice, "_HOSTS_PID_NAMESPACE", 0)
    assert [choose_transport(StorageConfig(each)) for each in ("auto", "ublk")] == ["fuse", "ublk"]


def test_udev_loads_todays_rule_before_there_is_a_device(made_up_host, tmp_path):
    (tmp_path / "devices").mkdir()
    (tmp_path / "devices/daemon.lock").touch()
    host = Host(tmp_path)
    host.directory = tmp_path / "nodes"
    host.prepare()
    (rule,) = (tmp_path / "rules.d").iterdir()
    rule.write_text("an earlier release's")
    host.prepare()
    host.prepare()
    assert made_up_host == ["udevadm control --reload"] * 2
    assert 'ENV{DM_UDEV_DISABLE_OTHER_RULES_FLAG}="1"' in rule.read_text()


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
