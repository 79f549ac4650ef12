"""The actor that owns API keys, teams' quotas and teams' secrets. Anyone may read; only it writes."""

import hashlib
import hmac
import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, assert_never

from msgspec import Meta, Struct
from msgspec.structs import replace

from agentenv.errors import Conflict, Forbidden, Invalid, NotFound, Unauthenticated
from agentenv.model import DEFAULT_TEAM, new_id
from agentenv.storage.database import Database, Table
from agentenv.supervisor import Mailbox, Message

KEYS_MAX = 100_000
SECRETS_PER_TEAM_MAX = 10_000
SECRET_ID_PREFIX = "sec_"
_ID_DIGITS = 12

Limit = Annotated[int, Meta(ge=0, le=2**53)] | None


class Key(Struct, frozen=True):
    """A key begins with its id. The rest is 160 random bits, so a fast hash is as safe as a slow one."""

    id: str
    sha256: str
    team: str
    name: str
    admin: bool  # May manage keys, quotas and the node.
    created_at: float


class Quota(Struct, frozen=True):
    running_sandboxes: Limit = None
    running_memory_mib: Limit = None
    sandboxes: Limit = None  # Paused ones too.
    templates: Limit = None  # Snapshots too, each tag counted.
    checkpoints_mib: Limit = None  # On each node.


class TooManySecrets(Conflict):
    code = "secret_limit_reached"


class Secret(Struct, frozen=True):
    id: str
    team: str
    name: str
    value: str
    metadata: dict[str, str]
    version: int
    created_at: float
    updated_at: float
    random_name: str | None = None  # If it has one, rules reach it by this alone.

    @property
    def placeholder(self) -> str:
        return f"${{e2b.secrets.{self.random_name or self.name}}}"

    def __repr__(self) -> str:
        return f"Secret({self.id})"


class MakeKey(Message["AccountMessage", tuple[Key, str]], frozen=True):
    """The reply has the key's text, which is kept nowhere."""

    team: str
    name: str
    admin: bool


class RevokeKey(Message["AccountMessage", None], frozen=True):
    key_id: str


class SetQuota(Message["AccountMessage", None], frozen=True):
    team: str
    quota: Quota


class MakeSecret(Message["AccountMessage", Secret], frozen=True):
    team: str
    name: str
    value: str
    metadata: dict[str, str]
    randomized: bool


class ChangeSecret(Message["AccountMessage", Secret], frozen=True):
    team: str
    reference: str
    value: str
    metadata: dict[str, str] | None


class DeleteSecret(Message["AccountMessage", None], frozen=True):
    team: str
    reference: str


AccountMessage = MakeKey | RevokeKey | SetQuota | MakeSecret | ChangeSecret | DeleteSecret


class Accounts:
    def __init__(self, database: Database, operator_key: str) -> None:
        self._operator = Key("operator", _digest(operator_key), DEFAULT_TEAM, "operator", True, 0)
        self.keep_in(partial(Table, database))

    def keep_in(self, table: Callable[[str, Any], Table[Any]]) -> None:
        """A fleet gives it tables that all nodes share, before the actor runs."""
        self.keys: Table[Key] = table("keys", Key)
        self.quotas: Table[Quota] = table("quotas", Quota)
        self._secrets: Table[Secret] = table("secrets", Secret)  # By team and name.
        self.index_secrets()

    def index_secrets(self) -> None:
        self._names = {each.random_name: each.name for each in self._secrets.all() if each.random_name}

    def key(self, text: str) -> Key | None:
        digest = _digest(text)
        for key in self._operator, self.keys.get(text.removeprefix("e2b_")[:_ID_DIGITS]):
            if key and hmac.compare_digest(key.sha256, digest):
                return key
        return None

    def authenticate(self, text: str, *, admin: bool = False) -> Key:
        if not (key := self.key(text)):
            raise Unauthenticated("the header X-API-Key is missing, or is no key of this server")
        if admin and not key.admin:
            raise Forbidden("this route needs an admin's key")
        return key

    def is_operators(self, text: str) -> bool:
        return hmac.compare_digest(self._operator.sha256, _digest(text))

    def secrets(self, team: str) -> list[Secret]:
        return [secret for secret in self._secrets.all() if secret.team == team]

    def secret(self, team: str, reference: str) -> Secret:
        """By name or id."""
        found = self._secrets.get(_place(team, reference))
        if found := found or next((each for each in self.secrets(team) if each.id == reference), None):
            return found
        raise NotFound(f"secret {reference[:200]!r} was not found")

    def secret_value(self, team: str, name: str) -> str | None:
        """By the name in its placeholder."""
        found = self._secrets.get(_place(team, self._names.get(name, name)))
        return found.value if found and (found.random_name or found.name) == name.lower() else None

    async def run(self, mailbox: Mailbox[AccountMessage]) -> None:
        while True:
            await mailbox.answer_next(self._handle)

    async def _handle(self, message: AccountMessage) -> object:
        now = time.time()
        match message:
            case MakeKey(team, name, admin):
                if len(self.keys) >= KEYS_MAX:
                    raise Invalid(f"there are already {KEYS_MAX} keys, which is the limit; revoke some")
                key_id = secrets.token_hex(_ID_DIGITS // 2)
                text = f"e2b_{key_id}{secrets.token_hex(20)}"
                await self.keys.put(key_id, Key(key_id, _digest(text), team, name, admin, now))
                return self.keys[key_id], text
            case RevokeKey(key_id):
                if key_id not in self.keys:  # It is not quoted: someone may have given the key itself.
                    raise NotFound("there is no key with this id; GET /admin/keys lists them")
                await self.keys.delete(key_id)
            case SetQuota(team, quota):
                await self.quotas.put(team, quota)
            case MakeSecret(team, name, value, metadata, randomized):
                if _place(team, name) in self._secrets:
                    raise Conflict(f"a secret named {name!r} already exists")
                if len(self.secrets(team)) >= SECRETS_PER_TEAM_MAX:
                    raise TooManySecrets(f"the team already has {SECRETS_PER_TEAM_MAX} secrets, which is the limit")
                secret_id, random_name = SECRET_ID_PREFIX + new_id(), f"v2.{new_id()}" if randomized else None
                made = await self._keep(
                    Secret(secret_id, team, name.lower(), value, metadata, 1, now, now, random_name)
                )
                if random_name:
                    self._names[random_name] = made.name
                return made
            case ChangeSecret(team, reference, value, metadata):
                old = self.secret(team, reference)
                metadata = old.metadata if metadata is None else metadata
                return await self._keep(
                    replace(old, value=value, metadata=metadata, version=old.version + 1, updated_at=now)
                )
            case DeleteSecret(team, reference):
                old = self.secret(team, reference)
                await self._secrets.delete(_place(team, old.name))
                if old.random_name:
                    self._names.pop(old.random_name, None)
            case _:
                assert_never(message)
        return None

    async def _keep(self, secret: Secret) -> Secret:
        await self._secrets.put(_place(secret.team, secret.name), secret)
        return secret


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _place(team: str, name: str) -> str:
    return f"{team}/{name.lower()}"
