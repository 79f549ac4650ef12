"""Snapshots in files and registries, and images that need no conversion."""

import hashlib
import io
import json
import socket
import tarfile
from contextlib import ExitStack

import httpx
import numpy as np
import pytest
from e2b import Sandbox

from agentenv.actors.repository.transfer import EXPORTS_AT_ONCE, IMPORTS_AT_ONCE
from agentenv.storage import descriptor, layers, lsmt, remote
from agentenv.storage.fetching import Blob, InFile
from agentenv.storage.packing import pack
from tests.layer_formats import SAMPLES, needs_samples
from tests.registry import HTPASSWD, LOGIN, busybox_image, running_registry
from tests.running_server import eventually, running_server
from tests.shared_repository import NO_POOLS, at
from tests.teams import new_team

RECALL = "cat note; cat /dev/shm/note || true; echo $KEPT"


@pytest.fixture(scope="module")
def exported(server):
    source = Sandbox.create(timeout=600, envs={"KEPT": "env"})
    source.commands.run("echo disk > note; sync; echo memory > /dev/shm/note")
    source.create_snapshot(name="exported")
    source.kill()
    content = server.http.get("/snapshots/exported/export").raise_for_status().content
    server.http.delete("/templates/exported").raise_for_status()
    return content


def members(content):
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        return [(each.name, archive.extractfile(each).read()) for each in archive]


