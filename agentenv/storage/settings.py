"""The operator's `[backend.oss]`, `[image.cache.remote_blocks]` and `[p2p]` sections, and the S3 client."""

import re
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta
from obstore import exceptions
from obstore.store import S3Store

from agentenv import errors

if TYPE_CHECKING:
    from obstore.store import S3Credential

CREDENTIAL_PROCESS_SECONDS_MAX = 30
UNDATED_CREDENTIAL_SECONDS = 900  # Then the process is asked again, so that rotated keys are noticed.

_VIRTUAL_HOSTED = (".amazonaws.com", ".aliyuncs.com", ".myqcloud.com")

Gigabytes = Annotated[float, Meta(ge=0, le=10**9)]


class RemoteBlocksConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    max_size_gb: Gigabytes = 10


class P2pConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    enabled: bool = False
    listen_addr: str = "0.0.0.0:7070"
    peers: tuple[str, ...] = ()  # The same on every node, and so with this one too.
    fetch_timeout_ms: Annotated[int, Meta(gt=0, le=50_000)] = 5000

    def __post_init__(self) -> None:
        for address in (self.listen_addr, *self.peers):
            match = re.fullmatch(r"(?:[A-Za-z0-9._-]+|\[[0-9A-Fa-f:]+\]):([0-9]{1,5})", address)
            if not match or not 0 < int(match[1]) < 65536:
                raise ValueError(f"an address must be like 10.0.0.1:7070, not {address!r}")


class OssConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    endpoint: Annotated[str, Meta(pattern=r"(?i)^https?://[^/@\s]+/?$")]
    bucket: Annotated[str, Meta(pattern=r"^[A-Za-z0-9._-]+$")]
    region: Annotated[str, Meta(min_length=1)]
    prefix: str = ""
    credential_process: str = ""  # Beats the keys below.
    access_key_id: str = ""
    access_key_secret: str = ""
    security_token: str = ""
    addressing_style: Literal["virtual", "path"] | None = None
    cache_max_size_gb: Gigabytes | None = None  # If set, it bounds the one block cache too.

    def __post_init__(self) -> None:
        # With neither, the client would go looking for a cloud's metadata service.
        if not (shlex.split(self.credential_process) or (self.access_key_id and self.access_key_secret)):
            raise ValueError("set credential_process, or access_key_id and access_key_secret")

    def __repr__(self) -> str:
        return f"OssConfig({self.endpoint}, {self.bucket})"


class Sources(msgspec.Struct, frozen=True):
    """What the fetcher needs to know to reach remote layers."""

    oss: OssConfig | None = None
    remote_blocks: RemoteBlocksConfig = RemoteBlocksConfig()
    insecure_registries: tuple[str, ...] = ()
    docker_config: str = ""
    version: Literal[1] = 1

    @property
    def cache_bytes_max(self) -> int:
        bounds = (self.remote_blocks.max_size_gb, self.oss.cache_max_size_gb if self.oss else None)
        return int(min(bound for bound in bounds if bound is not None) * 2**30)


class Login(msgspec.Struct, frozen=True):
    """A user's credentials for a registry."""

    username: str
    password: str
    version: Literal[1] = 1

    def __repr__(self) -> str:
        return "Login(...)"


class _Printed(msgspec.Struct, frozen=True, rename="pascal"):
    access_key_id: str
    access_key_secret: str | None = None
    secret_access_key: str | None = None
    security_token: str | None = None
    session_token: str | None = None
    expiration: datetime | None = None


def open_store(config: OssConfig, *, retries: int = 10) -> S3Store:
    """A client whose keys are relative to `prefix`. Call it inside `reporting_store_errors`."""
    endpoint = urlsplit(config.endpoint)
    names_bucket = endpoint.netloc.startswith(f"{config.bucket}.")
    detected = "virtual" if names_bucket or (endpoint.hostname or "").endswith(_VIRTUAL_HOSTED) else "path"
    is_virtual = (config.addressing_style or detected) == "virtual"
    host = f"{config.bucket}.{endpoint.netloc}" if is_virtual and not names_bucket else endpoint.netloc
    return S3Store(
        config.bucket,
        prefix=config.prefix.strip("/") or None,
        endpoint=f"{endpoint.scheme}://{host}",
        region=config.region,
        virtual_hosted_style_request=is_virtual,
        credential_provider=partial(_credential, config),
        client_options={"allow_http": endpoint.scheme == "http", "timeout": "10m", "read_timeout": "30s"},
        retry_config={"max_retries": retries, "retry_timeout": timedelta(minutes=2)},
    )


@contextmanager
def reporting_store_errors(key: str) -> Iterator[None]:
    """The client's own errors quote the store's answer, which can repeat a key or a token."""
    try:
        yield
    except (FileNotFoundError, exceptions.NotFoundError):
        raise errors.NotFound(f"the object store has no {key}") from None
    except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError) as error:
        raise errors.Forbidden(f"the object store denies access to {key}; {_advice(error)}") from None
    except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
        raise errors.Conflict(f"{key} in the object store was changed by somebody else") from None
    except exceptions.BaseError as error:
        if "416 Range Not Satisfiable" in str(error):
            raise errors.Damaged(f"{key} in the object store is cut short") from None
        raise errors.Unavailable(f"the object store fails or does not answer for {key}; {_advice(error)}") from None


def _advice(error: Exception) -> str:
    return "its credential_process fails" if "credential_process" in str(error) else "check [backend.oss]"


def _credential(config: OssConfig) -> "S3Credential":
    printed = _Printed(config.access_key_id, config.access_key_secret, security_token=config.security_token)
    if command := shlex.split(config.credential_process):
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=CREDENTIAL_PROCESS_SECONDS_MAX,
                check=True,
            )
            printed = msgspec.json.decode(done.stdout.decode("utf-8-sig"), type=_Printed)
        except (OSError, ValueError, subprocess.SubprocessError, msgspec.DecodeError) as error:
            raise errors.Unavailable(f"credential_process gave no credentials: {type(error).__name__}") from None
    expiry = printed.expiration or datetime.now(UTC) + timedelta(seconds=UNDATED_CREDENTIAL_SECONDS)
    return {
        "access_key_id": printed.access_key_id,
        "secret_access_key": printed.access_key_secret or printed.secret_access_key or "",
        "token": printed.security_token or printed.session_token or None,
        "expires_at": expiry.astimezone(UTC),
    }
