"""Where the Firecracker binary comes from: a pinned release, or the operator. Every call blocks."""

import hashlib
import re
import shutil
import tarfile
import tempfile
from pathlib import Path
from typing import IO, NamedTuple

import httpx
import structlog

from agentenv.errors import AgentEnvError, Damaged, Invalid, Unavailable
from agentenv.files import creating
from agentenv.vmm.debian import run

OLDEST_VERSION = (1, 16, 1)  # Earlier ones advance a restored guest's clock, or can lose its vsock.
ARCHIVE_BYTES_MAX = 256 << 20
SILENCE_SECONDS_MAX = 60

log = structlog.get_logger()


class Release(NamedTuple):
    url: str
    sha256: str
    member: str


PINNED = Release(
    "https://github.com/firecracker-microvm/firecracker/releases/download/v1.16.1/firecracker-v1.16.1-x86_64.tgz",
    "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6",
    "release-v1.16.1-x86_64/firecracker-v1.16.1-x86_64",
)


def find_binary(own: Path | None, deps: Path, release: Release = PINNED) -> Path:
    """The operator's own if there is one. The release is downloaded once and kept."""
    if own:
        require_usable(own)
        return own
    binary = deps / f"firecracker-{release.sha256[:12]}"
    if not binary.exists():
        log.info("downloading Firecracker", url=release.url)
        deps.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=deps) as archive, creating(binary) as scratch:
            _download(release, archive)
            with tarfile.open(fileobj=archive) as files, scratch.open("wb") as target:
                source = files.extractfile(release.member)
                assert source
                shutil.copyfileobj(source, target)
            scratch.chmod(0o755)
    return binary


def require_usable(binary: Path) -> None:
    setting = f"machine.firecracker_path is {binary}"
    if not binary.is_file():
        raise Invalid(f"{setting}, which is not a file")
    try:
        said = run(binary, "--version").decode(errors="replace")
    except (OSError, AgentEnvError) as error:
        raise Invalid(f"{setting}, which does not run: {error}") from None
    if not (found := re.match(r"Firecracker v(\d+)\.(\d+)\.(\d+)", said)):
        raise Invalid(f"{setting}, which is not Firecracker")
    if tuple(map(int, found.groups())) < OLDEST_VERSION:
        raise Invalid(f"{setting}, which is {found[0]}; the oldest that works is {'.'.join(map(str, OLDEST_VERSION))}")


def _download(release: Release, archive: IO[bytes]) -> None:
    digest, remedy = hashlib.sha256(), "download it yourself and set machine.firecracker_path"
    try:
        with httpx.stream("GET", release.url, follow_redirects=True, timeout=SILENCE_SECONDS_MAX) as response:
            if not response.is_success:
                raise Unavailable(f"{release.url} gave status {response.status_code}; {remedy}")
            for piece in response.iter_bytes():
                digest.update(piece)
                archive.write(piece)
                if archive.tell() > ARCHIVE_BYTES_MAX:
                    break
    except httpx.HTTPError as error:
        raise Unavailable(f"cannot download {release.url}: {error}; {remedy}") from None
    if digest.hexdigest() != release.sha256:
        raise Damaged(f"{release.url} has the SHA-256 {digest.hexdigest()}, not {release.sha256}; it was not used")
    archive.seek(0)
