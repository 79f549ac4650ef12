"""The programs as `make dist` builds them: their sizes, and the time that the one-file `aenv` takes to start."""

import tempfile
from pathlib import Path

from benches.targets import under
from benches.timing import Samples
from benches.workload import CLI_LIST_MS_MAX
from tests import distribution
from tests.aenv import Aenv
from tests.running_server import running_server

LIST = "the one-file `aenv ls`"

download = distribution.download


def measure(rounds):
    samples = Samples()
    with tempfile.TemporaryDirectory() as name, running_server() as server:
        directory = Path(name)
        dist = distribution.build(directory / "dist")
        aenv = Aenv(directory, server, [dist / "aenv"], AENV_UNPACK_PATH=str(directory / "unpacked"))
        for case in ["its first run, which unpacks"] + [LIST] * rounds:
            with samples.timing(case):
                aenv("ls")
        sizes = {f"dist/{each}, MB": (dist / each).stat().st_size / 1e6 for each in ("aenv", "aenv-server")}
    times = samples.summary()
    target = under(f"{LIST}, ms", times[LIST]["median"], CLI_LIST_MS_MAX, "from its start to its exit")
    return {"times": times, "targets": [target], "figures": sizes}
