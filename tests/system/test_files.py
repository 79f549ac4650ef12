"""Files, through the stock SDKs and raw HTTP."""

import asyncio
import gzip
import io
import random
import time

import httpx
import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    FileNotFoundException,
    FilesystemEventType,
    FileType,
    InvalidArgumentException,
    NotEnoughSpaceException,
    Sandbox,
)

from tests.envd_client import Envd

DATA = random.Random(1).randbytes(2_000_003)
OCTETS = {"Content-Type": "application/octet-stream"}


@pytest.fixture(scope="module")
def sandbox(server):
    with Sandbox.create() as shared:
        shared.files.write("/tmp/data", DATA)
        yield shared


@pytest.fixture
def files(sandbox):
    return sandbox.files


@pytest.fixture
def envd(server, sandbox):
    return Envd(server, sandbox)


@pytest.mark.parametrize("size", [0, 5, 512 * 1024, len(DATA)])
@pytest.mark.parametrize("way", [{}, {"use_octet_stream": True}, {"gzip": True}], ids=["form", "octets", "gzip"])
def test_contents_round_trip(files, size, way):
    files.write("round-trip", b"an older, longer text")
    assert files.write("round-trip", DATA[:size], **way).path == "/home/user/round-trip"
    assert files.read("round-trip", format="bytes") == DATA[:size]


def test_streams_round_trip(files):
    files.write("streamed", io.BytesIO(DATA))
    assert b"".join(files.read("streamed", format="stream")) == DATA


def test_awkward_names_round_trip_alone_and_in_a_form(files):
    names = ["a b", "100%25 + 1", "😀;=&?#", "漢字", "back\\slash"]
    written = files.write_files([{"path": f"form/{name}", "data": name} for name in names])
    assert [file.path for file in written] == [f"/home/user/form/{name}" for name in names]
    for name in names:
        assert files.write(f"alone/{name}", name).name == name
        assert files.read(f"form/{name}") == files.read(f"alone/{name}") == name
    assert [entry.name for entry in files.list("form")] == sorted(names)


def test_many_files_go_in_one_request_and_come_back_in_one_listing(files):
    paths = [f"/tmp/many/{number:04}" for number in range(1100)]
    assert [file.path for file in files.write_files([{"path": path, "data": "x"} for path in paths])] == paths
    assert [entry.path for entry in files.list("/tmp/many")] == paths


def test_directories_are_made_listed_moved_and_removed(files):
    assert files.make_dir("tree/a/b")
    assert not files.make_dir("tree/a/b")
    assert [entry.name for entry in files.list("tree")] == ["a"]
    assert files.rename("tree/a/b", "tree/c/d").type == FileType.DIR
    assert [entry.path.removeprefix("/home/user/tree/") for entry in files.list("tree", depth=2)] == ["a", "c", "c/d"]
    assert files.list("tree/a") == []
    files.remove("tree")
    assert not files.exists("tree")


def test_an_entry_describes_its_file(sandbox, files):
    files.write("/tmp/described", "12345", user="root", metadata={"Origin": "a test"})
    sandbox.commands.run("touch -d @1000000000.5 /tmp/described; ln -s described /tmp/link", user="root")
    info = files.get_info("/tmp/described")
    assert (info.size, info.mode, info.permissions, info.owner) == (5, 0o644, "-rw-r--r--", "root")
    assert (info.modified_time.timestamp(), info.metadata) == (1000000000.5, {"origin": "a test"})
    link = files.get_info("/tmp/link")
    assert (link.type, link.symlink_target) == (FileType.SYMLINK, "/tmp/described")
    assert files.read("/tmp/link") == "12345"


def test_failures_raise_what_e2b_raises(files):
    for attempt in (files.read, files.get_info, files.list, files.watch_dir):
        with pytest.raises(FileNotFoundException):
            attempt("/missing")
    with pytest.raises(InvalidArgumentException, match="directory"):
        files.read("/tmp")
    with pytest.raises(InvalidArgumentException, match="directory"):
        files.write("/tmp", DATA)
    with pytest.raises(InvalidArgumentException, match="metadata"):
        files.write("/tmp/x", "", metadata={"big": "x" * 5000})
    with pytest.raises(AuthenticationException):
        files.read("/tmp/data", user="stranger")


def test_a_full_disk_is_reported_while_the_client_is_still_sending(sandbox, files):
    sandbox.commands.run("mkdir /small && mount -t tmpfs -o size=1m small /small", user="root")
    with pytest.raises(NotEnoughSpaceException):
        files.write("/small/big", io.BytesIO(bytes(64 << 20)))


