"""A real S3 server on loopback: SeaweedFS.

with running_s3() as s3:
    store = open_store(s3.config(prefix="one"))
"""

import json
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import msgspec

from agentenv import errors
from agentenv.files import creating
from agentenv.storage.s3 import open_store, reporting_store_errors
from agentenv.storage.settings import OssConfig
from tests.prepared import CACHE, DEPS, building, from_conda_forge
from tests.running_server import eventually, free_ports

VERSION = "4.18"
WEED = DEPS / f"seaweedfs-{VERSION}/bin/weed"
BUCKET, KEY_ID, SECRET = "agentenv", "test-key-id", "test-key-secret"

_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def download():
    """Needs the network, and `micromamba`."""
    with building("seaweedfs"):
        if not WEED.exists():
            with creating(WEED.parent.parent) as scratch:
                from_conda_forge(scratch, f"seaweedfs={VERSION}")


class S3:
    def __init__(self, endpoint, process):
        self.endpoint, self.process = endpoint, process

    def settings(self, **changes):
        """The keys of `[backend.oss]`."""
        keys = {"access_key_id": KEY_ID, "access_key_secret": SECRET}
        return {"endpoint": self.endpoint, "bucket": BUCKET, "region": "us-east-1"} | keys | changes

    def config(self, **changes):
        return msgspec.convert(self.settings(**changes), OssConfig)

    def toml(self, **changes):
        return "[backend.oss]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in self.settings(**changes).items())


@contextmanager
def running_s3():
    """With one empty bucket. Give each test its own `prefix`. Uploads in its first 15 s wait for it to warm up."""
    assert WEED.exists(), "SeaweedFS is missing; run `python -m tests.s3`"
    ports = dict(zip(_PORTS, free_ports(len(_PORTS)), strict=True))
    with tempfile.TemporaryDirectory(dir=CACHE, prefix="s3-") as name:
        directory = Path(name)
        identity = {"name": "test", "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}], "actions": ["Admin"]}
        (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = ports | {
            "dir": ".",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 64,
            "volume.minFreeSpace": 0,
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        command = [WEED, "-logtostderr=true", "server", *(f"-{key}={value}" for key, value in options.items())]
        with (directory / "log").open("w") as log:
            process = subprocess.Popen(command, cwd=directory, stdout=log, stderr=log)
        s3 = S3(f"http://127.0.0.1:{ports['s3.port']}", process)

        def takes_an_object():
            assert process.poll() is None, (directory / "log").read_text()[-2000:]
            try:
                httpx.post(f"http://127.0.0.1:{ports['filer.port']}/buckets/{BUCKET}/", trust_env=False)
                with reporting_store_errors("probe"):
                    store = open_store(s3.config(), retries=0)
                    store.put("probe", bytes(4096))
                    store.delete("probe")
            except (httpx.TransportError, errors.AgentEnvError):
                return False
            return True

        try:
            eventually(takes_an_object, 120)
            yield s3
        finally:
            process.kill()
            process.wait()
            for port in ports.values():  # It has no option to put these elsewhere.
                for stray in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    stray.unlink(missing_ok=True)


if __name__ == "__main__":
    download()
