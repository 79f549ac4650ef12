"""Sandboxes and templates from the images of a real registry."""

import json
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
from e2b import Sandbox

from agentenv.vmm.debian import run
from tests.odd_layers import odd_layers
from tests.registry import TAG, busybox_image, copy, debian_image, derived, running_registry, tar_of
from tests.running_server import eventually, running_server

# Prints all that can be known of each file. Hashing all of Debian would take an emulated guest too long.
DESCRIBE = """
import hashlib, json, os, stat, sys
os.chdir(sys.argv[1])
found = {}
for top in ("odd", "usr/bin", "usr/sbin", "etc/ssl", "var/lib", "home"):
    for directory, directories, files in os.walk(top):
        for path in (f"{directory}/{name}" for name in directories + files):
            s = os.lstat(path)
            found[path] = facts = [oct(s.st_mode), s.st_uid, s.st_gid, s.st_nlink, s.st_rdev]
            facts += [s.st_size, s.st_mtime_ns] if not stat.S_ISDIR(s.st_mode) else []
            if stat.S_ISLNK(s.st_mode):
                facts.append(os.readlink(path))
            else:
                facts.append({name: os.getxattr(path, name).hex() for name in os.listxattr(path)})
            if stat.S_ISREG(s.st_mode) and top == "odd":
                facts.append(hashlib.md5(open(path, "rb").read()).hexdigest())
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def server():
    with running_server('[image]\nmetadata_key = "image"\n[pool.warm]\nenabled = false') as server:
        yield server


@pytest.fixture(scope="module")
def registry():
    with running_registry() as registry:
        yield registry


@pytest.fixture(scope="module")
def busybox(registry):
    return registry.push(busybox_image(), "busybox")


@contextmanager
def cold(server, image, **options):
    reply = server.http.post("/sandboxes-cold", json={"image": image, "timeout": 600} | options, timeout=300)
    assert reply.status_code == 201, reply.text
    try:
        yield Sandbox.connect(reply.json()["sandboxID"])
    finally:
        server.kill_sandboxes()


def boot_mark(sandbox):
    """Where the agent's code and stack lie, which no two boots share."""
    return sandbox.files.read("/proc/1/stat").split()[25:28]


def test_the_guest_sees_what_umoci_unpacks_and_commands_get_the_images_config(server, registry, tmp_path):
    config = ["--config.user=user", "--config.workingdir=/odd", "--config.env=GREETING=hello"]
    layout = derived(debian_image(), tmp_path / "image", odd_layers(tmp_path), *config)
    run("umoci", "raw", "unpack", "--image", f"{layout}:{TAG}", tmp_path / "root")
    expected = json.loads(subprocess.check_output([sys.executable, "-c", DESCRIBE, tmp_path / "root"]))
    reference = registry.push(layout, "odd")
    with cold(server, reference, cpuCount=2, memoryMB=384, diskSizeMB=50 * 1024, envVars={"OWN": "1"}) as sandbox:
        sandbox.files.write("/tmp/describe.py", DESCRIBE)
        found = json.loads(sandbox.commands.run("python3 /tmp/describe.py /", user="root", timeout=200).stdout)
        assert {path: (facts, expected.get(path)) for path, facts in found.items() if facts != expected.get(path)} == {}
        assert found.keys() == expected.keys()

        said = sandbox.commands.run("echo $GREETING $OWN $PWD $(id -un) $(nproc) $(stat -f -c %b /)").stdout.split()
        assert said[:5] == ["hello", "1", "/odd", "user", "2"]
        assert 49 << 30 < int(said[5]) * 4096 <= 50 << 30
        info = sandbox.get_info()
        assert (info.template_id, info.memory_mb) == (f"{reference}:latest", 384)


def test_drives_follow_forks_snapshots_and_pauses(server, registry, busybox, tmp_path):
    data = registry.push(derived(None, tmp_path / "data", [tar_of({"inner/file": b"from the image"})]), "data")
    drives = [
        {"driveID": "fixed", "source": {"image": data}},
        {"driveID": "work", "source": {"image": data}, "readOnly": False, "mountPath": "/work", "subPath": "inner"},
    ]
    with cold(server, busybox, attachedDrives=drives) as parent:
        with pytest.raises(Exception, match=r"(?i)read-only"):
            parent.files.write("/mnt/fixed/new", "x")
        parent.files.write("/work/new", "before")
        (forked,) = server.http.post(f"/sandboxes/{parent.sandbox_id}/fork").json()
        restored = Sandbox.create(parent.create_snapshot().snapshot_id)
        parent.files.write("/work/new", "after")
        for copied in (Sandbox.connect(forked["sandbox"]["sandboxID"]), restored):
            read = [copied.files.read(path) for path in ("/mnt/fixed/inner/file", "/work/file", "/work/new")]
            assert read == ["from the image", "from the image", "before"]
        server.http.post(f"/sandboxes/{parent.sandbox_id}/pause", json={"memory": False}).raise_for_status()
        assert Sandbox.connect(parent.sandbox_id).files.read("/work/new") == "after"


