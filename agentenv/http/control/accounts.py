"""Routes for API keys and teams' quotas. A team exists as soon as a key names it."""

import re
from datetime import datetime
from typing import Annotated

from msgspec import Meta

from agentenv.actors.accounts import Key, Limit, MakeKey, Quota, RevokeKey, SetQuota
from agentenv.errors import Invalid
from agentenv.http.control.routing import Call, Paging, Reply, Routes, Shape
from agentenv.http.control.shapes import moment

route = Routes()


def _checked(team: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,62}", team):
        raise Invalid(f"team {team[:100]!r} must be a lower-case letter or digit, then up to 62 of those, - or _")
    return team


class NewKey(Shape, frozen=True, forbid_unknown_fields=True):
    team: str
    name: Annotated[str, Meta(max_length=256)] = ""
    admin: bool = False


class KeyInfo(Shape, frozen=True):
    key_id: str
    team: str
    name: str
    admin: bool
    created_at: datetime
    key: str | None = None


def _info(key: Key, text: str | None = None) -> KeyInfo:
    return KeyInfo(key.id, key.team, key.name, key.admin, moment(key.created_at), text)


@route("POST", "/admin/keys", 201, access="admin")
async def make_key(call: Call, body: NewKey) -> KeyInfo:
    """The key works at once. This reply is the only place where it ever appears."""
    return _info(*await call.node.accountant.ask(MakeKey(_checked(body.team), body.name, body.admin)))


class KeyQuery(Paging, frozen=True):
    team: str = ""


@route("GET", "/admin/keys", 200, access="admin")
async def list_keys(call: Call, query: KeyQuery) -> Reply[list[KeyInfo]]:
    """Newest first, without the operator's own. The header `X-Next-Token` leads to the next page."""
    found = [key for key in call.node.accounts.keys.all() if query.team in ("", key.team)]
    page, headers = query.page(found, lambda key: (key.created_at, key.id))
    return Reply([_info(key) for key in page], headers=headers)


@route("DELETE", "/admin/keys/<key_id>", 204, access="admin")
async def revoke_key(call: Call, key_id: str) -> None:
    """The key stops working at once. Its team's sandboxes run on, and their tokens stay valid."""
    await call.node.accountant.ask(RevokeKey(key_id))


class Limits(Shape, frozen=True, forbid_unknown_fields=True):
    """What is left out has no limit."""

    running_sandboxes: Limit = None
    running_memory_mb: Limit = None
    sandboxes: Limit = None
    templates: Limit = None
    checkpoints_mb: Limit = None


@route("PUT", "/admin/teams/<team>/quota", 204, access="admin")
async def set_quota(call: Call, team: str, body: Limits) -> None:
    """Replace a team's whole quota. What it already has over the new limits stays."""
    quota = Quota(body.running_sandboxes, body.running_memory_mb, body.sandboxes, body.templates, body.checkpoints_mb)
    await call.node.accountant.ask(SetQuota(_checked(team), quota))


@route("GET", "/admin/teams/<team>/quota", 200, access="admin")
async def get_quota(call: Call, team: str) -> Limits:
    """A team has no limits until some are set."""
    quota = call.node.accounts.quotas.get(_checked(team), Quota())
    return Limits(
        quota.running_sandboxes, quota.running_memory_mib, quota.sandboxes, quota.templates, quota.checkpoints_mib
    )
