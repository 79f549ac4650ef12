"""The S3 client: where it sends, with which credentials, and what its errors mean."""

import re
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import msgspec
from obstore import exceptions
from obstore.store import S3Store

from agentenv import errors
from agentenv.storage.settings import OssConfig

if TYPE_CHECKING:
    from obstore.store import S3Credential

CREDENTIAL_PROCESS_SECONDS_MAX = 30
UNDATED_CREDENTIAL_SECONDS = 900  # Then the process is asked again, so that rotated keys are noticed.

_VIRTUAL_HOSTED = (".amazonaws.com", ".aliyuncs.com", ".myqcloud.com")
_ADVICE = {  # By S3's error code.
    "AuthorizationHeaderMalformed": "check the region in [backend.oss]",
    "ExpiredToken": "renew the credentials of [backend.oss]",
    "NotImplemented": "it must take If-Match and If-None-Match on writes, which Alibaba's OSS, for one, does not",
    "RequestTimeTooSkewed": "set this host's clock",
    "SlowDown": "it asks for fewer requests",
}


class _Printed(msgspec.Struct, frozen=True, rename="pascal"):
    access_key_id: str
    access_key_secret: str | None = None
    secret_access_key: str | None = None
    security_token: str | None = None
    session_token: str | None = None
    expiration: datetime | None = None


def open_store(config: OssConfig, *, retries: int = 10) -> S3Store:
    """A client whose keys are relative to `prefix`. Call it inside `reporting_store_errors`."""
    endpoint, is_virtual = _addressed(config)
    return S3Store(
        config.bucket,
        prefix=config.prefix.strip("/") or None,
        aws_endpoint_url_s3=endpoint,  # AWS_ENDPOINT_URL_S3 in the environment would overrule a plain `endpoint`.
        region=config.region,
        virtual_hosted_style_request=is_virtual,
        disable_bulk_delete=True,  # Or even one object goes by DeleteObjects, which some stores lack.
        credential_provider=partial(_credential, config),
        client_options={"allow_http": endpoint.startswith("http:"), "timeout": "10m", "read_timeout": "30s"},
        retry_config={"max_retries": retries, "retry_timeout": timedelta(minutes=2)},
    )


@contextmanager
def reporting_store_errors(key: str) -> Iterator[None]:
    """The client's own errors quote the store's answer, which can repeat a key or a token."""
    try:
        yield
    except (FileNotFoundError, exceptions.NotFoundError) as error:
        if _code(error) == "NoSuchBucket":  # Also a 404, but nothing can be concluded about the object.
            raise errors.Unavailable("the object store has no such bucket; check [backend.oss]") from None
        raise errors.NotFound(f"the object store has no {key}") from None
    except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError) as error:
        raise errors.Forbidden(f"the object store denies access to {key}{_explained(error)}") from None
    except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
        raise errors.Conflict(f"{key} in the object store was changed by somebody else") from None
    except exceptions.BaseError as error:
        if "416 Range Not Satisfiable" in str(error):
            raise errors.Damaged(f"{key} in the object store is cut short") from None
        raise errors.Unavailable(f"the object store fails or does not answer for {key}{_explained(error)}") from None


def _addressed(config: OssConfig) -> tuple[str, bool]:
    """The URL to send to, and whether its host names the bucket."""
    endpoint = urlsplit(config.endpoint)
    names_bucket = endpoint.netloc.startswith(f"{config.bucket}.")
    # A wildcard certificate covers one label, and so no bucket with a dot in its name.
    is_customary = (endpoint.hostname or "").endswith(_VIRTUAL_HOSTED) and "." not in config.bucket
    is_virtual = config.addressing_style == "virtual" if config.addressing_style else names_bucket or is_customary
    host = f"{config.bucket}.{endpoint.netloc}" if is_virtual and not names_bucket else endpoint.netloc
    return f"{endpoint.scheme}://{host}", is_virtual


def _code(error: Exception) -> str:
    found = re.search("<Code>([A-Za-z]{1,64})</Code>", str(error))
    return found[1] if found else ""


def _explained(error: Exception) -> str:
    if "credential_process" in str(error):
        return "; its credential_process fails"
    code = _code(error)
    return f"{code and f' ({code})'}; {_ADVICE.get(code, 'check [backend.oss]')}"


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