def test_files_whose_size_is_untrue_are_read_whole(files):
    assert files.read("/proc/version").startswith("Linux version")
    assert files.read("/sys/class/net/lo/mtu") == "65536\n"


@pytest.mark.parametrize(
    ("wanted", "start", "stop"),
    [("0-0", 0, 1), ("10-1500000", 10, 1500001), ("1500000-", 1500000, len(DATA)), ("-7", len(DATA) - 7, len(DATA))],
)
def test_a_range_gives_that_part(envd, wanted, start, stop):
    reply = envd.files("GET", "/tmp/data", {"Range": f"bytes={wanted}"})
    assert (reply.status_code, reply.headers["Content-Range"]) == (206, f"bytes {start}-{stop - 1}/{len(DATA)}")
    assert reply.content == DATA[start:stop]


def test_a_range_past_the_end_or_of_a_changed_file_is_not_served(envd):
    assert envd.files("GET", "/tmp/data", {"Range": "bytes=9000000-"}).status_code == 416
    assert envd.files("GET", "/tmp/data", {"Range": "bytes=0-0", "If-Range": "yesterday"}).content == DATA
    assert envd.files("HEAD", "/tmp/data").headers["Content-Length"] == str(len(DATA))


def test_a_file_that_shrinks_breaks_its_download(sandbox, envd):
    sandbox.commands.run("truncate -s 200M /tmp/shrinking")
    with envd.http.stream("GET", "/files?path=/tmp/shrinking", headers=envd.headers) as reply:
        sandbox.commands.run("truncate -s 0 /tmp/shrinking")
        with pytest.raises(httpx.RemoteProtocolError):
            reply.read()


def test_a_broken_upload_is_refused(envd):
    gzipped = OCTETS | {"Content-Encoding": "gzip"}
    form = {"Content-Type": "multipart/form-data; boundary=b"}
    cut_form = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\ndata'
    for headers, body in [(gzipped, gzip.compress(DATA)[:-3]), (gzipped, b"plain"), (form, cut_form), ({}, b"x")]:
        assert envd.files("POST", "/tmp/broken", headers, content=body).status_code == 400
    assert envd.files("POST", None, OCTETS, content=b"nameless").status_code == 400


def test_signed_urls_work_with_no_headers_and_only_for_what_was_signed(sandbox):
    url = sandbox.upload_url("signed +é", use_signature_expiration=60)
    assert httpx.post(url, files={"file": b"hello"}).json()[0]["path"] == "/home/user/signed +é"
    assert httpx.get(url).status_code == 401
    url = sandbox.download_url("signed +é")
    assert httpx.get(url).content == b"hello"
    for forged in (url.replace("signed", "other"), url + "&username=root", url + f"&signature_expiration={2**40}"):
        assert httpx.get(forged).status_code == 401


def test_a_signed_url_lapses(sandbox, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: 1000)
        url = sandbox.download_url("/tmp/data", use_signature_expiration=60)
    assert httpx.get(url).json() == {"code": 401, "message": "signature is already expired"}


def test_a_polled_watcher_sees_three_events_for_an_upload_and_outlives_a_pause(sandbox, files, envd):
    files.make_dir("polled")
    watcher = files.watch_dir("polled", include_entry=True)
    sandbox.pause()
    sandbox.connect()
    files.write("polled/new", "text")
    events = watcher.get_new_events()
    kinds = FilesystemEventType
    assert [event.type for event in events] == [kinds.CREATE, kinds.CHMOD, kinds.WRITE]
    assert {(event.name, event.entry.path) for event in events} == {("new", "/home/user/polled/new")}
    assert watcher.get_new_events() == []
    watcher.stop()
    assert envd.call("filesystem.Filesystem/RemoveWatcher", {"watcherId": watcher._watcher_id}).status_code == 404


def test_the_async_sdk_streams_the_events_of_a_whole_tree(sandbox):
    async def watch():
        files = (await AsyncSandbox.connect(sandbox.sandbox_id)).files
        await files.make_dir("watched")
        events = asyncio.Queue()
        watcher = await files.watch_dir("watched", events.put_nowait, recursive=True)
        await files.write("watched/later/file", "text")
        names = [(await asyncio.wait_for(events.get(), 60)).name]
        while names[-1] == "later":
            names.append((await asyncio.wait_for(events.get(), 60)).name)
        await watcher.stop()
        return names[0], names[-1], await files.read("watched/later/file")

    assert asyncio.run(watch()) == ("later", "later/file", "text")
