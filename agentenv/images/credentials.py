"""Registry credentials, and the operator's own from Docker's file and its helpers."""

import base64
import os
import re
from pathlib import Path

import msgspec
import trio

from agentenv.errors import AgentEnvError, Invalid
from agentenv.images.oci import decode
from agentenv.images.reference import DOCKER_HUB, registry_named
from agentenv.tasks import in_thread, within

IDENTITY_TOKEN = "<token>"  # As the user name, it says that the password is an OAuth refresh token.
HELPER_SECONDS_MAX = 30

_WHOLE_HOST = re.compile(r"(\w+://)?[^/]+(/v[12])?/?")


class Credentials(msgspec.Struct, frozen=True):
    username: str
    password: str

    def __repr__(self) -> str:
        return "Credentials(...)"

    def basic(self) -> str:
        return "Basic " + base64.b64encode(f"{self.username}:{self.password}".encode()).decode()


class _Login(msgspec.Struct, frozen=True):
    auth: bytes = b""  # In base64.
    username: str = ""
    password: str = ""
    identitytoken: str = ""


class _DockerConfig(msgspec.Struct, frozen=True, rename="camel"):
    auths: dict[str, _Login] | None = None
    cred_helpers: dict[str, str] | None = None
    creds_store: str = ""


class _HelperReply(msgspec.Struct, frozen=True, rename="pascal"):
    username: str
    secret: str


async def stored_for(registry: str, configured_file: str) -> Credentials | None:
    """Read at each pull, so that a `docker login` takes effect at once."""
    file = Path(configured_file or Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json"))
    if not configured_file and not await in_thread(file.exists):
        return None
    try:
        config = decode((await in_thread(file.read_bytes)).strip() or b"{}", _DockerConfig, str(file))
    except Invalid as error:
        raise AgentEnvError(str(error)) from None  # The operator's fault, not the caller's.
    helpers = {registry_named(name): helper for name, helper in (config.cred_helpers or {}).items()}
    if (helper := helpers.get(registry, config.creds_store)) and (found := await _ask_helper(helper, registry)):
        return found
    # Under longer paths are other secrets: a web login leaves `https://index.docker.io/v1/refresh-token`.
    logins = {registry_named(name): each for name, each in (config.auths or {}).items() if _WHOLE_HOST.fullmatch(name)}
    login = logins.get(registry, _Login())
    if login.identitytoken:
        return Credentials(IDENTITY_TOKEN, login.identitytoken)
    if login.auth:
        username, _, password = login.auth.decode(errors="replace").partition(":")
        return Credentials(username, password)
    return Credentials(login.username, login.password) if login.username else None


async def _ask_helper(helper: str, registry: str) -> Credentials | None:
    program = f"docker-credential-{helper}"
    server = "https://index.docker.io/v1/" if registry == DOCKER_HUB else registry
    try:
        with within(HELPER_SECONDS_MAX, lambda: AgentEnvError(f"{program} took over {HELPER_SECONDS_MAX} s")):
            done = await trio.run_process(
                [program, "get"], stdin=server.encode(), capture_stdout=True, capture_stderr=True, check=False
            )
    except OSError as error:
        raise AgentEnvError(f"Docker's credential file names {program}, which cannot run: {error.strerror}") from None
    if not done.returncode:
        reply = decode(done.stdout, _HelperReply, f"the answer of {program}")
        return Credentials(reply.username, reply.secret) if reply.secret else None
    if b"credentials not found" in done.stdout + done.stderr:
        return None
    raise AgentEnvError(f"{program} ended with status {done.returncode} when asked about {registry}")
