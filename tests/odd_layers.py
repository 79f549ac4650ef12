"""Layers with everything that is hard to unpack, all under /odd."""

import os
import random
import struct
from tarfile import BLKTYPE, CHRTYPE, FIFOTYPE, LNKTYPE, SYMTYPE

from agentenv.vmm.debian import run
from tests.registry import member, tar_of

NET_RAW = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)
ACL = struct.pack("<I" + "HHi" * 5, 2, 1, 6, -1, 2, 4, 77, 4, 4, -1, 16, 4, -1, 32, 4, -1)


def symlink(name, target):
    return member(name, type=SYMTYPE, linkname=target, mode=0o777)


def hard_link(name, target):
    return member(name, type=LNKTYPE, linkname=target)


def xattrs(values):
    return {f"SCHILY.xattr.{name}": value.decode(errors="surrogateescape") for name, value in values.items()}


def odd_layers(scratch):
    noise = random.Random(1).randbytes
    directories = ("", "opaque/", "opaque/sub/", "gone/", "gone/deep/", "real/", "becomes-file/", "many/", "late/")
    lower = [
        *(member(f"odd/{name}") for name in directories),
        member("odd/owned/", uid=70000, gid=4_000_000_000, mode=0o3770, pax_headers=xattrs({"user.old": b"1" * 500})),
        member("odd/empty"),
        member("odd/setuid", b"#!/bin/sh\n", mode=0o6755, uid=12, gid=34),
        member("odd/large", noise(3_000_001)),
        member("odd/striped", (noise(4096) + bytes(8192)) * 700),
        member("odd/striped-gone", (noise(4096) + bytes(4096)) * 400, pax_headers=xattrs({"user.x": noise(900)})),
        member("odd/capable", b"x", pax_headers=xattrs({"security.capability": NET_RAW, "user.big": noise(2000)})),
        member("odd/acl", b"x", pax_headers=xattrs({"system.posix_acl_access": ACL})),
        member("odd/old", mtime=-86400),
        member("odd/future", mtime=2**32 + 5),
        member("odd/fraction", mtime=1_700_000_000.25),
        member("odd/" + "n" * 255, b"long"),
        member(os.fsdecode(b"odd/caf\xe9 \n\xff"), b"latin"),
        member("odd/日本語", b"utf-8"),
        member("odd/char", type=CHRTYPE, devmajor=240, devminor=3),
        member("odd/block", type=BLKTYPE, devmajor=4000, devminor=70000),
        member("odd/fifo", type=FIFOTYPE),
        member("odd/linked", b"three names"),
        hard_link("odd/linked-2", "odd/linked"),
        hard_link("odd/gone/linked-3", "odd/linked"),
        symlink("odd/relative", "real"),
        symlink("odd/absolute", "/odd/real"),
        symlink("odd/climbing", "../../../../odd/real"),
        symlink("odd/far", "./" * 100 + "real"),
        symlink("odd/becomes-directory", "real"),
        *(symlink(f"odd/length-{length}", "t" * length) for length in (59, 60, 4095)),
        *(member(f"odd/{name}", b"lower") for name in ("opaque/a", "opaque/sub/a", "gone/deep/a", "late/a", "twice")),
        member("odd/becomes-file/a"),
        *(member(f"odd/many/filé-{number}", b"%d" % number) for number in range(600)),
    ]
    upper = [
        member("odd/opaque/.wh..wh..opq"),
        member("odd/opaque/b", b"upper"),
        member("odd/late/b", b"before the marker"),
        member("odd/late/.wh..wh..opq"),
        *(member(f"odd/.wh.{name}") for name in ("gone", "striped-gone", "never-there")),
        *(member(f"odd/many/.wh.filé-{number}") for number in range(0, 600, 2)),
        *(member(f"odd/{link}/by-{link}", b"through") for link in ("relative", "absolute", "climbing", "far")),
        member("odd/becomes-directory/"),
        member("odd/becomes-file", b"file"),
        member("odd/owned/", uid=5, mode=0o700, pax_headers=xattrs({"user.new": b"2"})),
        member("odd/twice", noise(20000)),
        member("odd/twice", b"the last one wins", pax_headers=xattrs({"user.y": noise(900)})),
        member("odd/.wh.twice"),
        hard_link("odd/linked-4", "odd/linked-2"),
        member("../../odd/clamped", b"inside"),
    ]
    (scratch / "odd").mkdir()
    with (scratch / "odd/sparse").open("wb") as file:
        for offset in (5000, 3 << 20, (3 << 20) + 9000):
            os.pwrite(file.fileno(), noise(700), offset)
        file.truncate(8 << 20)
    sparse = run("tar", "--create", "--sparse", "--hole-detection=raw", "--format=pax", "-C", scratch, "odd")
    return [tar_of(lower), tar_of(upper), sparse]
