"""Time converting images beside `umoci unpack`, with no VM."""

import random
import tarfile
import tempfile
import time
from io import BytesIO
from pathlib import Path

import trio

from agentenv.vmm.debian import run
from benches.targets import at_most, beside
from tests.images_alone import images_alone
from tests.prepared import CACHE
from tests.registry import TAG, derived, member, running_registry
from tests.registry import download as download

FILES_PER_DIRECTORY = 50
LOWER_LAYERS = 4
FIRST, SECOND = "pull and convert an image", "a second with one more layer"


def write_layer(path: Path, size_bytes: int, files: int) -> Path:
    """As in real images, most files are small, a few hold most of the bytes, and gzip halves them."""
    chance = random.Random(path.name)
    weights = [chance.lognormvariate(0, 2) for _ in range(files)]
    scale = size_bytes / sum(weights)
    with tarfile.open(path, "w") as archive:
        for number, weight in enumerate(weights):
            directory = f"{path.stem}/{number // FILES_PER_DIRECTORY}/"
            if number % FILES_PER_DIRECTORY == 0:
                archive.addfile(member(directory)[0])
            info, content = member(f"{directory}{number}", chance.randbytes(int(weight * scale / 2)).hex().encode())
            archive.addfile(info, BytesIO(content))
    return path


async def time_pulls(home: Path, references: dict[str, str]) -> dict[str, float]:
    figures = {}
    async with images_alone(home) as alone:
        for name, reference in references.items():
            began = time.perf_counter()
            await alone.disk(reference)
            figures[f"{name}, s"] = time.perf_counter() - began
            figures[f"{name}: layers converted"] = alone.outcomes.count("converted")
    return figures


def measure(_rounds, size_mib=1024, files=100_000):
    """Ours include the download and the sync to disk, and umoci's do not. The second image adds a hundredth."""
    with tempfile.TemporaryDirectory(dir=CACHE) as name, running_registry() as registry:
        scratch, share = Path(name), ((size_mib << 20) // LOWER_LAYERS, files // LOWER_LAYERS)
        lower = [write_layer(scratch / f"lower-{number}.tar", *share) for number in range(LOWER_LAYERS)]
        first = derived(None, scratch / "first", lower)
        own = write_layer(scratch / "own.tar", (size_mib << 20) // 100, max(1, files // 100))
        references = {FIRST: registry.push(first, "first")}
        references[SECOND] = registry.push(derived(first, scratch / "second", [own]), "second")
        references["the second again"] = references[SECOND]
        for layer in lower:
            layer.unlink()
        run("sync", "--file-system", scratch)

        figures = trio.run(time_pulls, scratch / "home", references)
        began = time.perf_counter()
        run("umoci", "unpack", "--image", f"{first}:{TAG}", scratch / "bundle")
        umoci_seconds = time.perf_counter() - began
    case, ours = f"{FIRST} of {size_mib:,} MiB in {files:,} files, s", figures[f"{FIRST}, s"]
    targets = [at_most(case, ours, 2 * umoci_seconds, "2 x umoci"), beside("umoci", case, ours, umoci_seconds)]
    return {"figures": figures | {"`umoci unpack` of the first, s": umoci_seconds}, "targets": targets}
