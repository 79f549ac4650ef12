"""E2B's routes for secrets. A value goes in, and comes out only in a header that a network rule sets."""

import re
from datetime import datetime

from msgspec.structs import replace

from agentenv.actors.accounts import SECRET_ID_PREFIX, ChangeSecret, DeleteSecret, MakeSecret, Secret
from agentenv.errors import Invalid
from agentenv.http.control.routing import Call, Paging, Reply, Routes, Shape
from agentenv.http.control.shapes import moment
from agentenv.net.policy import CONTROL_CHARACTER

VALUE_BYTES_MAX = 32 * 1024
# E2B's limits.
NAME_CHARACTERS_MAX = 128
METADATA_ENTRIES_MAX = 32
METADATA_KEY_BYTES_MAX = 128
METADATA_VALUE_BYTES_MAX = 1024
METADATA_BYTES_MAX = 8192

route = Routes()


class SecretUpdate(Shape, frozen=True):
    value: str
    metadata: dict[str, str] | None = None

    def __post_init__(self) -> None:
        """No message quotes the value."""
        if not 0 < len(self.value.encode()) <= VALUE_BYTES_MAX:
            raise ValueError(f"value must have 1 to {VALUE_BYTES_MAX} bytes")
        if CONTROL_CHARACTER.search(self.value) or self.value.startswith("\ufeff"):
            raise ValueError("value goes into a header, so it cannot have a line break, a control character or a BOM")
        sizes = [(len(key.encode()), len(value.encode())) for key, value in (self.metadata or {}).items()]
        if len(sizes) > METADATA_ENTRIES_MAX or sum(map(sum, sizes)) > METADATA_BYTES_MAX:
            raise ValueError(f"metadata may have {METADATA_ENTRIES_MAX} entries and {METADATA_BYTES_MAX} bytes")
        if any(key > METADATA_KEY_BYTES_MAX or value > METADATA_VALUE_BYTES_MAX for key, value in sizes):
            raise ValueError(
                f"in metadata a key may have {METADATA_KEY_BYTES_MAX} bytes, and a value {METADATA_VALUE_BYTES_MAX}"
            )


class NewSecret(SecretUpdate, frozen=True, kw_only=True):
    name: str
    randomized_placeholder: bool = False


class SecretInfo(Shape, frozen=True):
    secret_id: str
    name: str
    current_version: int
    metadata: dict[str, str]
    created_at: datetime
    updated_at: datetime
    randomized_placeholder: bool
    placeholder: str | None = None


def _info(secret: Secret, *, with_placeholder: bool = True) -> SecretInfo:
    times = moment(secret.created_at), moment(secret.updated_at)
    info = SecretInfo(secret.id, secret.name, secret.version, secret.metadata, *times, bool(secret.random_name))
    return replace(info, placeholder=secret.placeholder) if with_placeholder else info


@route("POST", "/secrets", 201)
async def create(call: Call, body: NewSecret) -> SecretInfo:
    """Its name is kept in lower case."""
    if not re.fullmatch(rf"[A-Za-z0-9_-]{{1,{NAME_CHARACTERS_MAX}}}", body.name):
        raise Invalid(f"name must be 1 to {NAME_CHARACTERS_MAX} letters, digits, - or _")
    if body.name.lower().startswith(SECRET_ID_PREFIX):
        raise Invalid(f"name cannot start with {SECRET_ID_PREFIX}, as ids do")
    request = MakeSecret(call.team, body.name, body.value, body.metadata or {}, body.randomized_placeholder)
    return _info(await call.node.accountant.ask(request))


@route("GET", "/secrets", 200)
async def list_page(call: Call, query: Paging) -> Reply[list[SecretInfo]]:
    """Newest first. The header `X-Next-Token` leads to the next page."""
    page, headers = query.page(call.node.accounts.secrets(call.team), lambda each: (each.created_at, each.id))
    return Reply([_info(each) for each in page], headers=headers)


class SecretQuery(Shape, frozen=True):
    include_placeholder: bool = True


@route("GET", "/secrets/<secret_id>", 200)
async def get(call: Call, secret_id: str, query: SecretQuery) -> SecretInfo:
    """By id or name."""
    return _info(call.node.accounts.secret(call.team, secret_id), with_placeholder=query.include_placeholder)


@route("POST", "/secrets/<secret_id>", 200)
async def update(call: Call, secret_id: str, body: SecretUpdate) -> SecretInfo:
    """Running sandboxes' next requests carry the new value. Metadata, if given, replaces the old."""
    changed = await call.node.accountant.ask(ChangeSecret(call.team, secret_id, body.value, body.metadata))
    return _info(changed, with_placeholder=False)


@route("DELETE", "/secrets/<secret_id>", 204)
async def delete(call: Call, secret_id: str) -> None:
    """From now on a request that a rule would add it to gets 502."""
    await call.node.accountant.ask(DeleteSecret(call.team, secret_id))
