"""What the user sees. Guests and other users write some of it, so none of it may hold a terminal's controls."""

import json
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Literal

import click

CELL_CHARACTERS_MAX = 80
PROGRESS_BYTES_MIN = 1024 * 1024  # Less is over before a bar could be read.

Form = Literal["table", "json", "ids"]
Columns = Mapping[str, Callable[[Any], object]]


def printable(text: object) -> str:
    """On one line, with controls, and the marks that reorder text, as escapes such as `\\x1b`."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))


def say(text: str, *, aside: bool = False) -> None:
    """Lines of text, without their colours. An aside goes to stderr, where a script will not take it for the result."""
    lines = re.sub(r"\x1b\[[0-9;]*m", "", text).expandtabs().split("\n")
    click.echo("\n".join(map(printable, lines)), err=aside)


def complain(error: Exception) -> None:
    if isinstance(error, OSError) and error.strerror:
        say(f"aenv: {f'{error.filename}: ' if error.filename else ''}{error.strerror}", aside=True)
    else:
        say(f"aenv: {error}", aside=True)


def show_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))  # Which escapes all but printable ASCII.


def show(form: Form, items: Sequence[Any], columns: Columns) -> None:
    """The first column identifies an item."""
    if form == "json":
        show_json(items)
    elif form == "ids":
        for identifier in map(next(iter(columns.values())), items):
            click.echo(printable(identifier))
    else:
        click.echo("\n".join(table(items, columns)))


def table(items: Sequence[Any], columns: Columns) -> list[str]:
    rows = [list(columns)]
    for item in items:
        first, *others = ("-" if (value := of(item)) in (None, "") else printable(value) for of in columns.values())
        rows.append([first, *map(_shortened, others)])
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    return [
        "   ".join(cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in rows
    ]


def pairs(mapping: Mapping[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in mapping.items())


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def when(timestamp: str) -> str:
    seconds = (datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds()
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        if count := int(abs(seconds) // length):
            return f"{count}{unit} ago" if seconds > 0 else f"in {count}{unit}"
    return "now"


class Progress:
    """A bar on stderr for bytes that pass, if that is a terminal and there are enough of them."""

    def __init__(self, label: str, total_bytes: int | None) -> None:
        self._done = 0
        is_shown = sys.stderr.isatty() and (total_bytes is None or total_bytes >= PROGRESS_BYTES_MIN)
        self._bar = click.progressbar(
            iter(int, 1),  # Of no length, for when the total is unknown.
            length=total_bytes,
            label=printable(label),
            file=sys.stderr,
            hidden=not is_shown,
            item_show_func=lambda _: size(self._done),
            width=0,
        )

    def __enter__(self) -> "Progress":
        self._bar.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.render_finish()

    def counting(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            yield chunk
            self._done += len(chunk)
            self._bar.update(len(chunk))


def _shortened(cell: str) -> str:
    return cell if len(cell) <= CELL_CHARACTERS_MAX else f"{cell[: CELL_CHARACTERS_MAX - 3]}..."


def _width(cell: str) -> int:
    if cell.isascii():
        return len(cell)
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in cell if not unicodedata.combining(each))
