"""The lines of a run's response, and how much of them a run may send. No I/O happens here."""

import json
import time
from collections.abc import Callable

OUTPUT_BYTES_MAX = 32 << 20  # For one run. It also bounds what waits in the server for a slow client.
ERROR_CHARACTERS_MAX = 64 << 10  # For each of an error's fields.

_ERROR_START = b'{"type": "error"'


def encode(kind: str, **fields: object) -> bytes:
    """In ASCII, since Python's client also splits lines at characters such as U+2028."""
    return json.dumps({"type": kind, **fields}, allow_nan=False).encode() + b"\n"


def text(stream: str, content: str) -> bytes:
    return encode(stream, text=content, timestamp=time.time_ns())


def error(name: str, value: str, traceback: str = "") -> bytes:
    return encode("error", name=_clip(name), value=_clip(value), traceback=_clip(traceback or f"{name}: {value}\n"))


def _clip(content: str) -> str:
    half = ERROR_CHARACTERS_MAX // 2
    return content if len(content) <= ERROR_CHARACTERS_MAX else f"{content[:half]}\n[...]\n{content[-half:]}"


class Output:
    """Passes on a run's lines until they reach the limit. After that, only one error gets through."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self.is_full = False
        self._write = write
        self._room_bytes = OUTPUT_BYTES_MAX
        self._has_failed = False

    def send(self, line: bytes) -> None:
        self._room_bytes -= len(line)
        is_error = line.startswith(_ERROR_START)
        if self._room_bytes >= 0 or (is_error and not self._has_failed):
            self._has_failed |= is_error
            self._write(line)
        elif not self.is_full:
            self.is_full = True
            self._write(
                text("stderr", f"[This run's output is over {OUTPUT_BYTES_MAX >> 20} MiB: the rest is dropped]\n")
            )
