"""An io_uring, by its two system calls. No library gives Python the commands that drivers such as ublk take.

One thread uses a ring. Entries pass to the kernel only inside `enter`, and x86-64 keeps loads in order, so nothing here
needs a memory barrier.
"""

import ctypes
import errno
import mmap
import os
import select
import struct

from agentenv import linux

_SYS_SETUP, _SYS_ENTER = 425, 426
_SIZED_COMPLETIONS, _NO_INTERRUPTS, _LONG_ENTRIES = 1 << 3, 1 << 8, 1 << 10
_WAIT, _WITH_TIMEOUT = 1, 8
_POLL, _READ, _COMMAND = 6, 22, 46
_ENTRIES_AT = 0x1000_0000

_SETUP = struct.Struct("<III108x")  # entries, completions, flags
_OFFSETS = struct.Struct("<44xI16xI12xII12xI")  # Of the tail and the array; of the completions' head, tail and array.
_ENTRY = struct.Struct("<B3xiI16xIQ8x80s")  # operation, descriptor, command, events to poll, key, the command's body
_READ_ENTRY = struct.Struct("<B3xiQQI4xQ88x")  # operation, descriptor, offset, address, size, key
_COMPLETION = struct.Struct("<Qi4x")  # key, result
_TIMEOUT = struct.Struct("<16xQqq")  # The address of the seconds and nanoseconds, which follow.
_COUNTER_MASK = 0xFFFF_FFFF


def address_of(buffer: bytearray | memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


class Ring:
    def __init__(self, entries: int, completions: int) -> None:
        """Both are powers of two. The kernel keeps completions that do not fit until there is room."""
        setup = bytearray(_SETUP.pack(0, completions, _SIZED_COMPLETIONS | _NO_INTERRUPTS | _LONG_ENTRIES))
        self._fd = linux.checked(linux.libc.syscall(_SYS_SETUP, entries, ctypes.c_long(address_of(setup))), "io_uring")
        tail, array, done_head, done_tail, self._done_at = _OFFSETS.unpack_from(setup)
        try:
            self._rings = mmap.mmap(self._fd, max(array + 4 * entries, self._done_at + _COMPLETION.size * completions))
            self._entries = mmap.mmap(self._fd, _ENTRY.size * entries, offset=_ENTRIES_AT)
        except OSError:
            os.close(self._fd)
            raise
        struct.pack_into(f"<{entries}I", self._rings, array, *range(entries))
        self._words = memoryview(self._rings).cast("I")
        self._tail, self._done_head, self._done_tail = tail // 4, done_head // 4, done_tail // 4
        self._entries_max, self._done_mask = entries, completions - 1
        self._pushed = self._unsent = 0
        self._timeout = bytearray(_TIMEOUT.size)

    def command(self, key: int, fd: int, command: int, body: bytes) -> None:
        """Queue a command for the driver behind `fd`."""
        _ENTRY.pack_into(self._entries, self._place(), _COMMAND, fd, command, 0, key, body)

    def poll(self, key: int, fd: int) -> None:
        """Queue a wait for `fd` to be readable."""
        _ENTRY.pack_into(self._entries, self._place(), _POLL, fd, 0, select.POLLIN, key, b"")

    def read(self, key: int, fd: int, buffer: memoryview, offset: int) -> None:
        """Queue a read. The buffer's memory must last until it completes."""
        _READ_ENTRY.pack_into(self._entries, self._place(), _READ, fd, offset, address_of(buffer), len(buffer), key)

    def submit(self) -> None:
        while self._unsent:
            self._enter(0, 0, None, None)

    def wait(self, seconds: float | None = None) -> list[tuple[int, int]]:
        """Submit, wait for something to complete, and return the key and result of all that has. May return none."""
        if seconds is None:
            self._enter(1, _WAIT, None, None)
        else:
            address = address_of(self._timeout)
            _TIMEOUT.pack_into(self._timeout, 0, address + 24, *divmod(int(seconds * 1e9), 10**9))
            self._enter(1, _WAIT | _WITH_TIMEOUT, ctypes.c_long(address), ctypes.c_long(24))
        words, head = self._words, self._words[self._done_head]
        count = (words[self._done_tail] - head) & _COUNTER_MASK
        rings, start, mask = self._rings, self._done_at, self._done_mask
        done = [_COMPLETION.unpack_from(rings, start + (place & mask) * 16) for place in range(head, head + count)]
        words[self._done_head] = (head + count) & _COUNTER_MASK
        return done

    def close(self) -> None:
        self._words.release()
        self._rings.close()
        self._entries.close()
        os.close(self._fd)

    def _place(self) -> int:
        """Where the next entry goes."""
        if self._unsent == self._entries_max:
            self.submit()
        self._pushed += 1
        self._unsent += 1
        return (self._pushed - 1) % self._entries_max * _ENTRY.size

    def _enter(self, wanted: int, flags: int, timeout: ctypes.c_long | None, size: ctypes.c_long | None) -> None:
        self._words[self._tail] = self._pushed & _COUNTER_MASK
        sent = linux.libc.syscall(_SYS_ENTER, self._fd, self._unsent, wanted, flags, timeout, size)
        if sent >= 0 or ctypes.get_errno() not in (errno.EINTR, errno.ETIME, errno.EBUSY, errno.EAGAIN):
            self._unsent -= linux.checked(sent, "io_uring_enter")
