"""Real sandboxes on the transport that this host gets: ublk in the lab."""

import os
import stat
from pathlib import Path

import psutil

from tests.guest_commands import run
from tests.running_server import eventually
from tests.transports import TRANSPORTS

MIB = 1 << 20
ON_UBLK = "ublk" in TRANSPORTS


def is_served(status):
    """Whether an open file is one of a storage daemon's devices, on the expected transport."""
    return stat.S_ISBLK(status.st_mode) if ON_UBLK else status.st_ino >= 1 << 62


def devices_of(pid):
    """Writable ones, and read-only ones."""
    held = filter(is_served, (os.stat(path) for path in Path(f"/proc/{pid}/fd").iterdir()))
    modes = {status.st_ino: status.st_mode for status in held}
    writable = {inode for inode, mode in modes.items() if mode & stat.S_IWOTH}
    return writable, modes.keys() - writable


def daemon_of(server):
    (pid,) = (pid for pid, command in server.processes().items() if "agentenv.storage.daemon" in command)
    return psutil.Process(pid)


def upper_bytes(server):
    return sum(path.stat().st_blocks * 512 for path in (server.home / "devices").glob("*.data"))


def test_a_guests_disk_outlasts_the_daemon_and_its_discards_free_the_hosts(server, sandbox):
    run(sandbox, "echo kept > /note; sync", user="root")
    daemon_of(server).kill()
    assert run(sandbox, "echo more >> /note; sync; dd if=/note iflag=direct status=none", user="root").split() == [
        "kept",
        "more",
    ]
    before = upper_bytes(server)
    run(sandbox, "dd if=/dev/zero of=/big bs=1M count=24 oflag=direct status=none", user="root")
    assert upper_bytes(server) > before + 12 * MIB
    run(sandbox, "rm /big; sync; fstrim /", user="root")
    eventually(lambda: upper_bytes(server) < before + 12 * MIB)


def test_clones_have_a_disk_each_and_one_memory_device(server, sandbox, request):
    def forked(parent, count):
        children = parent.fork(count=count, timeout=1800, request_timeout=600)
        for child in children:
            request.addfinalizer(child.kill)
        return children

    # The daemon serves memory when a delta is too large to copy into each clone, and too small to be saved flat.
    run(
        sandbox,
        "mount -o remount,size=90% /dev/shm; yes one | dd of=/dev/shm/one bs=1M count=220 iflag=fullblock",
        user="root",
    )
    (large,) = forked(sandbox, 1)
    run(large, "yes two | dd of=/dev/shm/one bs=1M count=65 iflag=fullblock conv=notrunc", user="root")
    clones = forked(large, 2)

    (disk, memory), (other_disk, other_memory) = (devices_of(server.vmm_of(each)) for each in clones)
    assert len(disk) == len(other_disk) == len(memory) == 1
    assert disk != other_disk
    assert memory == other_memory
    daemon_of(server).kill()
    for clone in clones:
        assert run(clone, "head -c 4 /dev/shm/one; tail -c 4 /dev/shm/one", user="root").split() == ["two", "one"]
