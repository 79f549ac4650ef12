"""Remote layers and the block cache: the real daemon and fetcher, a real S3 server and a real registry."""

import contextlib
import errno
import hashlib
import io
import json
import os
import random
import shutil
import sys
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from msgspec.structs import replace

from agentenv import errors, linux
from agentenv.storage import cache, fetching, layers, remote
from agentenv.storage.cache import CHUNK_BYTES
from agentenv.storage.fetching import InFile, InRegistry, InStore
from agentenv.storage.merging import weigh
from agentenv.storage.s3 import open_store
from agentenv.storage.settings import Login, RemoteBlocksConfig, Sources
from tests import s3 as s3_server
from tests.layer_formats import SAMPLES, needs_samples
from tests.registry import running_registry
from tests.remote_layers import blob_at, new_content, packed, running_front, running_node
from tests.running_server import eventually

MIB = 1 << 20


@pytest.fixture(scope="module", autouse=True)  # It warms up during the first tests.
def s3():
    with s3_server.running_s3() as s3:
        yield s3


@pytest.fixture(scope="module")
def registry():
    with running_registry() as registry:
        yield registry


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with running_node(tmp_path_factory.mktemp("home")) as node:
        yield node


@pytest.fixture
def front(s3, node):
    """The node's way to S3."""
    with running_front(s3.endpoint.removeprefix("http://")) as front:
        configure(node, s3, front)
        yield front


@pytest.fixture
def in_s3(s3, node, front, tmp_path):
    """Makes a remote layer of some content, of which nothing is cached or counted yet."""

    def make(content):
        blob = packed(node.layer_of(content), tmp_path / "blob")
        open_store(s3.config(prefix="some/prefix")).put(blob.digest, tmp_path / "blob")
        layer = node.linked(replace(blob, place=InStore(blob.digest)))
        shutil.rmtree(cache.directory_of(node.home), ignore_errors=True)
        front.served.clear()
        return layer

    return make


@pytest.fixture
def threads():
    threads = ThreadPoolExecutor(16)
    yield threads
    threads.shutdown(wait=False)


def configure(node, s3, front, cache_bytes=1 << 30, **oss):
    config = s3.config(endpoint=f"http://{front.host}", prefix="/some/prefix/", **oss)
    node.configure(Sources(config, RemoteBlocksConfig(cache_bytes / 2**30)))


def pushed(registry, path, host=None, login=""):
    blob = blob_at(path)
    with httpx.Client(trust_env=False) as client:
        upload = client.post(f"http://{registry.host}/v2/some/image/blobs/uploads/").headers["Location"]
        client.put(f"{upload}&digest={blob.digest}", content=path.read_bytes()).raise_for_status()
    return replace(blob, place=InRegistry(host or registry.host, "some/image", login))


def cached_files(node):
    return sorted(cache.directory_of(node.home).glob("*[0-9]"))


def cached_bytes(node):
    total = 0
    for path in cache.directory_of(node.home).glob("*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_blocks * 512
    return total


def read(fd, size, offset=0):
    step = MIB // 2  # The kernel would split a larger read where its buffer's pages end, in the middle of a sector.
    return b"".join(os.pread(fd, min(step, size - done), offset + done) for done in range(0, size, step))


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def outage(front):
    """Returns the requests that have been refused."""
    refused = []
    front.intercept = lambda request: refused.append(request.path) or (503, {}, b"")
    return refused


@contextlib.contextmanager
def io_error():
    with pytest.raises(OSError) as failure:
        yield
    assert failure.value.errno == errno.EIO


@needs_samples
def test_a_native_overlaybd_layer_is_read_from_a_registry(node, registry):
    with node.device(node.linked(pushed(registry, SAMPLES / "hello-world.layer.tar"))) as (_, fd):
        assert os.fstat(fd).st_size == 68719476736
        assert sha256(read(fd, 64 * MIB)) == "3d8fbd5eecce5775369f56d6474998f824b893045b46ff3f47dc3839d9d56fa9"
        tail = read(fd, 131072, 68589453312)
        assert sha256(tail) == "031852c992b1e8b880c13e51589dc78a89d4f05843c457ad58d6bdb8b16d7a1e"


@needs_samples
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ext4_64", "a7405d1545c7bdb63e3d5233a1ce3e34a2564eb8269bfb125202168fb1bdc596"),
        ("ext4_256", "13d8ae33cec9fd2683a6af5a7668f3c1adf8a894d611ce04709340cf1c30e227"),
    ],
)
def test_layers_of_old_overlaybd_writers_are_read(node, tmp_path, name, expected):
    with tarfile.open(SAMPLES / f"{name}.tar.gz") as archive:
        (tmp_path / name).write_bytes(archive.extractfile(name).read())
    with node.device(node.linked(blob_at(tmp_path / name))) as (_, fd):
        assert sha256(read(fd, 64 * MIB)) == expected


