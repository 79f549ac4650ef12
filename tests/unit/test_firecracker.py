"""The parts of the driver that need no Firecracker. `tests/system/test_vmm_contract.py` runs the real one."""

import hashlib
import io
import os
import socket
import tarfile
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import trio
import trio.testing

from agentenv.errors import AgentEnvError, Damaged, Invalid, Unavailable
from agentenv.net.slot import new_namespace
from agentenv.vmm import base_image, private_files
from agentenv.vmm.driver import VmmError, VmmGone
from agentenv.vmm.firecracker_api import ANSWER_BYTES_MAX, Api
from agentenv.vmm.firecracker_release import PINNED, find_binary
from agentenv.vmm.jail import Jail
from agentenv.vmm.private_files import PrivateFiles, new_file_system
from agentenv.vmm.vsock import VsockLine
from tests.prepared import DEPS


@pytest.fixture
def release():
    """The pinned release's layout, behind a redirect as GitHub has it."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, content in ((f"{PINNED.member}.debug", b"symbols"), (PINNED.member, b"the program")):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response({"/release": 302, "/asset": 200}.get(self.path, 404))
            self.send_header("Location", "/asset")
            self.end_headers()
            self.wfile.write(packed.getvalue() if self.path == "/asset" else b"")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}/release"
        yield PINNED._replace(url=url, sha256=hashlib.sha256(packed.getvalue()).hexdigest())
        server.shutdown()


def test_the_release_is_downloaded_once(release, tmp_path):
    binary = find_binary(None, tmp_path, release)
    assert (binary.read_bytes(), os.access(binary, os.X_OK)) == (b"the program", True)
    assert find_binary(None, tmp_path, release._replace(url=f"{release.url}-gone")) == binary


def test_a_download_that_fails_or_differs_leaves_nothing(release, tmp_path):
    with pytest.raises(Damaged, match=f"SHA-256 {release.sha256}, not {PINNED.sha256}"):
        find_binary(None, tmp_path, release._replace(sha256=PINNED.sha256))
    with pytest.raises(Unavailable, match=r"404.*firecracker_path"):
        find_binary(None, tmp_path, release._replace(url=f"{release.url}-gone"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("says", "cause"), [(None, "not a file"), ("QEMU 10", "not Firecracker"), ("Firecracker v1.9.1", "oldest.*1.16.1")]
)
def test_the_operators_binary_must_be_a_firecracker_that_works(release, tmp_path, says, cause):
    own = tmp_path / "own"
    if says:
        own.write_text(f"#!/bin/sh\necho {says}")
        own.chmod(0o755)
    with pytest.raises(Invalid, match=cause):
        find_binary(own, tmp_path, release)


def test_its_limit_on_descriptors_lies_just_above_those_that_it_inherits(tmp_path):
    with closing(Jail(base_image.base_tree(DEPS))) as jail, (tmp_path / "said").open("w") as said:
        net_fd, fd = new_namespace(), said.fileno()
        command = ["/bin/sh", "-c", f"ulimit -n; test -e /proc/self/fd/{fd} && echo kept"]
        os.waitpid(jail.spawn(command, net_fd=net_fd, output_fd=fd, fds=[fd], spare_fds=100), 0)
        os.close(net_fd)
    assert (tmp_path / "said").read_text() == f"{fd + 101}\nkept\n"


def test_private_files_are_bounded_and_lead_nowhere_else(tmp_path):
    (tmp_path / "outside").touch()
    with new_file_system(12345, 8192) as root, socket.socket(socket.AF_UNIX) as outside:
        outside.bind(str(tmp_path / "socket"))
        outside.listen()
        inside = Path(f"/proc/self/fd/{root}")
        files = PrivateFiles(inside)
        (inside / "file").symlink_to(tmp_path / "outside")
        (inside / "socket").symlink_to(tmp_path / "socket")
        os.mkfifo(inside / "pipe")
        for use, name in ((files.open, "file"), (files.open, "pipe"), (files.connect, "socket")):
            with pytest.raises(OSError, match="wrong kind"):
                use(name)
        with pytest.raises(FileExistsError):
            files.create("file", b"x")
        with pytest.raises(OSError, match="No space"):
            files.create("large", bytes(12288))
        assert os.path.samefile(inside / "..", inside)
        files.close()


def test_unwritten_pages_stay_holes_or_there_are_no_private_files(monkeypatch, tmp_path):
    """In Firecracker's diff a hole is a page that has not changed, while zeros are zeros."""
    with new_file_system(0, 4 << 20) as root, open(f"/proc/self/fd/{root}/diff", "wb", buffering=0) as diff:
        diff.truncate(4 << 20)
        diff.write(b"x")
        assert os.lseek(diff.fileno(), 0, os.SEEK_HOLE) == 4096
    (tmp_path / "setting").write_text("always within_size advise never deny [force]\n")
    monkeypatch.setattr(private_files, "_HUGE_PAGES", tmp_path / "setting")
    with pytest.raises(AgentEnvError, match="write `never`"), new_file_system(0, 4096):
        pass


@pytest.mark.parametrize(
    ("answer", "error", "cause"),
    [
        (b'HTTP/1.1 400 \r\nContent-Length: 22\r\n\r\n{"fault_message":"no"}', VmmError, "refused GET /: no"),
        (b"HTTP/1.1 200 \r\nContent-Length: 999999\r\n\r\n" + bytes(ANSWER_BYTES_MAX), VmmGone, "too long"),
        (b"HTTP/1.1 200 \r\nContent-Length: 2\r\n\r\n[]", VmmGone, "ended"),
        (b"", VmmGone, "ended"),
    ],
    ids=["refusal", "endless", "malformed", "silent"],
)
async def test_a_bad_answer_is_an_error(answer, error, cause):
    ours, theirs = trio.socket.socketpair()
    with theirs:
        await trio.SocketStream(theirs).send_all(answer)
        theirs.shutdown(socket.SHUT_WR)
        with pytest.raises(error, match=cause):
            await Api(lambda: ours).state()


async def test_the_line_redials_and_carries_on_after_a_cut(nursery):
    dialled, calls = trio.open_memory_channel(8)
    heard, hearing = trio.open_memory_channel(8)

    def connect():
        ours, theirs = trio.socket.socketpair()
        dialled.send_nowait(theirs)
        return ours

    async def listen():
        while True:
            heard.send_nowait(await line.recv(100))

    async def pick_up(reply):
        guest = await calls.receive()
        assert await guest.recv(100) == b"CONNECT 52\n"
        await guest.send(reply)
        return guest

    line = VsockLine(connect)
    nursery.start_soon(listen)
    line.mend()
    (await pick_up(b"")).close()
    with await pick_up(b"OK 1\nbefore") as guest:
        assert await hearing.receive() == b"before"
        line.cut()
        assert await guest.recv(100) == b""
    nursery.start_soon(line.sendmsg, [memoryview(b"held")])
    await trio.testing.wait_all_tasks_blocked()
    assert not calls.statistics().current_buffer_used
    line.mend()
    with await pick_up(b"OK 2\nafter") as guest:
        assert (await guest.recv(100), await hearing.receive()) == (b"held", b"after")
        nursery.cancel_scope.cancel()