def archive_of(manifest, *blobs):
    named = [(f"sha256/{hashlib.sha256(blob).hexdigest()}", blob) for blob in blobs]
    with tarfile.open(fileobj=(output := io.BytesIO()), mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, content in [("snapshot.json", json.dumps(manifest).encode()), *named]:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return output.getvalue()


@pytest.mark.parametrize(
    ("path", "expected"), [("/snapshots/import", "disk\nenv\n"), ("/admin/snapshots/import", "disk\nmemory\nenv\n")]
)
def test_an_exported_snapshot_is_imported(server, exported, path, expected):
    made = server.http.post(path, params={"name": "back"}, content=exported, timeout=300).raise_for_status()
    sandbox = Sandbox.create(made.json()["snapshotID"], request_timeout=300)
    try:
        assert sandbox.commands.run(RECALL).stdout == expected
    finally:
        sandbox.kill()
        server.http.delete("/templates/back")


def test_a_bad_file_is_refused_with_its_cause(server, exported):
    (_, text), *blobs = members(exported)
    manifest, (_, small) = json.loads(text), blobs[-1]
    disk_only = manifest | {"memory": [], "device_state": None, "disk": ["../../escape"]}
    pointer = descriptor.encode(Blob(InFile(str(server.home / "aenv.toml")), f"sha256:{'0' * 64}", 4096))
    memory = blobs[len(manifest["memory"]) - 1][1]
    whole = archive_of(disk_only, small)
    cases = {
        "no exported snapshot": b"x" * 1024,
        "cut short": whole[: whole.index(small) + 100],
        "does not match its digest": whole.replace(small, small[::-1]),
        "newer release": archive_of(manifest | {"version": 2}),
        "malformed kit": archive_of(manifest | {"kit": "../../../usr"}),
        "which this repository lacks": archive_of(manifest | {"kit": "0" * 16}),
        "is damaged": archive_of(disk_only, pointer),
        "larger than its disk": archive_of(disk_only | {"machine": manifest["machine"] | {"disk_mib": 64}}, small),
        "size of the machine's memory": archive_of(manifest | {"memory": ["one"]}, small),
        "no device state": archive_of(manifest | {"memory": ["one"]}, memory, pointer),
    }
    for cause, content in cases.items():
        reply = server.http.post("/admin/snapshots/import", params={"name": "bad"}, content=content)
        assert (reply.status_code in (400, 409), cause in reply.text) == (True, True), (cause, reply.text)
    assert server.http.get("/snapshots", params={"name": "bad"}).json() == []


@pytest.fixture(scope="module")
def docker_file(tmp_path_factory):
    return tmp_path_factory.mktemp("docker") / "config.json"


@pytest.fixture(scope="module")
def small_server(docker_file):
    docker_file.write_text("{}")
    config = f'[image]\nmax_size_gb = 0.001\nresolver.docker_config = "{docker_file}"\n'
    with running_server(NO_POOLS + config) as server:
        yield server


def archive_of_zeros(directory, extents, depth=1):
    """Its layers have an index and no data."""
    with layers.LayerWriter(directory / "layer", 1 << 30) as writer:
        numbers = np.arange(extents) * 2
        writer.seal(lsmt.Index.of_blocks(numbers, np.full(extents, lsmt.ZEROS)))
    pack(directory / "layer", directory / "blob")
    machine = {"cpus": 1, "memory_mib": 128, "disk_mib": 1024}
    manifest = {"id": "", "created_at": 0, "kit": "", "accelerator": "tcg", "machine": machine, "context": {}}
    disk = [str(number) for number in range(depth)]
    return archive_of(manifest | {"disk": disk}, *[(directory / "blob").read_bytes()] * depth)


def test_indexes_count_towards_the_size_of_an_import(small_server, tmp_path):
    content = archive_of_zeros(tmp_path, 20_000, depth=8)
    reply = small_server.http.post("/snapshots/import", params={"name": "large"}, content=content)
    assert "larger than image.max_size_gb" in reply.text


def test_a_name_cannot_hide_an_id(small_server, tmp_path):
    http, content = small_server.http, archive_of_zeros(tmp_path, 1)
    http.post("/snapshots/import", params={"name": "first"}, content=content).raise_for_status()
    records = (json.loads(path.read_text()) for path in small_server.home.glob("snapshot-store/templates/*.json"))
    (taken,) = (each["id"] for each in records if each["name"] == "first")
    reply = http.post("/snapshots/import", params={"name": taken}, content=content)
    assert (reply.status_code, "is the id of" in reply.text) == (409, True)


def test_stalled_imports_hold_up_no_other_team(small_server, tmp_path):
    url, content = httpx.URL(small_server.url), archive_of_zeros(tmp_path, 1)
    head = f"POST /snapshots/import?name=slow HTTP/1.1\r\nHost: {url.host}\r\nX-API-Key: {small_server.api_key}\r\n"
    with ExitStack() as stack:
        for _ in range(IMPORTS_AT_ONCE):
            stalled = stack.enter_context(socket.create_connection((url.host, url.port)))
            stalled.sendall(f"{head}Content-Length: 4096\r\n\r\n".encode())
        http = stack.enter_context(new_team(small_server))
        http.post("/snapshots/import", params={"name": "quick"}, content=content).raise_for_status()
        assert len(members(http.get("/snapshots/quick/export").content)) == 2


def test_an_abandoned_export_gives_up_its_turn(small_server):
    for _ in range(EXPORTS_AT_ONCE + 1):
        with small_server.http.stream("GET", "/snapshots/base/export", timeout=300) as reply:
            assert next(reply.iter_bytes()).startswith(b"snapshot.json")


def test_a_snapshot_goes_through_a_registry_with_its_memory(server, exported):
    server.http.post(
        "/admin/snapshots/import", params={"name": "out"}, content=exported, timeout=300
    ).raise_for_status()
    with running_registry() as registry:
        image = f"{registry.host}/snapshots/one:v1"
        pushed = server.http.post("/snapshots/out/push", json={"image": image}, timeout=300).raise_for_status().json()
        server.http.delete("/templates/out").raise_for_status()
        body = {"image": f"{image}@{pushed['digest']}", "name": "in"}
        server.http.post("/admin/snapshots/pull", json=body, timeout=300).raise_for_status()
    with Sandbox.create("in", request_timeout=300, **at(server)) as sandbox:
        assert sandbox.commands.run(RECALL).stdout == "disk\nmemory\nenv\n"
    server.http.delete("/templates/in")


def test_a_push_needs_the_callers_own_login_and_a_pull_takes_only_a_snapshots_data(small_server, docker_file, tmp_path):
    def refusal(path, **body):
        reply = http.post(path, json=body)
        assert reply.status_code == 400, reply.text
        return reply.text

    http, login = small_server.http, {"username": LOGIN.username, "password": LOGIN.password}
    foreign = archive_of_zeros(tmp_path, 1)
    http.post("/snapshots/import", params={"name": "tiny"}, content=foreign).raise_for_status()
    (tmp_path / "htpasswd").write_text(HTPASSWD)
    with running_registry(auth={"htpasswd": {"realm": "r", "path": str(tmp_path / "htpasswd")}}) as registry:
        docker_file.write_text(json.dumps({"auths": {registry.host: login}}))
        image = f"{registry.host}/tiny"
        assert "access is denied" in refusal("/snapshots/tiny/push", image=image)
        assert "name a registry" in refusal("/snapshots/tiny/push", image="tiny")
        for _ in range(2):
            http.post("/snapshots/tiny/push", json={"image": image, "credentials": login}).raise_for_status()
        assert registry.log.count('"PUT /v2/tiny/blobs/') == 2  # The config and the layer, once.
        http.post("/snapshots/pull", json={"image": image, "name": "pulled"}).raise_for_status()
        (_, manifest), blob = members(http.get("/snapshots/pulled/export").content)
        assert (blob, json.loads(manifest)["kit"] != "") == (members(foreign)[1], True)

        other = registry.push(busybox_image(), "busybox", f"--dest-creds={LOGIN.username}:{LOGIN.password}")
        assert "no exported snapshot" in refusal("/snapshots/pull", image=other, name="bad", credentials=login)
        (stored,) = registry.directory.glob(f"**/blobs/sha256/*/{blob[0].removeprefix('sha256/')}/data")
        stored.write_bytes(blob[1][::-1])
        assert "does not match its digest" in refusal("/snapshots/pull", image=image, name="bad", credentials=login)


def test_equal_imports_become_one_file_at_a_collection(small_server, tmp_path):
    http, content = small_server.http, archive_of_zeros(tmp_path, 7)
    paths = []
    for name in ("twin-a", "twin-b"):
        http.post("/snapshots/import", params={"name": name}, content=content).raise_for_status()
        (layer,) = json.loads(members(http.get(f"/snapshots/{name}/export").content)[0][1])["disk"]
        paths.append(small_server.home / "snapshot-store/layers" / layer)
    assert not paths[0].samefile(paths[1])
    http.post("/admin/repository/gc").raise_for_status()
    assert paths[0].samefile(paths[1])
    http.delete("/templates/twin-a").raise_for_status()
    eventually(lambda: not list(small_server.home.glob(f"snapshot-store/*/{paths[0].name}*")))
    assert members(http.get("/snapshots/twin-b/export").content)[1] == members(content)[1]


@needs_samples
@pytest.mark.parametrize("credentials", [None, {"username": "some", "password": "one"}])
def test_a_native_overlaybd_image_is_downloaded_only_if_it_came_with_credentials(server, credentials):
    with running_registry() as registry, httpx.Client(base_url=f"http://{registry.host}/v2/hello/") as http:
        for name in ("layer.tar", "config.json"):
            content = (SAMPLES / f"hello-world.{name}").read_bytes()
            place = http.post("blobs/uploads/").headers["Location"]
            http.put(f"{place}&digest=sha256:{hashlib.sha256(content).hexdigest()}", content=content).raise_for_status()
        kind = {"Content-Type": "application/vnd.oci.image.manifest.v1+json"}
        manifest = (SAMPLES / "hello-world.manifest.json").read_bytes()
        http.put("manifests/latest", content=manifest, headers=kind).raise_for_status()

        body = {"image": f"{registry.host}/hello", "credentials": credentials}
        made = server.http.post("/sandboxes-cold", json=body, timeout=300)
        assert made.status_code == 201, made.text
        sandbox = Sandbox.connect(made.json()["sandboxID"], **at(server))
        try:
            digest = hashlib.sha256(sandbox.files.read("/hello", format="bytes")).hexdigest()
            assert digest == "d3f7d10e296e5c626ea78539cb38cd8dffd043bea3627da35ce3b20c0ac68014"
            bottom = server.record(sandbox).snapshot.disk[0]
            assert remote.is_remote(server.home / "layers" / bottom) == (not credentials)
            assert not list(server.home.glob("devices/logins/*"))
            sandbox.create_snapshot(name="native")
            assert (server.home / f"snapshot-store/addresses/{bottom}.json").exists() == (not credentials)
        finally:
            sandbox.kill()
            server.http.delete("/templates/native")
