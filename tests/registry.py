"""A real registry on loopback, and small images that are made offline.

with running_registry() as registry:
    reference = registry.push(busybox_image(), "tools/busybox:1")
    other = registry.push(derived(busybox_image(), directory, [tar_of({"etc/motd": b"hi"})], "--config.user=1"), "b")
"""

import io
import json
import shutil
import subprocess
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx

from agentenv.files import creating, link_or_copy
from agentenv.images.credentials import Credentials
from agentenv.vmm import base_image, kit
from agentenv.vmm.debian import run
from tests.prepared import CACHE, DEPS, building
from tests.running_server import eventually, free_ports

TAG = "latest"  # An image here is an OCI layout with this one tag.
LOGIN = Credentials("ali", "open sesame")
HTPASSWD = "ali:$2b$04$KLrnFJ6tp.Pu5DGu9qXoLOrjli3nGK4T6j5yvqILCrz./p.KlFnGO"
REGISTRY = DEPS / "docker-registry/usr/bin/docker-registry"


def download():
    """Unpacked, since installing Debian's package would start a registry that listens on the host."""
    with building("registry"), tempfile.TemporaryDirectory() as directory:
        if not REGISTRY.exists():
            run("apt-get", "update", "-qq")
            run("apt-get", "download", "docker-registry", cwd=directory)
            with creating(REGISTRY.parents[2]) as scratch:
                run("dpkg-deb", "--extract", *Path(directory).glob("*.deb"), scratch)


class Registry:
    def __init__(self, host, directory):
        self.host, self.directory = host, directory

    @property
    def log(self):
        """With a line for each request."""
        return (self.directory / "log").read_text()

    def push(self, layout, name, *skopeo_options):
        """Returns the image's reference."""
        copy(f"oci:{layout}:{TAG}", f"docker://{self.host}/{name}", "--dest-tls-verify=false", *skopeo_options)
        return f"{self.host}/{name}"


def copy(source, target, *options):
    run("skopeo", "--insecure-policy", "copy", "--quiet", *options, source, target)


@contextmanager
def running_registry(address="127.0.0.1", tls=None, **config):
    """Keywords are further sections of its config, such as `auth`."""
    host = f"{address}:{free_ports(1, address)[0]}"

    def answers():
        try:
            return httpx.get(f"http://{host}/v2/", trust_env=False).status_code < 500
        except httpx.TransportError:
            return False

    with tempfile.TemporaryDirectory(dir=CACHE, prefix="registry-") as name:
        directory = Path(name)
        config |= {
            "version": "0.1",
            "http": {"addr": host, "tls": tls or {}},
            "storage": {"filesystem": {"rootdirectory": name}},
        }
        (directory / "config.yml").write_text(json.dumps(config))
        with (directory / "log").open("w") as log:
            process = subprocess.Popen([REGISTRY, "serve", directory / "config.yml"], stdout=log, stderr=log)
        try:
            eventually(answers)
            yield Registry(host, directory)
        finally:
            process.kill()
            process.wait()


def member(name, content=b"", **fields):
    """For `tar_of`. The fields are those of `tarfile.TarInfo`."""
    info = tarfile.TarInfo(name)
    info.size, info.mtime, info.mode = len(content), 1_700_000_000, 0o755 if name.endswith("/") else 0o644
    info.type = tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
    for field, value in fields.items():
        setattr(info, field, value)
    return info, content


def tar_of(members):
    """A layer, from a list of `member`s or a dictionary of contents by name. A directory's name ends in a slash."""
    if isinstance(members, dict):
        members = [member(name, content) for name, content in members.items()]
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for info, content in members:
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def derived(base, layout, layers=(), *umoci_config):
    """Make the image `layout` of `base` (or None), more layers (tar files or their bytes) and `umoci config` flags."""
    image = f"{layout}:{TAG}"
    if base:
        shutil.copytree(base, layout, copy_function=link_or_copy)
    else:
        run("umoci", "init", "--layout", layout)
        run("umoci", "new", "--image", image)
    for layer in layers:
        is_bytes = isinstance(layer, bytes)
        source, stdin = ("/dev/stdin", layer) if is_bytes else (layer, b"")
        run("umoci", "raw", "add-layer", "--image", image, source, stdin=stdin)
    if umoci_config:
        run("umoci", "config", "--image", image, *umoci_config)
    return layout


def busybox_image():
    """A static busybox with all its commands. It has no bash, no Python and no account but root's."""

    def layer(_):
        busybox = kit.download(DEPS)[2] / "usr/bin/busybox"
        commands = set(run(busybox, "--list").decode().split()) - {"busybox"}
        return tar_of(
            [
                *map(member, ("./", "bin/", "etc/", "root/")),
                member("tmp/", mode=0o1777),
                member("etc/passwd", b"root:x:0:0:root:/root:/bin/sh\n"),
                member("etc/group", b"root:x:0:\n"),
                member("bin/busybox", busybox.read_bytes(), mode=0o755),
                *(member(f"bin/{name}", type=tarfile.SYMTYPE, linkname="busybox") for name in sorted(commands)),
            ]
        )

    return _kept("busybox", layer, "--config.cmd=sh")


def debian_image():
    """The files of the `base` template."""
    tree = base_image.base_tree(DEPS)

    def layer(scratch):
        run("tar", "--create", "--xattrs", "--numeric-owner", "--file", scratch / "layer.tar", "-C", tree, ".")
        return scratch / "layer.tar"

    return _kept(tree.name, layer, "--config.cmd=bash")


def _kept(name, layer, *umoci_config):
    layout = CACHE / f"image-{name}"
    with building(layout.name):
        if not layout.exists():
            with creating(layout) as scratch, tempfile.TemporaryDirectory(dir=CACHE) as workspace:
                derived(None, scratch, [layer(Path(workspace))], *umoci_config)
    return layout
