"""The image actors with no server and no VM, and ways to look into the disks that they make."""

import os
import subprocess
from contextlib import asynccontextmanager
from types import SimpleNamespace

import msgspec
import trio

from agentenv.actors.imaging.images import Images
from agentenv.actors.storage.layer import Layers
from agentenv.config import Config
from agentenv.storage import layers as layer_files
from agentenv.storage.database import open_database
from agentenv.supervisor import Supervisor
from agentenv.tasks import ungrouped
from agentenv.vmm.debian import run


class ImagesAlone:
    def __init__(self, home, node):
        self.home, self.layers, self.images = home, node.layers, Images(node)
        self.progress = []

    async def disk(self, reference, team="a", **options):
        """`progress` then has this pull's lines."""
        self.progress = []
        with self.layers.lease() as lease:
            return await self.images.disk(reference, team=team, lease=lease, progress=self.progress.append, **options)

    async def upload(self, name, content, team="a"):
        async def chunks():
            yield content

        return await self.images.upload(name, chunks(), team=team)

    @property
    def outcomes(self):
        """What became of each layer."""
        ends = (line.rpartition(": ")[2] for line in self.progress)
        return [each for each in ends if each in ("cached", "converted", "verified")]

    def checked(self, disk):
        """Fails unless e2fsck finds nothing to say. Returns a function that runs a debugfs command on the disk."""
        raw = self.home / f"{disk.stack[-1]}.raw"
        with layer_files.open_layers(self.layers.paths(disk.stack)) as opened, raw.open("wb") as file:
            file.truncate(disk.disk_mib << 20)
            index = layer_files.stacked_index(opened).stored()
            for start, end, source, layer in zip(*msgspec.structs.astuple(index), strict=True):
                os.pwrite(file.fileno(), os.pread(opened[layer].fd, (end - start) * 512, source * 512), start * 512)
        check = subprocess.run(["/sbin/e2fsck", "-fn", raw], capture_output=True, text=True, errors="replace")
        assert check.returncode == 0 and "? no" not in check.stdout, check.stdout[:3000]
        return lambda command: run("debugfs", "-R", command, raw)


@asynccontextmanager
async def images_alone(home, **image_config):
    home.mkdir(exist_ok=True)
    with open_database(home / "records.db", may_create=True) as database, ungrouped():
        supervisor = Supervisor()
        node = SimpleNamespace(
            config=msgspec.convert({"image": image_config}, Config),
            database=database,
            supervisor=supervisor,
            layers=Layers(supervisor, home, None, lambda: None),
        )
        alone = ImagesAlone(home, node)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(supervisor)
            yield alone
            nursery.cancel_scope.cancel()
