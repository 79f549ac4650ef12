"""Preparing many images as templates. Each batch is an actor, which ends with its last image."""

import re
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Literal

import msgspec
from msgspec.structs import replace

from agentenv.actors.imaging.layers import Progress
from agentenv.actors.node import Node
from agentenv.actors.repository import catalog
from agentenv.actors.storage.leases import Lease
from agentenv.errors import AgentEnvError, Busy, Invalid, NotFound
from agentenv.images.reference import Reference
from agentenv.images.requests import ImageDisk, Wanted
from agentenv.model import DEFAULT_TAG, Snapshot, new_id
from agentenv.supervisor import Mailbox, Restarts, Supervisor
from agentenv.tasks import for_each

RUNNING_PER_TEAM_MAX = 8
FINISHED_PER_TEAM_KEPT = 32

Status = Literal["waiting", "working", "ready", "failed", "cancelled"]


class Item(msgspec.Struct):
    wanted: Wanted
    name: str
    status: Status = "waiting"
    message: str = ""  # What it is doing, or why it failed.
    template_id: str | None = None
    digest: str | None = None


class Batch(msgspec.Struct, frozen=True):
    id: str
    team: str
    created_at: float
    parallelism: int
    items: list[Item]

    @property
    def is_finished(self) -> bool:
        return not any(item.status in ("waiting", "working") for item in self.items)

    def cancel(self) -> None:
        """The images that have been begun are finished."""
        for item in self.items:
            if item.status == "waiting":
                item.status = "cancelled"


class Batches:
    """They are not durable, since they hold credentials. Sending one again repeats none of its conversions."""

    def __init__(
        self, node: Node, prepare: Callable[[Wanted, str, Lease, Progress], Awaitable[tuple[ImageDisk, Snapshot]]]
    ) -> None:
        self._node, self._prepare = node, prepare
        self._batches: dict[str, Batch] = {}
        self._supervisor = Supervisor(restarts=Restarts(then="abandon"))
        node.supervisor.child("image-batches", self._supervisor)

    def of(self, team: str) -> list[Batch]:
        return [batch for batch in self._batches.values() if batch.team == team]

    def find(self, team: str, batch_id: str) -> Batch:
        if (batch := self._batches.get(batch_id)) and batch.team == team:
            return batch
        raise NotFound(f"batch {batch_id[:40]!r} was not found; if the server has restarted, send it again")

    def start(self, team: str, images: list[tuple[Wanted, str | None]], parallelism: int) -> Batch:
        """Each image comes with its template's name, if it is not to be named after the image."""
        items = [Item(wanted, _template_name(wanted.image, name)) for wanted, name in images]
        if repeated := [name for name, count in Counter(item.name for item in items).items() if count > 1]:
            raise Invalid(f"several images would become the template {repeated[0]!r}; give each its own name")
        finished = [batch for batch in self.of(team) if batch.is_finished]
        if len(self.of(team)) - len(finished) >= RUNNING_PER_TEAM_MAX:
            raise Busy(f"a team may have {RUNNING_PER_TEAM_MAX} batches under way; wait for one, or cancel it")
        for old in finished[:-FINISHED_PER_TEAM_KEPT]:
            del self._batches[old.id]
        batch = Batch(new_id(), team, time.time(), parallelism, items)
        self._batches[batch.id] = batch
        self._supervisor.child(batch.id, partial(self._run, batch))
        return batch

    async def _run(self, batch: Batch, _: Mailbox[None]) -> None:
        # One is at work only if this actor has been restarted. Each is looked at in its turn, so a cancel holds.
        unfinished = (item for item in batch.items if item.status in ("waiting", "working"))
        await for_each(unfinished, partial(self._make_template, batch.team), at_once=batch.parallelism)

    async def _make_template(self, team: str, item: Item) -> None:
        node = self._node
        item.status = "working"
        try:
            with node.layers.lease() as lease:
                disk, booted = await self._prepare(item.wanted, team, lease, partial(setattr, item, "message"))
                item.message = "publishing"
                await node.layers.publish(booted.layers)
                # Templates cannot share a snapshot: deleting one would delete the other's.
                snapshot = replace(booted, id=str(uuid.uuid4()), created_at=time.time())
                template = await node.templates.ask(catalog.Name(snapshot, team, *catalog.parse_name(item.name)))
            item.status, item.message, item.template_id, item.digest = "ready", "", template.id, disk.digest
        except AgentEnvError as error:
            item.status, item.message = "failed", str(error)
        item.wanted = replace(item.wanted, credentials=None)


def _template_name(image: str, chosen: str | None) -> str:
    reference = Reference.parse(image)
    last_part = re.sub("[^a-z0-9_-]", "-", reference.repository.rpartition("/")[2])[:128]
    tag = DEFAULT_TAG if reference.tag in ("", "latest") else reference.tag
    return ":".join(catalog.parse_name(chosen or f"{last_part}:{tag}")).removesuffix(f":{DEFAULT_TAG}")
