"""The actor that owns the templates: the names for the snapshots in the repository."""

import re
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import assert_never

import trio
from msgspec.structs import replace

from agentenv.actors.quotas import Quotas
from agentenv.actors.storage.layer import Layers
from agentenv.errors import AgentEnvError, Conflict, Forbidden, Invalid, NotFound
from agentenv.model import DEFAULT_TAG, Snapshot, Template, new_id
from agentenv.storage.repository import SWAPS_MAX, Changed, Repository
from agentenv.supervisor import Mailbox, Message
from agentenv.tasks import in_thread

_NAME = re.compile(r"([a-z0-9_-]{1,128})(?::([a-z0-9_.-]{1,128}))?")
_SNAPSHOT_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Name(Message["CatalogMessage", Template], frozen=True):
    """Make a snapshot whose layers are published the tag of a template, which is new unless its name is taken."""

    snapshot: Snapshot
    team: str | None
    name: str | None
    tag: str = DEFAULT_TAG
    sandbox_id: str | None = None
    more_tags: tuple[str, ...] = ()
    template_id: str | None = None  # For a new template.
    superseded_kept: int = 0  # How many snapshots that have lost their tags can still be started by id.


class Tag(Message["CatalogMessage", Snapshot], frozen=True):
    """Give the snapshot that the reference leads to more tags."""

    team: str
    reference: str
    tags: tuple[str, ...]
    superseded_kept: int = 0


class Untag(Message["CatalogMessage", None], frozen=True):
    """The template goes with its last tag."""

    team: str
    reference: str
    tags: tuple[str, ...]


class Delete(Message["CatalogMessage", None], frozen=True):
    """With a tag in the reference only that tag goes, and the template with its last one."""

    team: str
    reference: str


class Refresh(Message["CatalogMessage", None], frozen=True):
    """Learn what other nodes have changed."""


CatalogMessage = Name | Tag | Untag | Delete | Refresh


def parse_name(text: str) -> tuple[str, str]:
    """Split `name` or `name:tag`. Letter case does not matter."""
    if not (match := _NAME.fullmatch(text.lower())):
        raise Invalid(f"{text[:300]!r} is no name or name:tag: use up to 128 letters, digits, - and _ (and . in a tag)")
    return match[1], match[2] or DEFAULT_TAG


def parse_tags(tags: Iterable[str]) -> tuple[str, ...]:
    parsed = tuple(dict.fromkeys(tag.lower() for tag in tags))
    for tag in parsed:
        if not _NAME.fullmatch(f"name:{tag}") or _SNAPSHOT_ID.fullmatch(tag):
            raise Invalid(f"{tag[:300]!r} is no tag: use up to 128 letters, digits, ., - and _, and no UUID")
    return parsed


def tags_of(template: Template) -> dict[str, str]:
    """Those that users gave. A superseded snapshot is kept by a tag that is its own id."""
    return {tag: to for tag, to in template.tags.items() if tag != to}


