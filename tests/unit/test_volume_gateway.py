"""The NFS server, given calls that no honest kernel sends, on a real volume."""

import os
import random
from contextlib import asynccontextmanager

import pytest
import trio

from agentenv.errors import Invalid, TooLarge
from agentenv.volumes import content, nfs, rpc
from agentenv.volumes.disk import Disk, make_image
from agentenv.volumes.gateway import Gateway
from agentenv.volumes.rpc import opaque, u32, u64

GETATTR, SETATTR, LOOKUP, READ, WRITE, CREATE, MKDIR, SYMLINK, LINK = 1, 2, 3, 6, 7, 8, 9, 10, 15
NOT_DIRECTORY, INVALID, NO_QUOTA, STALE = 20, 22, 69, 70
NO_CHANGES = u32(0) * 6


class Guest:
    def __init__(self, disk):
        @asynccontextmanager
        async def using(_):
            yield disk

        self.disk, self.gateway, self.xid = disk, Gateway({"mine"}, using), 0
        self.root = nfs.file_handle(disk, "mine", disk.root)

    def send(self, procedure, arguments):
        as_root = u32(rpc.AUTH_UNIX) + opaque(u32(0) * 5) + u32(0, 0)
        self.xid += 1
        return trio.run(self.gateway.answer, u32(self.xid, 0, 2, *nfs.PROGRAM, procedure) + as_root + arguments)[28:]

    def status(self, procedure, arguments):
        return int.from_bytes(self.send(procedure, arguments)[:4])

    def find(self, name):
        return opaque(rpc.Reader(self.send(LOOKUP, self.root + opaque(name))[4:]).opaque(64))


@pytest.fixture
def guest(tmp_path, request):
    make_image(tmp_path / "image", 16)
    disk = Disk(tmp_path / "image", b"key", getattr(request, "param", 0))
    yield Guest(disk)
    disk.close()


def test_no_name_or_link_leads_to_the_hosts_files(guest, tmp_path):
    (outside := tmp_path / "outside").write_text("the host's")
    before = outside.stat()
    assert guest.find(b"..") == guest.root
    assert guest.status(LOOKUP, guest.root + opaque(bytes(outside))) == INVALID
    for name, target in ((b"file", outside), (b"directory", tmp_path)):
        assert guest.status(SYMLINK, guest.root + opaque(name) + NO_CHANGES + opaque(bytes(target))) == 0
    link = guest.find(b"file")
    assert guest.status(LOOKUP, guest.find(b"directory") + opaque(b"outside")) == NOT_DIRECTORY
    assert guest.status(READ, link + u64(0) + u32(10)) == INVALID
    assert guest.status(WRITE, link + u64(0) + u32(1, 0) + opaque(b"x")) == INVALID
    assert guest.status(CREATE, guest.root + opaque(b"file") + u32(0, 0, 0, 0, 1) + u64(0) + u32(0, 0)) != 0
    assert guest.status(SETATTR, link + u32(1, 0o4777, 1, 5, 1, 5, 0, 2, 9, 0, 2, 9, 0, 0)) == 0
    assert guest.status(LINK, link + guest.root + opaque(b"again")) == 0
    assert os.lstat("again", dir_fd=guest.disk.root).st_uid == 5
    assert (outside.stat(), outside.read_text()) == (before, "the host's")


def test_a_handle_that_was_not_granted_is_stale(guest):
    assert guest.status(GETATTR, guest.root) == 0
    assert guest.status(GETATTR, nfs.file_handle(guest.disk, "other", guest.disk.root)) == STALE
    assert guest.status(GETATTR, guest.root[:-1] + bytes([guest.root[-1] ^ 1])) == STALE


def test_a_repeated_call_gets_the_first_reply(guest):
    make = guest.root + opaque(b"new") + NO_CHANGES
    assert guest.status(MKDIR, make) == 0
    guest.xid -= 1
    assert guest.status(MKDIR, make) == 0
    assert guest.status(MKDIR, make) != 0


@pytest.mark.parametrize("guest", [1 << 62], indirect=True)
def test_a_nearly_full_host_refuses_writes(guest):
    assert guest.status(MKDIR, guest.root + opaque(b"new") + NO_CHANGES) == NO_QUOTA


def test_a_listing_of_very_long_paths_is_refused(guest):
    directory = guest.root
    for _ in range(99):
        made = guest.send(MKDIR, directory + opaque(b"d" * 255) + NO_CHANGES)
        directory = opaque(rpc.Reader(made[8:]).opaque(64))
    assert len(content.listing(guest.disk, "/", 100)) == 99
    for number in range(800):
        assert guest.status(CREATE, directory + opaque(b"%d" % number) + u32(0) + NO_CHANGES) == 0
    with pytest.raises(TooLarge, match="characters of paths"):
        content.listing(guest.disk, "/", 100)
    content.remove(guest.disk, "/" + "d" * 255)
    assert content.listing(guest.disk, "/", 1) == []


def test_removing_goes_only_so_deep(guest):
    directory = guest.root
    for _ in range(content.REMOVAL_DEPTH_MAX + 1):
        directory = opaque(rpc.Reader(guest.send(MKDIR, directory + opaque(b"d") + NO_CHANGES)[8:]).opaque(64))
    with pytest.raises(Invalid, match="nested over"):
        content.remove(guest.disk, "/d")
    content.remove(guest.disk, "/d/d")


def test_any_arguments_get_a_reply_and_leak_no_descriptor(guest):
    guest.send(CREATE, guest.root + opaque(b"file") + u32(0) + NO_CHANGES)
    handles, choices = [guest.root, guest.find(b"file")], random.Random(1)
    pieces = [*handles, opaque(b"name"), opaque(b".."), opaque(b""), *map(u32, (0, 0, 0, 1, 1, 2, 7, 2**31, 2**32 - 1))]
    descriptors = len(os.listdir("/proc/self/fd"))
    statuses = {
        guest.status(choices.randrange(23), choices.choice(handles) + b"".join(choices.choices(pieces, k=12)))
        for _ in range(1500)
    }
    assert {0, NOT_DIRECTORY, INVALID} <= statuses
    assert len(os.listdir("/proc/self/fd")) <= descriptors
