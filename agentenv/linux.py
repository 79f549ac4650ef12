"""System calls that Python 3.11 lacks. Both the host and the guest use them."""

import ctypes
import os
import struct

CLONE_NEWNS = 0x00020000
CLONE_NEWIPC = 0x08000000
CLONE_NEWNET = 0x40000000

MS_RDONLY = 1
MS_NOSUID = 2
MS_NODEV = 4
MS_NOEXEC = 8
MS_REMOUNT = 32
MS_NOATIME = 1024
MS_BIND = 4096
MS_REC = 16384
MS_PRIVATE = 1 << 18
MNT_DETACH = 2

_SYS_PIVOT_ROOT = 155
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

# linux/seccomp.h and linux/filter.h
_SYS_SECCOMP, _SET_MODE_FILTER, _SPEC_ALLOW = 317, 1, 0x4
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_X86_64, _ALLOW = 0xC000003E, 0x7FFF0000

libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int, what: str) -> int:
    """Return a libc call's result, or raise its errno."""
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{what}: {os.strerror(number)}")
    return result


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    result = libc.mount(os.fsencode(source), os.fsencode(target), kind.encode(), flags, options.encode())
    checked(result, f"mount {source} on {target}")


def detach_mount(target: str) -> None:
    checked(libc.umount2(os.fsencode(target), MNT_DETACH), f"unmount {target}")


def pivot_root(new_root: str, put_old: str) -> None:
    checked(libc.syscall(_SYS_PIVOT_ROOT, os.fsencode(new_root), os.fsencode(put_old)), f"pivot_root to {new_root}")


def unshare(flags: int) -> None:
    """Move the calling thread into new namespaces."""
    checked(libc.unshare(flags), "unshare")


def setns(fd: int, kind: int) -> None:
    """Move the calling thread into an existing namespace."""
    checked(libc.setns(fd, kind), "setns")


def filter_calls(call: int, arguments: dict[int, int], action: int, flags: int = 0) -> int:
    """Take a seccomp action on one system call, if it has these arguments by position. It is no wall: all else passes.

    It holds for the calling thread, and for all that this starts from now on.
    """
    words = {0: call, 4: _X86_64}  # By offset in `struct seccomp_data`.
    for position, value in arguments.items():
        words[20 + 8 * position], words[16 + 8 * position] = divmod(value, 1 << 32)
    code = []
    for left, (offset, value) in zip(reversed(range(len(words))), words.items(), strict=True):
        code += [(_LOAD, 0, 0, offset), (_JUMP_IF_EQUAL, 0, 2 * left + 1, value)]
    code += [(_RETURN, 0, 0, action), (_RETURN, 0, 0, _ALLOW)]
    packed = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in code))
    program = struct.pack("HP", len(code), ctypes.addressof(packed))
    return checked(libc.syscall(_SYS_SECCOMP, _SET_MODE_FILTER, flags | _SPEC_ALLOW, program), f"filter call {call}")


def keep_freed_memory() -> None:
    """By default glibc hands large buffers back to the kernel at once, and the next one is faulted in page by page."""
    libc.mallopt(_M_MMAP_THRESHOLD, 4 << 20)
    libc.mallopt(_M_TRIM_THRESHOLD, 8 << 20)
