"""Watching a directory with inotify."""

import ctypes
import errno
import os
import struct
from collections import deque
from contextlib import suppress
from select import EPOLLIN

from agentenv.guest import wire
from agentenv.guest.entries import describe, require_directory, size_bound, walk
from agentenv.guest.failures import CLOSED, DONE, Refused, Reply, failure, printable
from agentenv.guest.handles import Handle
from agentenv.guest.loop import Job, Loop
from agentenv.guest.users import Users
from agentenv.linux import checked, libc

EVENTS_MAX = 16384  # Unread, for one watcher. The reader is told if more were dropped.

_MODIFY, _ATTRIB, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x2, 0x4, 0x40, 0x80, 0x100, 0x200
_DELETE_SELF, _OVERFLOW, _IGNORED, _ONLYDIR, _ISDIR = 0x400, 0x4000, 0x8000, 0x1000000, 0x40000000
_KINDS: dict[int, wire.EventKind] = {
    _CREATE: "create",
    _MOVED_TO: "create",
    _MODIFY: "write",
    _ATTRIB: "chmod",
    _DELETE: "remove",
    _DELETE_SELF: "remove",
    _MOVED_FROM: "rename",
}
_HEADER = struct.Struct("iIII")
_READ_BYTES = 8192
_OVERFLOWED = wire.Failed("resource_exhausted", f"events were dropped: over {EVENTS_MAX} were waiting to be read")


class Watcher(Handle):
    def __init__(self, loop: Loop, users: Users, path: str, request: wire.Watch, reply: Reply) -> None:
        """Answers the request once it is armed."""
        require_directory(path)
        self._loop = loop
        self._users = users
        self._root = path
        self._request = request
        self._directories: dict[int, str] = {}  # By watch descriptor.
        self._events: deque[wire.FileEvent] = deque()
        self._trouble: wire.Failed | None = None  # Told once, after the events before it.
        self._waiting: deque[Reply] = deque()
        self._fd = checked(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC), "start a watcher")
        loop.watch(self._fd, EPOLLIN, self._on_ready)
        loop.start(self._arm(reply))

    def read_events(self, wait: bool, reply: Reply) -> None:
        self._on_ready(0)  # A request just before this one may have caused some.
        if wait:
            self._waiting.append(reply)
            self._deliver()
        else:
            reply(self._next_answer())

    def outlive_session(self) -> bool:
        self._waiting.clear()
        return self._request.lasting

    def close(self) -> None:
        while self._waiting:
            self._waiting.popleft()(CLOSED)
        self._loop.unwatch(self._fd)
        os.close(self._fd)
        self._fd = -1

    def _arm(self, reply: Reply) -> Job:
        try:
            yield from self._cover(self._root, is_new=False)
        except Exception as error:
            reply(failure(error))
        else:
            reply(DONE if self._fd >= 0 else CLOSED)

    def _cover_later_directory(self, path: str, is_new: bool) -> Job:
        try:
            yield from self._cover(path, is_new)
        except Exception as error:
            self._trouble = failure(error)
        self._deliver()

    def _cover(self, top: str, is_new: bool) -> Job:
        """In a new directory, report what was made before the watch was in place."""
        self._add(top)
        for found in walk(top) if self._request.recursive else ():
            if found:
                path, is_directory = found
                if is_directory:
                    self._add(path)
                if is_new:
                    self._record(path, "create")
                    with suppress(OSError):
                        if not is_directory and not os.path.islink(path) and os.path.getsize(path):
                            self._record(path, "write")
            yield
            if self._fd < 0:
                return

    def _add(self, path: str) -> None:
        descriptor = libc.inotify_add_watch(self._fd, os.fsencode(path), sum(_KINDS) | _ONLYDIR)
        if descriptor < 0 and ctypes.get_errno() == errno.ENOSPC:
            raise Refused("resource_exhausted", f"too many directories are watched to add {path}")
        with suppress(FileNotFoundError, NotADirectoryError):  # It went away meanwhile.
            self._directories[checked(descriptor, f"watch {path}")] = path

    def _drop(self, top: str) -> None:
        for descriptor, path in list(self._directories.items()):
            if f"{path}/".startswith(f"{top}/"):
                libc.inotify_rm_watch(self._fd, descriptor)
                del self._directories[descriptor]

    def _on_ready(self, _events: int) -> None:
        try:
            data = os.read(self._fd, _READ_BYTES)
        except BlockingIOError:
            return
        position = 0
        while position < len(data):
            descriptor, mask, _, size = _HEADER.unpack_from(data, position)
            position += _HEADER.size + size
            self._on_event(descriptor, mask, os.fsdecode(data[position - size : position].rstrip(b"\0")))
        self._deliver()

    def _on_event(self, descriptor: int, mask: int, name: str) -> None:
        directory = self._directories.get(descriptor)
        if mask & _OVERFLOW:
            self._trouble = _OVERFLOWED
        elif mask & _IGNORED:
            self._directories.pop(descriptor, None)
        # What happens to a subdirectory itself is also reported by its parent.
        elif directory and (name or directory == self._root) and (kind := _KINDS.get(mask & ~_ISDIR)):
            path = os.path.join(directory, name) if name else directory
            self._record(path, kind)
            if mask & _ISDIR and self._request.recursive:
                if kind == "create":
                    self._loop.start(self._cover_later_directory(path, is_new=bool(mask & _CREATE)))
                elif kind == "rename":
                    self._drop(path)

    def _record(self, path: str, kind: wire.EventKind) -> None:
        if len(self._events) >= EVENTS_MAX:
            self._trouble = _OVERFLOWED
        if self._trouble:
            return
        entry = None
        if self._request.entries and kind in ("create", "write", "chmod"):
            with suppress(OSError):
                entry = describe(path, self._users.accounts())
        self._events.append(wire.FileEvent(printable(path[len(self._root) :].lstrip("/") or "."), kind, entry))

    def _deliver(self) -> None:
        while self._waiting and (self._events or self._trouble):
            self._waiting.popleft()(self._next_answer())

    def _next_answer(self) -> wire.Answer:
        if self._trouble and not self._events:
            trouble, self._trouble = self._trouble, None
            return trouble
        batch: list[wire.FileEvent] = []
        size = 0
        while self._events and size < wire.CHUNK_BYTES_MAX:
            batch.append(event := self._events.popleft())
            size += 16 + len(event.name.encode()) + (size_bound(event.entry) if event.entry else 0)
        return wire.FileEvents(batch)
