"""What a request says before its body."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl

from agentenv.errors import Invalid

Scope = Mapping[str, Any]
Headers = list[tuple[bytes, bytes]]

_DIGITS_MAX = 18  # Any such number fits the channel's 64 bits.


class Request:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.is_websocket: bool = scope["type"] == "websocket"
        self.method: str = scope.get("method", "GET")
        self.headers: dict[bytes, bytes] = dict(scope["headers"])

    def header(self, name: bytes) -> str:
        """Empty if it is absent."""
        return self.headers.get(name, b"").decode("latin-1")

    def number(self, name: bytes) -> int | None:
        text = self.header(name)
        return whole_number(text, f"the header {name.decode()}") if text else None

    @property
    def has_no_body(self) -> bool:
        """Only HTTP/1 says so in its headers."""
        is_announced = b"transfer-encoding" in self.headers or self.headers.get(b"content-length", b"0") != b"0"
        return self.scope["http_version"] in ("1.0", "1.1") and not is_announced

    @cached_property
    def query(self) -> dict[str, str]:
        try:
            return dict(parse_qsl(self.scope["query_string"].decode(), errors="strict"))
        except UnicodeDecodeError:
            raise Invalid("the query string is not UTF-8") from None


def whole_number(text: str, what: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= _DIGITS_MAX):
        raise Invalid(f"{what} must be a whole number of at most {_DIGITS_MAX} digits")
    return int(text)
