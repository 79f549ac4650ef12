"""Reading a tar stream once, from front to back."""

import tarfile
from collections.abc import Iterator
from typing import IO, Any, BinaryIO, cast

from agentenv.errors import Invalid, TooLarge
from agentenv.storage.lsmt import BLOCK_BYTES

PIECE_BYTES = 1 << 20

# What `tarfile` raises for hostile headers.
DAMAGE = (tarfile.TarError, ValueError, ArithmeticError, RecursionError, IndexError)


class _Forward:
    """A pipe as a file that seeks ahead, which is much faster than `tarfile`'s own stream mode."""

    def __init__(self, stream: BinaryIO, header_bytes_max: int) -> None:
        self._stream, self._position, self._header_bytes_max = stream, 0, header_bytes_max
        self.member_start = 0

    def read(self, size: int) -> bytes:
        """Only headers are read this way. A member can have a chain of them, all of which `tarfile` keeps."""
        if size < 0 or self._position + size - self.member_start > self._header_bytes_max:
            raise TooLarge(f"a tar header claims more than the limit of {self._header_bytes_max} bytes")
        return self.take(size)

    def take(self, size: int) -> bytes:
        content = self._stream.read(size)
        self._position += len(content)
        return content

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise Invalid("a tar header has a negative size")
        while self._position < position and self.take(min(PIECE_BYTES, position - self._position)):
            pass


class _Member(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise Invalid(f"it is no tar archive, or a damaged one: {error}") from None  # `tarfile` would just stop.
        except tarfile.EmptyHeaderError:  # type: ignore[attr-defined]
            raise tarfile.EOFHeaderError from None  # type: ignore[attr-defined]

    def _proc_pax(self, archive: tarfile.TarFile) -> Any:
        """Docker ignores global headers. `tarfile` would gather them, and apply them to all later members."""
        if self.type == tarfile.XGLTYPE:
            return self._proc_builtin(archive)  # type: ignore[attr-defined]
        return super()._proc_pax(archive)  # type: ignore[misc]


class Members:
    def __init__(self, stream: BinaryIO, *, count_max: int, header_bytes_max: int) -> None:
        self._file, self._count_max = _Forward(stream, header_bytes_max), count_max
        self._archive = tarfile.TarFile(fileobj=cast(IO[bytes], self._file), tarinfo=_Member, encoding="utf-8")

    def __iter__(self) -> Iterator[tarfile.TarInfo]:
        for _ in range(self._count_max + 1):
            if not (member := self._archive.next()):
                return
            self._archive.members.clear()  # type: ignore[attr-defined]
            if member.type != tarfile.XGLTYPE:
                yield member
            self._file.seek(self._archive.offset)
            # Some tools leave out the last padding, and Docker allows that.
            self._archive.offset = self._file.member_start = self._file.tell()
        raise TooLarge(f"it has over {self._count_max} members")

    def pieces(self, member: tarfile.TarInfo) -> Iterator[tuple[int, bytes]]:
        """The current member's content, by offsets that are whole blocks, less the holes that the archive notes."""
        sparse: Any = member.sparse
        start, piece = 0, b""
        for offset, size in [(0, member.size)] if sparse is None else sparse:
            if size and not start + len(piece) <= offset <= offset + size <= member.size:
                raise Invalid("its map of holes is out of order")
            while size:
                if (block := offset - offset % BLOCK_BYTES) >= start + len(piece):  # They share no block.
                    if piece:
                        yield start, piece
                    start, piece = block, b""
                count = min(size, PIECE_BYTES - offset % PIECE_BYTES)
                if len(content := self._file.take(count)) < count:
                    raise Invalid("the archive ends in the middle of it")
                piece = piece.ljust(offset - start, b"\0") + content
                offset, size = offset + count, size - count
        yield start, piece
