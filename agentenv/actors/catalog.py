"""The actor that owns the templates: the names for the snapshots in the repository."""

import re
import time
from typing import assert_never

import trio
from msgspec.structs import replace

from agentenv.actors.layer import Layers
from agentenv.actors.quotas import Quotas
from agentenv.errors import Forbidden, Invalid, NotFound
from agentenv.model import DEFAULT_TAG, Snapshot, Template, new_id
from agentenv.storage.repository import Repository
from agentenv.supervisor import Mailbox, Message
from agentenv.tasks import in_thread

_NAME = re.compile(r"([a-z0-9_-]{1,128})(?::([a-z0-9_.-]{1,128}))?")


class Name(Message["CatalogMessage", Template], frozen=True):
    """Make a snapshot whose layers are published the tag of a template, which is new unless its name is taken."""

    snapshot: Snapshot
    team: str | None
    name: str | None
    tag: str = DEFAULT_TAG
    sandbox_id: str | None = None


class Delete(Message["CatalogMessage", None], frozen=True):
    """With a tag in the reference only that tag goes, and the template with its last one."""

    team: str
    reference: str


CatalogMessage = Name | Delete


def parse_name(text: str) -> tuple[str, str]:
    """Split `name` or `name:tag`. Letter case does not matter."""
    if not (match := _NAME.fullmatch(text.lower())):
        raise Invalid(f"{text[:300]!r} is no name or name:tag: use up to 128 letters, digits, - and _ (and . in a tag)")
    return match[1], match[2] or DEFAULT_TAG


class Catalog:
    """Anyone may read; only the actor writes."""

    def __init__(self, repository: Repository, layers: Layers, quotas: Quotas) -> None:
        self._repository, self._layers, self._quotas = repository, layers, quotas
        self.templates, self.snapshots = repository.load()
        self._by_name = {(each.team, each.name): each.id for each in self.templates.values() if each.name}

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

    async def run(self, mailbox: Mailbox[CatalogMessage]) -> None:
        while True:
            await mailbox.answer_next(self._handle)

    async def _handle(self, message: CatalogMessage) -> Template | None:
        with trio.CancelScope(shield=True):  # So that memory and repository always agree.
            match message:
                case Name():
                    return await self._name(message)
                case Delete(team, reference):
                    await self._delete(team, reference)
                case _:
                    assert_never(message)
        return None

    async def _name(self, request: Name) -> Template:
        snapshot, team, name = request.snapshot, request.team, request.name
        template = self.templates.get(self._by_name.get((team, name or ""), ""))
        template = template or Template(id=new_id(), team=team, name=name, created_at=time.time(), tags={})
        if team and request.tag not in template.tags:
            owned = sum(len(each.tags) for each in self.templates.values() if each.team == team)
            self._quotas.check_templates(team, owned + 1)
        with self._layers.lease(snapshot.layers):
            await in_thread(self._repository.put_snapshot, snapshot)
            self.snapshots[snapshot.id] = snapshot
        tags = template.tags | {request.tag: snapshot.id}
        return await self._retag(replace(template, sandbox_id=request.sandbox_id), tags)

    async def _delete(self, team: str, reference: str) -> None:
        template, tag = self.find(team, reference), reference.lower().partition(":")[2]
        if template.team is None:
            raise Forbidden(f"{template.name!r} is a stock template, which cannot be deleted")
        if tag and tag not in template.tags:
            raise NotFound(f"tag {tag!r} of template {reference!r} does not exist")
        await self._retag(template, {each: to for each, to in template.tags.items() if tag and each != tag})

    async def _retag(self, template: Template, tags: dict[str, str]) -> Template:
        dropped = set(template.tags.values()) - set(tags.values())
        template = replace(template, tags=tags)
        if tags:
            await in_thread(self._repository.put_template, template)
            self.templates[template.id] = template
            if template.name:
                self._by_name[template.team, template.name] = template.id
        else:
            await in_thread(self._repository.delete_template, template.id)
            del self.templates[template.id]
            self._by_name.pop((template.team, template.name or ""), None)
        for snapshot_id in dropped:
            with self._layers.lease(self.snapshots.pop(snapshot_id).layers):  # Its end calls the sweeper.
                await in_thread(self._repository.delete_snapshot, snapshot_id)
        return template
