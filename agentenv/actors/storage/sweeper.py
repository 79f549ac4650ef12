"""Deletes a node's layers, and nothing else does: mark what records, templates, leases and devices name, and sweep."""

import os
import time
from pathlib import Path

import structlog
import trio

from agentenv import files, full_disk
from agentenv.actors.records import Records
from agentenv.actors.repository.catalog import Catalog
from agentenv.actors.restore import Restorer
from agentenv.actors.storage.device import served_layers
from agentenv.actors.storage.layer import Layers
from agentenv.actors.storage.merger import Merger
from agentenv.errors import AgentEnvError
from agentenv.storage.client import Storage
from agentenv.storage.objects import Directory
from agentenv.storage.repository import Repository
from agentenv.supervisor import Mailbox, Message
from agentenv.tasks import in_thread

DELAY_SECONDS = 0.5  # What is freed meanwhile goes in the same sweep.
BUSY_SHARE_MAX = 0.02  # Of the event loop's time, however many records there are to mark.
RETRY_SECONDS = 10
ENDINGS_KEPT = 10_000
ENDING_SECONDS_KEPT = 24 * 3600

log = structlog.get_logger()


class Sweep(Message["Sweep", None], frozen=True):
    pass


class Sweeper:
    def __init__(
        self,
        records: Records,
        catalog: Catalog,
        layers: Layers,
        restorer: Restorer,
        storage: Storage,
        repository: Repository,
        merger: Merger,
    ) -> None:
        self._records, self._catalog, self._layers, self._restorer = records, catalog, layers, restorer
        self._storage, self._merger = storage, merger
        objects = repository.objects  # What is shared is the collector's to delete.
        self._store = objects.root if isinstance(objects, Directory) and not repository.shared else None
        self._marking_seconds = 0.0

    async def run(self, mailbox: Mailbox[Sweep]) -> None:
        async def note(_: Sweep) -> None:
            pass

        while True:
            await trio.sleep(DELAY_SECONDS + self._marking_seconds / BUSY_SHARE_MAX)
            while len(mailbox):
                await mailbox.answer_next(note)
            try:
                await self._sweep()
                await self._forget_old_endings()
            except (AgentEnvError, OSError) as error:
                log.warning("cannot sweep", error=str(error))
                await trio.sleep(RETRY_SECONDS)
            else:
                await mailbox.answer_next(note)

    async def _sweep(self) -> None:
        # Listed first: a file that appears later is no candidate, and one that is listed was leased before it was made.
        local = await in_thread(os.listdir, self._layers.directory)
        folders = [self._store / name for name in ("layers", "addresses", "digests")] if self._store else []
        published = {folder: await in_thread(os.listdir, folder) for folder in folders}
        devices = await self._storage.devices()

        # No await from here until the files have lost their names, so nobody can take one up meanwhile.
        began = time.perf_counter()
        named = self._catalog.named_layers()
        sandboxes = self._records.sandboxes.all()
        recorded = {layer for sandbox in sandboxes for layer in sandbox.snapshot.layers}
        # A capture of only the disks is in no record.
        disks = (devices.get(name, ()) for sandbox in sandboxes if sandbox.vm for name in sandbox.vm.devices)
        # A merged layer is in no repository, so it would stay here for as long as its evicted sandbox is paused.
        evicted = {name.removesuffix(".swept") for name in local if name.endswith(".swept")}
        self._merger.retire_all_but(recorded.union(*disks) - evicted)
        leased = self._layers.leases.held()
        self._restorer.retire_all_but(named | recorded)
        doomed = _unname(self._layers.directory, local, named | leased | recorded | served_layers(devices))
        for folder, names in published.items():
            doomed += _unname(folder, names, named | leased)
        self._marking_seconds = time.perf_counter() - began

        for path in doomed:  # Freeing a large file takes a while.
            await in_thread(files.remove, path)

    async def _forget_old_endings(self) -> None:
        endings = sorted((each.ending.at, each.id) for each in self._records.table.all() if each.ending and not each.vm)
        for newer, (ended_at, sandbox_id) in enumerate(reversed(endings)):
            if newer >= ENDINGS_KEPT or ended_at < time.time() - ENDING_SECONDS_KEPT:
                await self._records.table.delete(sandbox_id)


def _unname(directory: Path, names: list[str], marked: set[str]) -> list[Path]:
    doomed = []
    for name in names:
        if name.endswith(".swept"):
            doomed.append(directory / name)
        elif name.removesuffix(".tmp").removesuffix(".json") not in marked:
            doomed.append(unname(directory / name))
    return doomed


def unname(path: Path) -> Path:
    """Take a file's name away at once. Returns where it then is, if anywhere: freeing it is slow, and comes later."""
    swept = path.with_name(f"{path.name}.swept")
    try:
        path.rename(swept)
    except OSError as error:
        if full_disk.is_cause_of(error):  # Even a new name can need a block.
            files.remove(path)
        elif not isinstance(error, FileNotFoundError):
            raise
    return swept