def test_a_member_of_an_archive_is_read_in_place(node, tmp_path):
    blob = packed(node.layer_of(content := new_content(MIB)), tmp_path / "blob")
    (tmp_path / "archive").write_bytes(bytes(1536) + (tmp_path / "blob").read_bytes() + bytes(1024))
    with node.device(node.linked(replace(blob, place=InFile(str(tmp_path / "archive"), 1536)))) as (_, fd):
        assert read(fd, MIB) == content


def test_only_what_is_read_is_fetched_and_only_once(node, front, in_s3):
    layer = in_s3(content := new_content(8 * MIB))
    assert remote.is_remote(layer)
    assert layer.stat().st_blocks * 512 <= 16384
    assert (layers.stored_bytes(layer), layers.virtual_bytes(layer)) == (8 * MIB, 8 * MIB)
    with node.device(layer) as (_, fd):
        assert front.served == []
        for _ in range(2):
            assert os.pread(fd, 4096, 3 * MIB) == content[3 * MIB :][:4096]
    assert len(front.served) == 1
    assert front.served_bytes() < 0.6 * CHUNK_BYTES


def test_a_merge_fetches_nothing_that_is_covered(node, front, in_s3):
    layer, top = in_s3(content := new_content(8 * MIB)), node.layer_of((covering := new_content(7 * MIB)) + bytes(MIB))
    layers.merge([layer, top], merged := node.new_path())
    assert front.served_bytes() < MIB
    with node.device(merged) as (_, fd):
        assert read(fd, 8 * MIB) == covering + content[7 * MIB :]


def test_weighing_a_stack_finds_its_remote_layers_and_fetches_nothing(node, front, in_s3):
    _, far, near = weigh([node.layer_of(bytes(MIB)), in_s3(new_content(MIB)), node.layer_of(new_content(4096))])
    assert (far.is_remote, far.dead_bytes, near.is_remote, front.served) == (True, 0, False, [])


