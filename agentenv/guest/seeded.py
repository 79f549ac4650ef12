"""Randomness that follows a seed.

Linux mixes the CPU's counter into each reseed, so its own generator cannot be made to repeat. The agent answers in its
place: `getrandom` through a seccomp filter that commands inherit, and the two devices through CUSE. Each has a thread,
since the agent's loop could itself be the caller.
"""

import _random
import _thread
import errno
import fcntl
import itertools
import os
import stat
import struct
from collections import Counter
from contextlib import suppress
from pathlib import Path

from agentenv.linux import filter_calls

SESSIONS_MAX = 1024  # Remembered. An older one that draws again counts as new.
DRAW_BYTES_MAX = 32 * 1024 * 1024 - 1  # As in getrandom(2).

_REAL_DEVICES = {"/dev/random": os.makedev(1, 8), "/dev/urandom": os.makedev(1, 9)}
_DEVICE_NAME = "agentenv-random"

# linux/seccomp.h
_SYS_GETRANDOM, _NOTIFY = 318, 0x7FC00000
_NEW_LISTENER, _WAIT_KILLABLE_RECV = 0x8, 0x20
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTIFICATION = struct.Struct("QI20xQQ32x")  # Its id, the thread, and the first two arguments.
_RESPONSE = struct.Struct("QqiI")

# linux/fuse.h
_OPEN, _READ, _WRITE, _RELEASE, _INTERRUPT, _IOCTL = 14, 15, 16, 18, 36, 39
_REQUEST = struct.Struct("4xIQ16xI4x")  # The opcode, its id and the thread.
_SIZE = struct.Struct("16xI")  # Of a read or a write.
_TRANSFER_BYTES_MAX = 128 * 1024


class Seeded:
    def __init__(self) -> None:
        self.seed = b""
        self._device: int | None = None
        self._sessions: dict[bytes, tuple[int, Counter[bytes]]] = {}
        self._numbers = itertools.count()

    def follow(self, seed: bytes) -> None:
        """With no seed the kernel answers again. A filter cannot be removed, so it then passes calls on."""
        if seed and self._device is None:
            cuse = _create_device()
            _thread.start_new_thread(self._serve_device, (cuse,))
            calls = filter_calls(_SYS_GETRANDOM, {}, _NOTIFY, _NEW_LISTENER | _WAIT_KILLABLE_RECV)
            _thread.start_new_thread(self._serve_calls, (calls,))
            self._device = os.stat(f"/dev/{_DEVICE_NAME}").st_rdev
        self._sessions, self._numbers = {}, itertools.count()
        for path, real in _REAL_DEVICES.items():
            os.mknod(new := f"{path}.new", stat.S_IFCHR, self._device if seed and self._device else real)
            os.chmod(new, 0o666)
            os.rename(new, path)
        self.seed = seed

    def _draw(self, thread: int, size: int) -> bytes:
        """Each program of each command has its own stream, so that it does not matter which of them runs first."""
        head, _, tail = Path(f"/proc/{thread}/stat").read_bytes().rpartition(b")")
        program, session = head.partition(b"(")[2], tail.split()[3]
        if session not in self._sessions:
            self._sessions[session] = next(self._numbers), Counter()
            if len(self._sessions) > SESSIONS_MAX:
                del self._sessions[next(iter(self._sessions))]
        number, draws = self._sessions[session]
        draws[program] += 1
        key = struct.pack("32s16sQQ", self.seed, program, number, draws[program])
        return _random.Random(int.from_bytes(key)).getrandbits(8 * size).to_bytes(size)

    def _serve_calls(self, listener: int) -> None:
        while True:
            with suppress(OSError):  # The caller has been killed.
                fcntl.ioctl(listener, _RECEIVE, received := bytearray(_NOTIFICATION.size))
                call, thread, address, size = _NOTIFICATION.unpack(received)
                written = self._fill(thread, address, min(size, DRAW_BYTES_MAX)) if self.seed else 0
                fcntl.ioctl(listener, _SEND, bytearray(_RESPONSE.pack(call, written, 0, 0 if written else _CONTINUE)))

    def _fill(self, thread: int, address: int, size: int) -> int:
        """Returns 0 if the kernel should answer, as it does best for a bad address."""
        with suppress(Exception), open(f"/proc/{thread}/mem", "wb", buffering=0) as memory:
            return os.pwrite(memory.fileno(), self._draw(thread, size), address)
        return 0

    def _serve_device(self, cuse: int) -> None:
        while True:
            with suppress(OSError):  # The caller has been killed.
                request = os.read(cuse, 2 * _TRANSFER_BYTES_MAX)
                opcode, unique, thread = _REQUEST.unpack_from(request)
                if opcode == _READ:
                    _answer(cuse, unique, self._read(thread, *_SIZE.unpack_from(request, _REQUEST.size)))
                elif opcode == _WRITE:
                    _answer(cuse, unique, struct.pack("I4x", *_SIZE.unpack_from(request, _REQUEST.size)))
                elif opcode in (_OPEN, _RELEASE):
                    _answer(cuse, unique, bytes(16 if opcode == _OPEN else 0))
                elif opcode != _INTERRUPT:
                    _answer(cuse, unique, b"", errno.EINVAL if opcode == _IOCTL else errno.ENOSYS)

    def _read(self, thread: int, size: int) -> bytes:
        if self.seed:
            with suppress(Exception):  # Whatever has become of /proc, the reader must get an answer.
                return self._draw(thread, size)
        return os.urandom(size)


def _create_device() -> int:
    cuse = os.open("/dev/cuse", os.O_RDWR)
    _, unique, _ = _REQUEST.unpack_from(os.read(cuse, 2 * _TRANSFER_BYTES_MAX))
    settings = struct.pack("II8xII48x", 7, 31, _TRANSFER_BYTES_MAX, _TRANSFER_BYTES_MAX)
    _answer(cuse, unique, settings + f"DEVNAME={_DEVICE_NAME}\0".encode())
    return cuse


def _answer(cuse: int, unique: int, body: bytes, error: int = 0) -> None:
    os.write(cuse, struct.pack("IiQ", 16 + len(body), -error, unique) + body)
