"""The server's log: one line for each event, which says what request and sandbox it belongs to."""

import json
import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Literal

import msgspec
import structlog
from structlog.typing import EventDict, Processor

from agentenv.errors import Invalid

_FORMAT_VARIABLE = "AENV_LOG_FORMAT"
_FORMATS = {"auto": "auto", "json": "json", "text": "text", "compact": "text", "pretty": "text"}
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # But for tabs and line ends, which tracebacks have.

Origin = dict[str, Any]  # What a piece of work is for, as fields of the log.
_origin: ContextVar[Origin | None] = ContextVar("origin", default=None)


class LogConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format: Literal["auto", "json", "text"] = "auto"  # Text on a terminal, and otherwise JSON.
    level: Literal["debug", "info", "warning", "error"] = "info"


def origin() -> Origin:
    """What the running task works for. A message takes this with it to another actor."""
    return (_origin.get() or {}) | structlog.contextvars.get_contextvars()


@contextmanager
def working_for(fields: Origin) -> Iterator[None]:
    """Lines carry these fields until the block ends, also those of tasks begun in it. It takes the dict over."""
    token = _origin.set(fields)
    try:
        yield
    finally:
        _origin.reset(token)
        fields.clear()  # A task that outlives the block no longer works for it.


def start_afresh() -> None:
    """For an actor's task, which would otherwise inherit the fields of whoever first needed it."""
    _origin.set(None)
    structlog.contextvars.clear_contextvars()


def configure(config: LogConfig, environment: Mapping[str, str]) -> None:
    asked = environment.get(_FORMAT_VARIABLE, "").strip().lower() or config.format
    if asked not in _FORMATS:
        raise Invalid(f"{_FORMAT_VARIABLE} must be one of {', '.join(_FORMATS)}, not {asked!r}")
    is_terminal = sys.stderr.isatty()
    render: list[Processor] = [_as_json]
    if _FORMATS[asked] == "text" or (asked == "auto" and is_terminal):
        render = [_without_controls, structlog.dev.ConsoleRenderer(colors=is_terminal)]
    structlog.configure(
        processors=[
            _add_origin,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            # As plain text, since the richer forms show local variables, and some of those are secrets.
            structlog.processors.format_exc_info,
            *render,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(config.level),
        logger_factory=lambda *_: _Stderr(),
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_FromLibraries()], force=True)
    logging.captureWarnings(True)


def _add_origin(_logger: object, _method: str, line: EventDict) -> EventDict:
    return origin() | dict(line)


def _without_controls(_logger: object, _method: str, line: EventDict) -> EventDict:
    """Errors quote guests, who must not drive the operator's terminal."""
    return {
        key: _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], value) if isinstance(value, str) else value
        for key, value in line.items()
    }


def _as_json(_logger: object, _method: str, line: EventDict) -> str:
    first = {key: line[key] for key in ("timestamp", "level", "event")}
    # Not msgspec, which refuses the lone surrogates that stand for the bytes of an odd file name.
    return json.dumps(first | dict(line), default=str)


class _Stderr:
    """A log on a full disk must not fail whatever writes to it."""

    def _write(self, line: str) -> None:
        with suppress(OSError):
            os.write(2, f"{line}\n".encode(errors="replace"))

    debug = info = warning = error = critical = _write


class _FromLibraries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log = structlog.get_logger()
        write = log.error if record.levelno >= logging.ERROR else log.warning
        write(record.getMessage(), logger=record.name, exc_info=record.exc_info)
