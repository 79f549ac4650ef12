"""Time the main operations through `aenv`, from its start to its exit: as pip installs it, and as one file."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benches.timing import Samples
from tests import distribution
from tests.aenv import Aenv
from tests.running_server import running_server

LIST_MS_MAX = 150
COPIED_MIB = 16

download = distribution.download


def one_round(aenv, server, samples):
    def timed(name, *words, **options):
        with samples.timing(name):
            return aenv(*words, **options)

    server.wait_for_pools()
    sandbox = timed("start -d", "start", "-d")
    server.wait_for_pools()
    timed("exec true", "exec", sandbox, "true")
    timed("exec true, by the start of the id", "exec", sandbox[:6], "true")
    timed("ls", "ls")
    timed("pause", "pause", sandbox)
    timed("resume", "resume", sandbox)
    children = timed("fork -n 4", "fork", sandbox, "-n", 4).split()
    aenv("rm", *children)
    server.wait_for_pools()
    timed(f"upload of {COPIED_MIB} MiB", "upload", sandbox, "data")
    timed(f"download of {COPIED_MIB} MiB", "download", "--force", sandbox, "data", "copy")
    piped = (aenv.directory / "data").read_bytes()
    timed(f"{COPIED_MIB} MiB piped into exec", "exec", sandbox, "wc", "-c", input=piped)
    timed("rm", "rm", sandbox)


def measure(rounds):
    samples = Samples()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        dist = distribution.build(directory / "dist")
        (directory / "data").write_bytes(os.urandom(COPIED_MIB << 20))
        subprocess.run([sys.executable, "-m", "venv", directory / "venv"], check=True)
        distribution.offline(directory / "venv/bin/pip", "install", "--quiet", *dist.glob("*.whl"))
        with running_server() as server:
            installed = Aenv(directory, server, [directory / "venv/bin/aenv"])
            one_file = Aenv(directory, server, [dist / "aenv"], AENV_UNPACK_PATH=str(directory / "unpacked"))
            server.wait_for_pools()
            with samples.timing("one file: the first run, which unpacks"):
                one_file("ls")
            for _ in range(rounds):
                with samples.timing("one file: ls"):
                    one_file("ls")
                one_round(installed, server, samples)
        sizes = {f"dist/{each}, MB": (dist / each).stat().st_size / 1e6 for each in ("aenv", "aenv-server")}
    times = samples.summary()
    targets = [
        {
            "case": case,
            "kind": "CLI",
            "ours": ms,
            "bound": LIST_MS_MAX,
            "rule": "start to exit",
            "met": ms < LIST_MS_MAX,
        }
        for case, ms in ((each, times[each]["median"]) for each in ("ls", "one file: ls"))
    ]
    return {"times": times, "targets": targets, "figures": sizes}
