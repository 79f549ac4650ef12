"""Local files as the chunks of a request or a reply."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from agentenv.cli.api import CHUNK_BYTES
from agentenv.cli.display import Progress


def reading(file: IO[bytes], label: str) -> Iterator[bytes]:
    with Progress(label, os.fstat(file.fileno()).st_size) as progress:
        yield from progress.counting(iter(lambda: file.read(CHUNK_BYTES), b""))


def save(chunks: Iterable[bytes], target: Path, mode: int) -> None:
    """The file appears whole or not at all. A link in its place is replaced, not followed."""
    scratch = target.with_name(f".aenv-{os.urandom(6).hex()}")
    try:
        fd = os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from None
    try:
        with open(fd, "wb") as file:
            file.writelines(chunks)
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)
