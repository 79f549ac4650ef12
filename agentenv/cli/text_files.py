"""The text files that users write for us, however their editor saved them."""

import io
import json
import os
import re
from pathlib import Path
from typing import Any

from agentenv.cli.failures import Failure

BYTES_MAX = 4 * 1024 * 1024  # As much as a request may carry.


def read_text(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(BYTES_MAX + 1)
    if len(content) > BYTES_MAX:
        raise Failure(f"{path} is over the limit of {BYTES_MAX} bytes")
    try:
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()  # UTF-8, or PowerShell's 16.
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise Failure(f"line {line} of {path} is not UTF-8 text; save the file as UTF-8") from None


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    import tomllib

    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise Failure(f"{path} is not valid TOML: {error}") from None


def read_variables(path: Path) -> dict[str, str]:
    """A `.env` file. Nothing in a value is expanded, and a name alone takes its value from our environment."""
    from dotenv.parser import parse_stream

    variables = {}
    for binding in parse_stream(io.StringIO(read_text(path))):
        name, (text, line) = binding.key, binding.original
        if binding.error or (name is not None and not re.fullmatch(r"[\w.-]+", name)):
            line += text[: -len(text.lstrip())].count("\n")
            raise Failure(f"line {line} of {path} is not NAME=value")  # It is not quoted, since it may be a secret.
        if name and (value := os.environ.get(name) if binding.value is None else binding.value) is not None:
            variables[name] = value
    return variables
