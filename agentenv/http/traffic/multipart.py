"""The files in a `multipart/form-data` body that arrives in pieces. No I/O happens here."""

from typing import NamedTuple

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from agentenv.errors import Invalid

PART_HEADER_BYTES_MAX = 16 * 1024  # For each line. A file's name is its whole path.


class FileStart(NamedTuple):
    name: str


class Form:
    """Parts that are not named `file` are skipped."""

    def __init__(self, boundary: bytes) -> None:
        self._events: list[FileStart | bytes] = []
        self._header_name = self._header_value = self._disposition = b""
        self._in_file = False
        self._ended = False
        try:
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_field": self._on_header_name,
                    "on_header_value": self._on_header_value,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._on_headers_finished,
                    "on_part_data": self._on_data,
                    "on_end": self._on_end,
                },
                max_header_size=PART_HEADER_BYTES_MAX,
            )
        except FormParserError as error:
            raise Invalid(f"the multipart boundary is unusable: {error}") from None

    def feed(self, data: bytes) -> list[FileStart | bytes]:
        """Return what this piece holds: the starts of files, and bytes of the file that started last."""
        try:
            self._parser.write(data)
        except (FormParserError, UnicodeDecodeError) as error:
            raise Invalid(f"the multipart body is malformed: {error}") from None
        events, self._events = self._events, []
        return events

    def finish(self) -> None:
        if not self._ended:
            raise Invalid("the multipart body ends before its closing boundary")

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = self._header_value = b""

    def _on_headers_finished(self) -> None:
        options = parse_options_header(self._disposition)[1]
        self._disposition = b""
        self._in_file = options.get(b"name") == b"file"
        if self._in_file:
            self._events.append(FileStart(options.get(b"filename", b"").decode()))

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._in_file:
            self._events.append(data[start:end])

    def _on_end(self) -> None:
        self._ended = True