class Catalog:
    """Anyone may read; only the actor writes."""

    def __init__(self, repository: Repository, layers: Layers, quotas: Quotas) -> None:
        self._repository, self._layers, self._quotas = repository, layers, quotas
        self._take_over(*repository.load({}))
        self.on_change: Callable[[], Awaitable[None]] = trio.lowlevel.checkpoint  # A fleet tells the other nodes.

    def _take_over(self, templates: dict[str, Template], snapshots: dict[str, Snapshot]) -> None:
        self.templates, self.snapshots = templates, snapshots
        self._by_name = {(each.team, each.name): each.id for each in self.templates.values() if each.name}

    def named_layers(self) -> set[str]:
        return {layer for snapshot in self.snapshots.values() for layer in snapshot.layers}

    def find(self, team: str | None, reference: str) -> Template:
        """By id or name, with any tag ignored. A team's own template hides a stock one of the same name."""
        name = reference.lower().partition(":")[0]
        template = self.templates.get(self._by_name.get((team, name)) or self._by_name.get((None, name)) or name)
        if template is None or template.team not in (team, None):
            raise NotFound(f"template {reference!r} does not exist")
        return template

    def resolve(self, team: str | None, reference: str) -> tuple[Template, Snapshot]:
        """A tag may also be the id of a tagged snapshot, which E2B calls a build."""
        template, tag = self.find(team, reference), reference.lower().partition(":")[2] or DEFAULT_TAG
        if (snapshot_id := template.tags.get(tag, tag)) not in template.tags.values():
            raise NotFound(f"tag {tag!r} of template {reference!r} does not exist")
        return template, self.snapshots[snapshot_id]

    def check_quota(self, team: str | None, name: str | None, tags: Iterable[str]) -> None:
        """Each tag counts as a template."""
        template = self.templates.get(self._by_name.get((team, name or ""), ""))
        self._check_quota(team, template.tags if template else {}, tags)

    def _check_quota(self, team: str | None, present: dict[str, str], tags: Iterable[str]) -> None:
        if team and (added := set(tags) - present.keys()):
            owned = sum(len(tags_of(each)) for each in self.templates.values() if each.team == team)
            self._quotas.check_templates(team, owned + len(added))

    async def run(self, mailbox: Mailbox[CatalogMessage]) -> None:
        while True:
            await mailbox.answer_next(self._handle)

    async def _handle(self, message: CatalogMessage) -> Template | Snapshot | None:
        if not self._repository.shared:
            return await self._change(message)
        for _ in range(SWAPS_MAX):
            await self._refresh()
            with suppress(Changed):
                reply = await self._change(message)
                if not isinstance(message, Refresh):
                    await self.on_change()
                return reply
        raise Changed("other nodes keep changing this template; retry")

    async def _refresh(self) -> None:
        templates, snapshots = await in_thread(self._repository.load, self.snapshots)
        new = [layer for name in snapshots.keys() - self.snapshots.keys() for layer in snapshots[name].layers]
        gone = [layer for name in self.snapshots.keys() - snapshots.keys() for layer in self.snapshots[name].layers]
        async with self._layers.holdings.pinned(new):
            with self._layers.lease(tuple(gone)):  # Its end calls the sweeper.
                self._take_over(templates, snapshots)

    async def _change(self, message: CatalogMessage) -> Template | Snapshot | None:
        with trio.CancelScope(shield=True):  # So that memory and repository always agree.
            match message:
                case Name():
                    return await self._name(message)
                case Tag():
                    return await self._tag(message)
                case Untag(team, reference, tags):
                    await self._untag(team, reference, tags)
                case Delete(team, reference):
                    tag = reference.lower().partition(":")[2]
                    await self._untag(team, reference, (tag,) if tag else tuple(self.find(team, reference).tags))
                case Refresh():
                    pass
                case _:
                    assert_never(message)
        return None

    async def _name(self, request: Name) -> Template:
        snapshot, team, name = request.snapshot, request.team, request.name
        if not name and (repeated := self.templates.get(request.template_id or "")):  # By its Idempotency-Key.
            return repeated
        template = self.templates.get(self._by_name.get((team, name or ""), ""))
        if not template and (hidden := self.templates.get(name or "")) and hidden.team == team:
            # A name is looked up first, so a delete or an expiry of the one would take the other.
            raise Conflict(f"{name!r} is the id of a template or snapshot; choose another name")
        template_id, tags = request.template_id or new_id(), (request.tag, *request.more_tags)
        template = template or Template(id=template_id, team=team, name=name, created_at=time.time(), tags={})
        self._check_quota(team, template.tags, tags)
        moved = _moved(template, tags, snapshot.id, request.superseded_kept)
        is_new = snapshot.id not in self.snapshots
        with self._layers.lease(snapshot.layers):
            async with self._layers.holdings.pinned([snapshot.id]):
                await in_thread(self._repository.put_snapshot, snapshot)
                try:
                    return await self._retag(replace(template, sandbox_id=request.sandbox_id), moved, snapshot)
                except AgentEnvError:
                    if is_new and not self._repository.shared:
                        await self._undo(snapshot)
                    raise

    async def _undo(self, snapshot: Snapshot) -> None:
        """A write can fail after it has taken effect, and the snapshot's layers are about to be swept."""
        self._take_over(*await in_thread(self._repository.load, self.snapshots))
        if snapshot.id not in self.snapshots:
            await in_thread(self._repository.delete_snapshot, snapshot.id)

    async def _tag(self, request: Tag) -> Snapshot:
        template, snapshot = self.resolve(request.team, request.reference)
        _check_not_stock(template)
        self._check_quota(request.team, template.tags, request.tags)
        await self._retag(template, _moved(template, request.tags, snapshot.id, request.superseded_kept))
        return snapshot

    async def _untag(self, team: str, reference: str, tags: tuple[str, ...]) -> None:
        template = self.find(team, reference)
        _check_not_stock(template)
        if missing := [tag for tag in tags if tag not in template.tags]:
            raise NotFound(f"tag {missing[0]!r} of template {reference!r} does not exist")
        left = {tag: to for tag, to in template.tags.items() if tag not in tags}
        await self._retag(template, left if tags_of(replace(template, tags=left)) else {})

    async def _retag(self, template: Template, tags: dict[str, str], added: Snapshot | None = None) -> Template:
        dropped = set(template.tags.values()) - set(tags.values())
        template = replace(template, tags=tags)
        await in_thread(self._repository.put_template, template)
        if added:
            self.snapshots[added.id] = added
        if tags:
            self.templates[template.id] = template
            if template.name:
                self._by_name[template.team, template.name] = template.id
        else:
            del self.templates[template.id]
            self._by_name.pop((template.team, template.name or ""), None)
        for snapshot_id in dropped:
            with self._layers.lease(self.snapshots.pop(snapshot_id).layers):  # Its end calls the sweeper.
                await in_thread(self._repository.delete_snapshot, snapshot_id)
        return template


def _moved(template: Template, tags: tuple[str, ...], snapshot_id: str, superseded_kept: int) -> dict[str, str]:
    """The template's tags once these lead to the snapshot."""
    named = tags_of(template) | dict.fromkeys(tags, snapshot_id)
    lost = [to for tag, to in template.tags.items() if tag == to] + list(tags_of(template).values())
    lost = [each for each in dict.fromkeys(lost) if each not in named.values()]
    return named | {each: each for each in lost[max(0, len(lost) - superseded_kept) :]}


def _check_not_stock(template: Template) -> None:
    if template.team is None:
        raise Forbidden(f"{template.name!r} is a stock template, which cannot be changed or deleted")