def test_an_image_is_booted_once_however_it_is_named_and_also_after_a_restart(server, busybox, tmp_path):
    with cold(server, busybox) as first:
        first.files.write("/mine", "x")
        booted = boot_mark(first)
    server.kill()
    server.start()
    by_metadata = Sandbox.create(metadata={"image": busybox})
    assert (boot_mark(by_metadata), by_metadata.files.exists("/mine")) == (booted, False)

    copy(f"oci:{busybox_image()}:{TAG}", f"docker-archive:{tmp_path / 'saved'}")
    with (tmp_path / "saved").open("rb") as archive:
        assert server.http.post("/images/imports?name=own/box:1", content=archive).status_code == 201
    assert [each["name"] for each in server.http.get("/images/imports").json()] == ["own/box:1"]
    other = {"X-API-Key": server.http.post("/admin/keys", json={"team": "other"}).json()["key"]}
    assert server.http.get("/images/imports", headers=other).json() == []
    assert server.http.delete("/images/imports?name=own/box:1", headers=other).status_code == 404
    with cold(server, "own/box:1") as imported:
        assert server.http.delete("/images/imports?name=own/box:1").status_code == 204
        assert boot_mark(imported) == booted
    assert server.http.get("/images/imports").json() == []


def test_a_batch_makes_a_template_of_each_image_that_it_can(server, registry, busybox):
    images = [{"image": busybox}, {"image": f"{registry.host}/missing:1"}, {"image": busybox, "name": "Second:v2"}]
    started = server.http.post("/images/batches", json={"images": images, "parallelism": 2})
    assert started.status_code == 202, started.text
    url = f"/images/batches/{started.json()['batchID']}"
    eventually(lambda: server.http.get(url).json()["finished"], 200)
    batch = server.http.get(url).json()
    results = [(each["name"], each["status"]) for each in batch["images"]]
    assert results == [("busybox", "ready"), ("missing:1", "failed"), ("second:v2", "ready")]
    assert "not found" in batch["images"][1]["message"]
    assert [each["counts"] for each in server.http.get("/images/batches").json()] == [{"ready": 2, "failed": 1}]
    other = {"X-API-Key": server.http.post("/admin/keys", json={"team": "other"}).json()["key"]}
    assert server.http.get(url, headers=other).status_code == 404

    server.http.delete("/templates/busybox").raise_for_status()
    assert Sandbox.create("second:v2").files.read("/etc/group") == "root:x:0:\n"
    server.kill_sandboxes()


def test_a_cancelled_batch_skips_what_it_has_not_begun(server):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        images = [{"image": f"127.0.0.1:{silent.getsockname()[1]}/image-{number}"} for number in range(5)]
        batch = server.http.post("/images/batches", json={"images": images, "parallelism": 2}).json()
        url = f"/images/batches/{batch['batchID']}"
        eventually(lambda: server.http.get(url).json()["counts"] == {"working": 2, "waiting": 3})
        assert server.http.delete(url).status_code == 204
    eventually(lambda: server.http.get(url).json()["counts"] == {"failed": 2, "cancelled": 3})


def test_bad_requests_get_a_400_that_names_the_cause(server, busybox):
    def drive(**fields):
        return {"attachedDrives": [{"driveID": "d", "source": {"image": busybox}} | fields]}

    for body, cause in [
        ({"image": "/a/path"}, "no image reference"),
        ({"image": f"{busybox}:absent"}, "not found"),
        ({"diskSizeMB": 64}, "needs a disk"),
        ({"extraBootArgs": "quiet"}, "not supported"),
        (drive(driveID="rootfs"), "cannot be a driveID"),
        *((drive(mountPath=path), "must be absolute") for path in ("/", "/opt", "/proc/x", "//proc", "relative")),
        (drive(mountPath="/a/../proc"), "no `..`"),
        (drive(subPath="/bin"), "must be relative"),
        (drive(subPath="absent"), "has no directory"),
        ({"attachedDrives": drive()["attachedDrives"] * 2}, "of its own"),
    ]:
        reply = server.http.post("/sandboxes-cold", json={"image": busybox} | body)
        assert (reply.status_code, cause in reply.text) == (400, True), (body, reply.text)
    twice = server.http.post("/images/batches", json={"images": [{"image": busybox}] * 2})
    assert (twice.status_code, "its own name" in twice.text) == (400, True)
