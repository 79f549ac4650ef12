"""What a build has said. It only grows, since clients read it by position."""

import time
from pathlib import Path
from typing import Literal

import msgspec

from agentenv import files
from agentenv.guest import wire
from agentenv.vmm.commands import Tail

OUTPUT_BYTES_MAX = 4 * 1024 * 1024  # Of commands' output. What the build itself says is always kept.
LINE_BYTES_MAX = 4096
_ENTRY_BYTES = 64

Level = Literal["debug", "info", "warn", "error"]


class Entry(msgspec.Struct, frozen=True, array_like=True):
    at: float
    level: Level
    step: str
    message: str


class _Stored(msgspec.Struct):
    entries: list[Entry]
    version: Literal[1] = 1


class BuildLog:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.step = "base"  # What the build is at.
        self._room_bytes = OUTPUT_BYTES_MAX

    def say(self, message: str, level: Level = "info") -> None:
        self.entries.append(Entry(time.time(), level, self.step, message[:LINE_BYTES_MAX]))

    def output(self, line: bytes) -> None:
        if self._room_bytes > 0:
            self._room_bytes -= len(line) + _ENTRY_BYTES
            self.say(line.decode(errors="replace"))
            if self._room_bytes <= 0:
                self.say(f"The log has reached {OUTPUT_BYTES_MAX} bytes, so further output is left out", "warn")

    @property
    def is_full(self) -> bool:
        return self._room_bytes <= 0

    def save(self, path: Path) -> None:
        files.write_durably(path, msgspec.json.encode(_Stored(self.entries)))


def load(path: Path) -> list[Entry]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Stored).entries
    except FileNotFoundError:
        return []


class Lines(Tail):
    """A sink that also puts one command's output in the log, line by line."""

    def __init__(self, log: BuildLog) -> None:
        super().__init__()
        self._log = log
        self._unfinished: dict[wire.Stream, bytes] = {}

    async def __call__(self, stream: wire.Stream, data: bytes) -> None:
        await super().__call__(stream, data)
        if not self._log.is_full:
            *lines, rest = (self._unfinished.pop(stream, b"") + data).split(b"\n")
            self._unfinished[stream] = rest[-LINE_BYTES_MAX:]
            for line in lines:  # Of a progress bar only the last state is kept.
                self._log.output(line.rstrip(b"\r").rpartition(b"\r")[2][:LINE_BYTES_MAX])

    def flush(self) -> None:
        for rest in filter(None, self._unfinished.values()):
            self._log.output(rest)
        self._unfinished.clear()
