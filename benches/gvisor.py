"""The peer: Debian 13's gVisor, on the files of the base template, driven by its own command."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from agentenv import files
from agentenv.vmm import base_image, debian
from benches.workload import COMMAND, RESULT
from tests.prepared import CACHE, DEPS

_ENV = ["PATH=/usr/local/bin:/usr/bin:/bin", "HOME=/home/user"]


def download():
    return debian.unpacked(DEPS, "gvisor", ["runsc"]) / "usr/bin/runsc"


def measure(samples, rounds):
    program = download()
    with tempfile.TemporaryDirectory(dir=CACHE) as name:
        bundle = Path(name)
        options = [f"--root={bundle}/state", "--network=none", "--overlay2=root:memory", "--ignore-cgroups"]
        process = {"args": ["sleep", "600"], "env": _ENV, "cwd": "/home/user", "user": {"uid": 1000, "gid": 1000}}
        spec = {
            "ociVersion": "1.0.0",
            "process": process,
            "root": {"path": os.path.realpath(base_image.base_tree(DEPS))},
        }
        (bundle / "config.json").write_text(json.dumps(spec))

        def runsc(*arguments):
            # A sandbox that stays inherits the output, so that cannot be a pipe.
            with (bundle / "output").open("w+") as output:
                status = subprocess.call(
                    [program, *options, *arguments], stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=bundle
                )
                output.seek(0)
                assert status == 0, output.read()
                return output.read()

        def command(container):
            assert runsc("exec", "--user=1000:1000", container, "/bin/bash", "-l", "-c", COMMAND) == RESULT

        for first, second in ((f"a{number}", f"b{number}") for number in range(rounds)):
            image = bundle / f"image-{first}"
            image.mkdir()
            try:
                with samples.timing("gvisor: create until result"):
                    runsc("run", "--detach", first)
                    command(first)
                with samples.timing("gvisor: later command"):
                    command(first)
                with samples.timing("gvisor: durable pause"):
                    runsc("checkpoint", f"--image-path={image}", first)
                    for path in (*image.iterdir(), image):
                        files.sync(path)
                with samples.timing("gvisor: resume until result"):
                    runsc("restore", "--detach", f"--image-path={image}", second)
                    command(second)
            finally:
                for container in (first, second):
                    runsc("delete", "--force", container)
