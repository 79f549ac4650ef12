"""Which server to talk to, and with which key. A key that was stored for one server never goes to another."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import click

from agentenv.cli.failures import Failure
from agentenv.cli.text_files import read_text, read_toml

VERSION = 1
DEFAULT_ADDRESS = "127.0.0.1:8000"
DEFAULT_HOME = "/var/lib/aenv"
INSTALLED_CONFIG = "/etc/aenv/aenv.toml"


class Credentials(NamedTuple):
    url: str
    key: str
    source: str  # Of the key, for messages.


def checked(url: str, key: str, source: str) -> Credentials:
    if not re.fullmatch(r"[!-~]+", key := key.strip()):
        raise Failure(f"the API key from {source} is empty, or has white space or other than ASCII in it")
    return Credentials(_normal(url), key, source)


def find() -> Credentials:
    url, key = os.environ.get("AENV_URL"), os.environ.get("AENV_API_KEY")
    if key:
        saved = None if url else _saved()
        return checked(url or (saved.url if saved else local_url()), key, "AENV_API_KEY")
    for found in _stored():
        if not url or _normal(url) == found.url:
            return found
    raise Failure(f"there is no API key{f' for {url}' if url else ''}; run `aenv auth`, or set AENV_API_KEY")


def file() -> Path:
    return Path(click.get_app_dir("aenv")) / "credentials"


def save(credentials: Credentials) -> None:
    import tempfile

    url, key = json.dumps(credentials.url), json.dumps(credentials.key)
    file().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=file().parent, delete=False) as scratch:  # Its mode is 0600.
        scratch.write(f"version = {VERSION}\nurl = {url}\napi_key = {key}\n")
    os.replace(scratch.name, file())


def local_url() -> str:
    """That of the server on this host, which notes in its home where it listens."""
    address = os.environ.get("API_ADDR") or DEFAULT_ADDRESS
    with suppress(OSError, ValueError, KeyError, Failure):
        address = json.loads((_home() / "server.json").read_bytes())["api_addr"]
    host, _, port = address.rpartition(":")
    host = host.strip("[]")
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _stored() -> Iterator[Credentials]:
    if (url := os.environ.get("E2B_API_URL")) and (key := os.environ.get("E2B_API_KEY")):
        yield checked(url, key, "E2B_API_KEY")
    if saved := _saved():
        yield saved
    try:
        key_file = _home() / "secrets/api-key"
        if _home().exists() and not (_home() / "server.json").exists():  # Until then its address would be a guess.
            raise Failure("this host's server has not finished its first start, which takes a few minutes")
        yield checked(local_url(), read_text(key_file), str(key_file))
    except FileNotFoundError:  # There is no server, or it was given its key.
        pass
    except PermissionError:
        remedy = "use sudo, or save the key with `sudo aenv auth --export | aenv auth`"
        raise Failure(f"only root may read the key of this host's server; {remedy}") from None


def _saved() -> Credentials | None:
    try:
        saved = read_toml(file())
    except FileNotFoundError:
        return None
    if saved.get("version", VERSION) != VERSION:
        raise Failure(f"{file()} has version {saved['version']!r}, not {VERSION}; upgrade, or run `aenv auth`")
    url, key = saved.get("url"), saved.get("api_key")
    if not (isinstance(url, str) and isinstance(key, str)):
        raise Failure(f"{file()} needs `url` and `api_key`, in lower case and with quoted values; run `aenv auth`")
    return checked(url, key, str(file()))


def _home() -> Path:
    home, config = os.environ.get("AENV_HOME_PATH"), os.environ.get("AENV_CONFIG_PATH")
    if not home and (config or os.path.exists(INSTALLED_CONFIG)):
        home = read_toml(Path(config or INSTALLED_CONFIG)).get("home_path")
    return Path(str(home or DEFAULT_HOME))


def _normal(url: str) -> str:
    url = url.strip()
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        is_plain = re.fullmatch(r"[!-~]+", url) and not set("@?#") & set(url)
        if is_plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/')}"
    raise Failure(f"{url!r} is no URL of a server; one looks like http://{DEFAULT_ADDRESS}")
