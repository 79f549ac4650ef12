"""The peer: Debian 13's gVisor, on the files of the base template, driven by its own command."""

import json
import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from agentenv import files
from agentenv.model import new_id
from agentenv.vmm import base_image, debian
from benches.workload import COMMAND, RESULT
from tests.prepared import CACHE, DEPS

_ENV = ["PATH=/usr/local/bin:/usr/bin:/bin", "HOME=/home/user", "SHELL=/bin/bash"]


def download():
    return debian.unpacked(DEPS, "gvisor", ["runsc"]) / "usr/bin/runsc"


class Runsc:
    def __init__(self, bundle):
        self._bundle, self.containers = bundle, set()
        options = [f"--root={bundle}/state", "--network=none", "--overlay2=root:memory", "--ignore-cgroups"]
        self._command = [download(), *options]
        process = {"args": ["sleep", "3600"], "env": _ENV, "cwd": "/home/user", "user": {"uid": 1000, "gid": 1000}}
        root = {"path": os.path.realpath(base_image.base_tree(DEPS))}
        mounts = [{"destination": "/dev/shm", "type": "tmpfs", "source": "shm", "options": ["mode=1777"]}]
        spec = {"ociVersion": "1.0.0", "process": process, "root": root, "mounts": mounts}
        (bundle / "config.json").write_text(json.dumps(spec))

    def create(self):
        return self._start("run")

    def execute(self, container, script):
        return self._call("exec", "--user=1000:1000", container, "/bin/bash", "-l", "-c", script)

    def checkpoint(self, container):
        """It stops the container, and syncs nothing."""
        image = self._bundle / new_id()
        image.mkdir()
        self._call("checkpoint", f"--image-path={image}", container)
        return image

    def restore(self, image):
        return self._start("restore", f"--image-path={image}")

    def delete(self, container):
        self._call("delete", "--force", container)
        self.containers.remove(container)

    def _start(self, *how):
        self.containers.add(container := new_id())
        self._call(*how, "--detach", container)
        return container

    def _call(self, *arguments):
        # A sandbox that stays inherits the output, so that cannot be a pipe.
        with tempfile.TemporaryFile("w+") as output:
            command = [*self._command, *arguments]
            status = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=self._bundle)
            output.seek(0)
            assert status == 0, output.read()
            return output.read()


@contextmanager
def open_runsc():
    with tempfile.TemporaryDirectory(dir=CACHE) as name:
        runsc = Runsc(Path(name))
        try:
            yield runsc
        finally:
            for container in list(runsc.containers):
                runsc.delete(container)


def measure(samples, rounds):
    for _ in range(rounds):
        with open_runsc() as runsc:
            with samples.timing("gvisor: create until result"):
                first = runsc.create()
                assert runsc.execute(first, COMMAND) == RESULT
            with samples.timing("gvisor: later command"):
                assert runsc.execute(first, COMMAND) == RESULT
            with samples.timing("gvisor: durable pause"):
                image = runsc.checkpoint(first)
                for path in (*image.iterdir(), image):
                    files.sync(path)
            with samples.timing("gvisor: resume until result"):
                assert runsc.execute(runsc.restore(image), COMMAND) == RESULT