def test_concurrent_misses_fetch_once_and_hold_up_nothing_else(node, front, in_s3, threads):
    layer, gate, arrived = in_s3(content := new_content(2 * MIB)), threading.Event(), threading.Event()
    front.intercept = lambda _: arrived.set() or (gate.wait(60) and None)
    with (
        node.device(layer) as (_, one),
        node.device(layer) as (_, other),
        node.device(node.layer_of(b"local" * 4096)) as (_, local),
        layers.open_layers([layer]) as (opened,),
    ):
        reads = [threads.submit(os.pread, fd, 4096, MIB) for fd in (one, other) * 6]
        direct = threads.submit(opened.read_into, memoryview(buffer := bytearray(4096)), 8 + MIB // 512)
        assert arrived.wait(60)
        assert os.pread(local, 512, 0).startswith(b"local")
        gate.set()
        direct.result()
        assert {each.result() for each in reads} == {bytes(buffer)} == {content[MIB:][:4096]}
    assert len(front.served) == 1


def test_sequential_reads_are_read_ahead(node, front, in_s3):
    with node.device(in_s3(content := new_content(16 * MIB))) as (_, fd):
        # Only a miss starts a read-ahead, and where misses fall depends on timing. So look after each chunk.
        for chunks_read, start in enumerate(range(0, len(content), CHUNK_BYTES), 1):
            for offset in range(start, start + CHUNK_BYTES, 65536):
                assert os.pread(fd, 65536, offset) == content[offset : offset + 65536]
            time.sleep(0.1)
            if len(cached_files(node)) > chunks_read + 4:
                break
        else:
            pytest.fail("the cache never got ahead of the reader")
    assert len(set(front.served)) == len(front.served)


def test_ten_times_the_cache_is_read_within_its_bound(node, s3, front, in_s3, threads):
    contents = [new_content(8 * MIB) for _ in range(5)]
    stacks = [in_s3(content) for content in contents]
    configure(node, s3, front, cache_bytes=4 * MIB)

    def read_all(fd, content):
        for offset in [*range(0, 8 * MIB, MIB), *random.Random(fd).sample(range(0, 7 * MIB, 512), 8)]:
            assert read(fd, MIB, offset) == content[offset : offset + MIB]

    with contextlib.ExitStack() as devices:
        fds = [devices.enter_context(node.device(layer))[1] for layer in stacks]
        reads = [threads.submit(read_all, *each) for each in zip(fds, contents, strict=True)]
        fetcher = node.process("agentenv.fetcher")
        while not all(each.done() for each in reads):
            fetcher.suspend()  # Or a listing could count a file and the one that replaced it.
            try:
                eventually(lambda: fetcher.status() == "stopped")
                assert cached_bytes(node) <= 4 * MIB
            finally:
                fetcher.resume()
            threading.Event().wait(0.1)
        for each in reads:
            each.result()
    assert cached_bytes(node) > 3 * MIB
    configure(node, s3, front, cache_bytes=MIB)
    assert cached_bytes(node) <= MIB


def test_a_cache_of_no_size_still_serves(node, s3, front, in_s3):
    layer = in_s3(content := new_content(2 * MIB))
    configure(node, s3, front, cache_bytes=0)
    with node.device(layer, writable=False) as (_, fd):
        assert read(fd, 2 * MIB) == content
    assert cached_files(node) == []


@pytest.mark.parametrize("harm", ["flip", "zero", "cut", "swap", "delete"])
def test_harm_to_the_cache_is_never_served(node, in_s3, harm):
    with node.device(in_s3(content := new_content(MIB))) as (_, fd):
        assert read(fd, MIB) == content
        stored = [path.read_bytes() for path in cached_files(node)]
        assert len(stored) == 5
        for path, own, other in zip(cached_files(node), stored, stored[1:] + stored[:1], strict=True):
            changes = {"flip": flipped(own), "zero": bytes(len(own)), "cut": own[: cache.PIECE_BYTES + 4]}
            path.write_bytes(changes.get(harm, other))
        if harm == "delete":
            shutil.rmtree(cache.directory_of(node.home))
        assert read(fd, MIB) == content
        assert [path.read_bytes() for path in cached_files(node)][:4] == stored[:4]


def test_a_full_disk_only_stops_the_caching(node, in_s3):
    layer, directory = in_s3(content := new_content(2 * MIB)), cache.directory_of(node.home)
    directory.mkdir()
    linux.mount("tmpfs", str(directory), "tmpfs", options="size=1m")
    try:
        (directory / "filler").write_bytes(bytes(MIB))
        with node.device(layer) as (_, fd):
            assert read(fd, 2 * MIB) == content
            assert os.listdir(directory) == ["filler"]
            (directory / "filler").unlink()
            assert read(fd, 2 * MIB) == content
            assert cached_files(node)
    finally:
        linux.detach_mount(str(directory))


def test_damage_from_the_source_is_fetched_again_or_is_an_io_error(node, front, in_s3):
    with node.device(in_s3(content := new_content(4 * MIB))) as (_, fd):
        front.alter = lambda body: flipped(body) if len(front.served) == 1 else body
        assert os.pread(fd, 4096, MIB) == content[MIB:][:4096]
        assert len(front.served) == 2
        front.alter = flipped
        with io_error():
            os.pread(fd, 4096, 3 * MIB)
        front.alter = lambda body: body
        assert os.pread(fd, 4096, 3 * MIB) == content[3 * MIB :][:4096]


def test_a_blob_that_is_cut_or_gone_is_an_io_error(node, s3, in_s3):
    blob = remote.blob_of(layer := in_s3(new_content(MIB)))
    store = open_store(s3.config(prefix="some/prefix"))
    store.put(blob.place.key, store.get_range(blob.place.key, start=0, length=10_000))
    with node.device(layer) as (_, fd):
        for offset in (0, MIB - 4096):
            with io_error():
                os.pread(fd, 4096, offset)
        store.delete(blob.place.key)
        with io_error():
            os.pread(fd, 4096, 0)
    with pytest.raises(errors.Damaged, match=f"the object store has no {blob.place.key}"):
        node.linked(blob)


@pytest.mark.parametrize("victim", [None, "agentenv.fetcher", "agentenv.storage.daemon", "keeper"])
def test_an_outage_only_stalls_whichever_process_is_killed_in_it(node, front, in_s3, threads, victim):
    with node.device(in_s3(content := new_content(MIB))) as (_, fd):
        refused = outage(front)
        reading = threads.submit(os.pread, fd, 4096, 8192)
        eventually(lambda: len(refused) >= 2)
        if victim:
            (node.process("agentenv.fetcher").parent() if victim == "keeper" else node.process(victim)).kill()
        assert not reading.done()
        front.intercept = lambda _: None
        assert reading.result(120) == content[8192:][:4096]


def test_an_outage_ends_for_a_removed_device_and_for_a_call(node, front, in_s3, threads, monkeypatch):
    with node.device(layer := in_s3(new_content(MIB))) as (name, fd):
        refused = outage(front)
        reading = threads.submit(os.pread, fd, 4096, 0)
        eventually(lambda: bool(refused))
        node.remove(name)
        with io_error():
            reading.result(60)
    monkeypatch.setattr(fetching, "WAIT_SECONDS_MAX", 0.5)
    with pytest.raises(errors.Unavailable):
        layers.merge([layer], node.new_path())


def test_wrong_keys_stall_a_device_until_a_credential_process_gives_right_ones(node, s3, front, in_s3, threads):
    layer = in_s3(content := new_content(MIB))
    configure(node, s3, front, access_key_secret="wrong-secret")
    with pytest.raises(errors.Forbidden, match="denies access") as refusal:
        layers.merge([layer], node.new_path())
    with node.device(layer) as (_, fd):
        front.served.clear()
        reading = threads.submit(os.pread, fd, 4096, 0)
        eventually(lambda: len(front.served) >= 2)
        printed = {"AccessKeyId": s3_server.KEY_ID, "SecretAccessKey": s3_server.SECRET, "Version": 1}
        configure(node, s3, front, access_key_secret="wrong-secret", credential_process=f"echo '{json.dumps(printed)}'")
        assert reading.result(60) == content[:4096]
    public = str(refusal.value).encode() + (node.home / "devices/daemon.log").read_bytes() + layer.read_bytes()
    assert not any(secret.encode() in public for secret in ("wrong-secret", s3_server.SECRET, s3_server.KEY_ID))
    assert fetching.sources_path(node.home).stat().st_mode & 0o777 == 0o600


def test_a_credential_process_that_fails_is_named(node, s3, front, in_s3):
    layer = in_s3(new_content(MIB))
    configure(node, s3, front, credential_process=f"{sys.executable} -S -c 'print(\"half-a-secret\")'")
    with pytest.raises(errors.Forbidden, match="credential_process") as failure:
        layers.merge([layer], node.new_path())
    assert "half-a-secret" not in str(failure.value)


def test_a_registry_with_expiring_tokens_and_redirects(node, registry, tmp_path):
    tokens, leaked = [], []
    packed(node.layer_of(content := new_content(4 * MIB)), tmp_path / "blob")
    with running_front(registry.host) as gate, running_front(registry.host) as store:

        def guard(request):
            if request.path.startswith("/token"):
                if request.headers["Authorization"] != "Basic dXNlcjpwYXNz":
                    return 401, {}, b""
                tokens.append(f"token{len(tokens)}")
                return 200, {}, json.dumps({"token": tokens[-1]}).encode()
            if tokens and request.headers["Authorization"] == f"Bearer {tokens[-1]}":
                return 307, {"Location": f"http://{store.host}{request.path}"}, b""
            return 401, {"WWW-Authenticate": f'Bearer realm="http://{gate.host}/token"'}, b""

        gate.intercept = guard
        store.intercept = lambda request: leaked.append(request.headers["Authorization"])
        blob = pushed(registry, tmp_path / "blob", gate.host, "team")
        node.set_login("team", Login("user", "pass"))
        with node.device(node.linked(blob)) as (_, fd):
            tokens.append("none that was given out")
            assert os.pread(fd, 4096, 2 * MIB) == content[2 * MIB :][:4096]
        assert len(tokens) == 3
        assert set(leaked) == {None}
        assert store.served_bytes() < blob.size / 3

        node.set_login("stranger", Login("user", "guess"))
        with pytest.raises(errors.Invalid, match="access is denied"):  # Though all that it asks for is cached.
            node.linked(replace(blob, place=replace(blob.place, login="stranger")))
        with pytest.raises(errors.Damaged, match="lacks the blob"):
            node.linked(replace(blob, digest=f"sha256:{'0' * 64}"))


def test_a_download_is_verified_and_makes_the_layer_local(node, front, in_s3):
    layer = in_s3(content := new_content(2 * MIB))
    front.alter = flipped
    with pytest.raises(errors.Damaged, match="does not match its digest"):
        remote.download(layer)
    assert remote.is_remote(layer)
    front.alter = lambda body: body
    remote.download(layer)
    outage(front)
    assert not remote.is_remote(layer)
    with node.device(layer) as (_, fd):
        assert read(fd, 2 * MIB) == content


def test_any_blob_can_be_downloaded_but_only_a_layer_linked(node, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "STORED_READ_BYTES_MAX", 1000)
    (tmp_path / "state").write_bytes(content := new_content(16384))
    remote.download_blob(node.home, blob := blob_at(tmp_path / "state"), output := io.BytesIO())
    assert output.getvalue() == content
    assert not remote.is_remote(tmp_path / "state")
    with pytest.raises(errors.Damaged, match="no LSMT header"):
        node.linked(blob)
    with pytest.raises(errors.Invalid, match="digest"):
        node.linked(replace(blob, digest="../x"))


def test_a_trace_prefetches_what_was_touched(node, front, in_s3):
    stack = [in_s3(content := new_content(8 * MIB)), node.layer_of(b"x" * MIB + bytes(7 * MIB))]
    offsets = (6 * MIB, 0, 3 * MIB)
    with node.device(*stack) as (name, fd):
        os.pread(fd, 4096, 7 * MIB)
        node.start_trace(name)
        for offset in offsets * 2:
            os.pread(fd, 4096, offset)
        trace = node.end_trace(name)
    assert [offset for offset, _ in trace] == list(offsets)
    shutil.rmtree(cache.directory_of(node.home))
    node.prefetch([layer.name for layer in stack], trace)
    eventually(lambda: len(cached_files(node)) == 2)
    refused = outage(front)
    with node.device(*stack) as (_, fd):
        assert os.pread(fd, 4096, 6 * MIB) == content[6 * MIB :][:4096]
        assert os.pread(fd, 4096, 3 * MIB) == content[3 * MIB :][:4096]
    assert refused == []


def test_a_descriptor_of_another_version_is_refused(node, in_s3):
    content = in_s3(new_content(MIB)).read_bytes()
    (layer := node.new_path()).write_bytes(content.replace(b"remote layer 1", b"remote layer 2", 1))
    with pytest.raises(errors.Damaged, match="version"):
        node.create("disk", MIB, [layer.name], writable=True)
