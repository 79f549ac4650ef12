"""Starting a program as a user, inside a cgroup, without ever copying the interpreter."""

import ctypes
import fcntl
import os
import struct
import termios
from array import array
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from agentenv.guest import wire
from agentenv.guest.failures import Refused
from agentenv.guest.tools import SHELL, TOOLS
from agentenv.guest.users import User
from agentenv.linux import libc

_RESETIDS, _SETSIGMASK, _SETSCHEDULER, _SETSID, _SETCGROUP = 0x01, 0x08, 0x20, 0x80, 0x100
_ATTRIBUTES_BYTES, _ACTIONS_BYTES = 336, 80
_IUTF8 = 0o40000


class Child(NamedTuple):
    pid: int
    outputs: dict[int, wire.Stream]  # Our ends, by descriptor. None of them blocks.
    input: int | None


class _Strings:
    """A C array of C strings. ctypes would make a new type for each length, which is slow."""

    def __init__(self, strings: tuple[str, ...]) -> None:
        self._block = os.fsencode("\0".join(strings))
        sizes = [len(string) + 1 for string in self._block.split(b"\0")]
        if len(sizes) != len(strings):
            raise Refused("invalid_argument", "an argument or a variable holds a zero byte")
        self._block_array = array("B", self._block + b"\0")
        pointers = array("Q", accumulate(sizes, initial=self._block_array.buffer_info()[0]))
        pointers[-1] = 0
        self.pointers = pointers.tobytes()


class _Actions:
    """What the child does between changing its user and running the program."""

    def __init__(self, cwd: str, stdio: tuple[int, ...] | str) -> None:
        self.buffer = ctypes.create_string_buffer(_ACTIONS_BYTES)
        libc.posix_spawn_file_actions_init(self.buffer)
        if isinstance(stdio, str):  # Opening it, as the leader of a new session, makes it the controlling terminal.
            libc.posix_spawn_file_actions_addopen(self.buffer, 0, stdio.encode(), os.O_RDWR, 0)
            stdio = (0, 0, 0)
        for target, source in enumerate(stdio):
            libc.posix_spawn_file_actions_adddup2(self.buffer, source, target)
        libc.posix_spawn_file_actions_addchdir_np(self.buffer, os.fsencode(cwd))

    def __del__(self) -> None:
        libc.posix_spawn_file_actions_destroy(self.buffer)


# One command is much like the last, down to the numbers of its descriptors.
_actions = lru_cache(maxsize=8)(_Actions)
_environment = lru_cache(maxsize=2)(_Strings)


class Spawner:
    def __init__(self) -> None:
        self._null = os.open("/dev/null", os.O_RDONLY)
        self._pid = array("i", [0])
        self._pid_pointer = ctypes.c_void_p(self._pid.buffer_info()[0])
        self._attributes = ctypes.create_string_buffer(_ATTRIBUTES_BYTES)
        libc.posix_spawnattr_init(self._attributes)  # No signal is blocked, and scheduling is normal.
        libc.posix_spawnattr_setflags(self._attributes, _RESETIDS | _SETSIGMASK | _SETSCHEDULER | _SETSID | _SETCGROUP)

    def spawn(self, request: wire.Start, user: User, env: dict[str, str], cwd: str, cgroup: int) -> Child:
        ours: list[int] = []
        theirs: list[int] = []
        outputs: dict[int, wire.Stream]
        stdio: tuple[int, ...] | str
        try:
            if request.terminal:
                stdio = _open_terminal(request.terminal, ours, theirs)
                outputs = {ours[0]: "pty"}
            else:
                for child_reads in (False, False, True) if request.stdin else (False, False):
                    pipe = os.pipe()
                    ours.append(pipe[child_reads])
                    theirs.append(pipe[not child_reads])
                stdio = (theirs[2] if request.stdin else self._null, theirs[0], theirs[1])
                outputs = {ours[0]: "stdout", ours[1]: "stderr"}
            for fd in ours:
                os.set_blocking(fd, False)
            for fd in theirs:
                os.fchown(fd, user.uid, -1)  # Or the user could not open /dev/stdout.
            pid = self._run(request.command, user, env, cwd, stdio, cgroup)
        except Exception:
            theirs += ours
            raise
        finally:
            for fd in theirs:
                os.close(fd)
        return Child(pid, outputs, ours[-1] if request.terminal or request.stdin else None)

    def _run(
        self,
        command: wire.Command,
        user: User,
        env: dict[str, str],
        cwd: str,
        stdio: tuple[int, ...] | str,
        cgroup: int,
    ) -> int:
        program = _find_program(command.program, env["PATH"])
        arguments = _Strings((program, *command.args))
        environment = _environment(tuple(map("=".join, env.items())))
        actions = _actions(cwd, stdio)
        libc.posix_spawnattr_setcgroup_np(self._attributes, cgroup)
        try:
            # posix_spawn cannot choose a user, but it can make the real one effective.
            os.setgroups(user.groups)
            os.setresgid(user.gid, 0, 0)
            os.setresuid(user.uid, 0, 0)
            error = libc.posix_spawn(
                self._pid_pointer,
                os.fsencode(program),
                actions.buffer,
                self._attributes,
                arguments.pointers,
                environment.pointers,
            )
        finally:
            os.setresuid(0, 0, 0)
            os.setresgid(0, 0, 0)
        if error:
            raise OSError(error, f"cannot run {program} as {user.name} in {cwd}: {os.strerror(error)}")
        return self._pid[0]


def resize_terminal(fd: int, size: tuple[int, int]) -> None:
    columns, rows = size
    if not (0 <= columns <= 0xFFFF and 0 <= rows <= 0xFFFF):
        raise Refused("invalid_argument", f"a terminal cannot have {columns} columns and {rows} rows")
    fcntl.ioctl(fd, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


def _open_terminal(size: tuple[int, int], ours: list[int], theirs: list[int]) -> str:
    """Add the master twice, to read and to write, and the slave once. Return the slave's path."""
    master, slave = os.openpty()
    ours.append(master)
    theirs.append(slave)
    ours.append(os.dup(master))
    resize_terminal(master, size)
    modes = termios.tcgetattr(slave)
    modes[0] |= _IUTF8
    termios.tcsetattr(slave, termios.TCSANOW, modes)
    return os.readlink(f"/proc/self/fd/{slave}")


def _find_program(program: str, search_path: str) -> str:
    if program == "/bin/bash" and not os.access(program, os.X_OK):  # E2B's clients ask for it whatever the image.
        return _search("bash", search_path) or _search("sh", f"/bin:{search_path}") or TOOLS + SHELL
    if found := program if "/" in program else _search(program, search_path):
        return found
    raise Refused("not_found", f"no program '{program}' is on the PATH")


def _search(program: str, search_path: str) -> str | None:
    for directory in search_path.split(":"):
        candidate = f"{directory}/{program}"
        if os.access(candidate, os.X_OK) and os.path.isfile(candidate):
            return candidate
    return None
