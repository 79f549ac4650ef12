"""Volumes, through E2B's SDK and in real guests."""

import os
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import Sandbox, Volume, VolumeException, VolumeNotFoundException, VolumePathNotFoundException

from tests.guest_commands import run
from tests.running_server import running_server
from tests.teams import new_team

SIZE_MIB = 32
CONFIG = f"[pool]\nlow_watermark = 0\nhigh_watermark = 0\n[volumes]\nsize_mib = {SIZE_MIB}\n"
# Holds the log open, and writes each digit that it is sent at that offset, or says why it cannot.
WRITER = """
import os
log = os.open("/mnt/v/log", os.O_WRONLY | os.O_CREAT)
while True:
    digit = open("/tmp/digits", "rb").read()
    try:
        os.pwrite(log, digit, int(digit))
        os.fsync(log)
        outcome = "written"
    except OSError as error:
        outcome = error.strerror
    with open("/tmp/outcome", "w") as pipe:
        pipe.write(outcome)
"""


@pytest.fixture(scope="module")
def node():
    with running_server(CONFIG) as server:
        yield server


@pytest.fixture
def volume(node):
    return Volume.create(f"v{os.urandom(4).hex()}")


@pytest.fixture(scope="module")
def shared(node):
    """A volume, and a sandbox that mounts it and has no internet."""
    volume = Volume.create("shared")
    return volume, Sandbox.create(timeout=900, volume_mounts={"/mnt/v": volume}, allow_internet_access=False)


def test_contents_are_written_listed_changed_and_removed(volume):
    assert volume.list("/") == []
    data = os.urandom(3_000_000)
    made = volume.write_file("/a/b/c, é.bin", data, uid=5, mode=0o600, force=True)
    assert (made.name, made.size, made.uid, made.gid, made.mode) == ("c, é.bin", len(data), 5, 1000, 0o600)
    assert volume.read_file(made.path, format="bytes") == b"".join(volume.read_file(made.path, format="stream")) == data
    assert volume.write_file(made.path, "").mode == 0o600
    assert volume.read_file(made.path) == ""
    assert volume.make_dir("a/d", mode=0o700).mode == 0o700
    assert [each.path for each in volume.list("/", depth=2)] == ["/a", "/a/b", "/a/d"]
    assert volume.update_metadata("/a/d", gid=7).gid == 7
    for refused, cause in [
        (lambda: volume.write_file(made.path, "x", force=False), "already exists"),
        (lambda: volume.make_dir("/a"), "already exists"),
        (lambda: volume.read_file("/a"), "is a directory"),
        (lambda: volume.write_file("/", "x"), "is a directory"),
        (lambda: volume.remove("/.."), "root cannot be removed"),
        (lambda: volume.get_info("a\0b"), "zero byte"),
    ]:
        with pytest.raises(VolumeException, match=cause):
            refused()
    volume.remove("/a")
    assert not volume.exists("/a")
    with pytest.raises(VolumePathNotFoundException):
        volume.write_file("/a/b", "x")


def test_a_write_that_does_not_fit_changes_nothing(volume):
    volume.write_file("/file", "kept")
    with pytest.raises(VolumeException, match="volume is full"):
        volume.write_file("/file", bytes(SIZE_MIB << 20))
    assert (volume.read_file("/file"), len(volume.list("/"))) == ("kept", 1)


def test_a_volume_is_its_teams_alone_until_it_is_deleted(node, volume):
    assert Volume.connect(volume.volume_id).token == volume.token
    assert volume.name in [each.name for each in Volume.list()]
    with pytest.raises(VolumeException, match="already exists"):
        Volume.create(volume.name)
    with new_team(node) as other:
        assert (Volume.list(), Volume.destroy(volume.volume_id)) == ([], False)
        with pytest.raises(VolumeNotFoundException):
            Volume.connect(volume.volume_id)
        reply = other.post("/sandboxes", json={"volumeMounts": [{"name": volume.name, "path": "/v"}]})
        assert (reply.status_code, "was not found" in reply.text) == (400, True)
        token = {"Authorization": f"Bearer {Volume.create(volume.name).token}"}
        assert httpx.get(f"{node.url}/volumecontent/{volume.volume_id}/dir?path=/", headers=token).status_code == 401
    assert [Volume.destroy(volume.volume_id) for _ in range(2)] == [True, False]
    assert list(node.home.glob(f"volumes/{volume.volume_id}*")) == []
    assert volume.token not in node.log


@pytest.mark.parametrize("paths", [["data"], ["/"], ["/run"], ["/proc/x"], ["/a/../b"], ["/a\n"], ["/a", "/a/b"]])
def test_a_bad_mount_path_is_refused(node, shared, paths):
    reply = node.http.post("/sandboxes", json={"volumeMounts": [{"name": "shared", "path": path} for path in paths]})
    assert (reply.status_code, repr(paths[0]) in reply.json()["message"]) == (400, True)


def test_a_guest_uses_it_as_a_directory(shared):
    volume, sandbox = shared
    assert sandbox.get_info().volume_mounts == [{"name": "shared", "path": "/mnt/v"}]
    volume.write_file("/work/run", "#!/bin/sh\necho ran\n", mode=0o755, force=True)
    volume.write_file("/work/private", "secret", uid=0, mode=0o600)
    volume.make_dir("/work/roots", uid=0, gid=0)
    script = """set -e; cd /mnt/v/work; ./run
        head -c 2000000 /dev/urandom > /tmp/big; cp /tmp/big big; cmp big /tmp/big
        mkdir many; (cd many; touch $(seq -f %0200g 250)); ls -l many | grep -c user; rm -r many
        echo one > a; ln a b; mv b c; ln -s c d; echo two >> d; truncate -s 6 a; chmod 640 a; touch -d @1000 a
        mkfifo pipe; stat -c '%h %a %Y %U' c
        cat private || echo unreadable; mkdir roots/mine || echo unwritable"""
    assert run(sandbox, script).splitlines() == ["ran", "250", "2 640 1000 user", "unreadable", "unwritable"]
    assert volume.read_file("/work/d") == "one\ntw"
    assert volume.read_file("/work/big", format="bytes") == sandbox.files.read("/tmp/big", format="bytes")
    with pytest.raises(VolumeException, match="not a regular file"):
        volume.read_file("/work/pipe")
    volume.write_file("/work/c", "replaced")
    assert sandbox.files.read("/mnt/v/work/c") == "replaced"
    sandbox.files.write("/mnt/v/work/sent", "by the SDK")
    assert volume.read_file("/work/sent") == "by the SDK"
    assert "No space" in run(sandbox, f"dd if=/dev/zero of=/mnt/v/full bs=1M count={SIZE_MIB} 2>&1; rm /mnt/v/full")


def test_creating_a_file_that_exists_needs_the_right_to_write_it(shared):
    volume, sandbox = shared
    for name, uid in (("emptied", 0), ("extended", 0), ("own", 1000)):  # The guest has never looked these up.
        volume.write_file(f"/unseen/{name}", "kept", uid=uid, gid=uid, force=True)
    run(sandbox, "cd /mnt/v/unseen; echo x > emptied; echo x >> extended; echo x >> own")
    found = [volume.read_file(f"/unseen/{name}") for name in ("emptied", "extended", "own")]
    assert found == ["kept", "kept", "keptx\n"]


def test_no_link_leads_out_and_no_device_gets_in(shared, tmp_path):
    volume, sandbox = shared
    (outside := tmp_path / "outside").write_text("the host's")
    script = (
        f"cd /mnt/v; ln -s {tmp_path} absolute; ln -s ../../../../../..{tmp_path} relative; mknod null c 1 3 2>&1 || :"
    )
    assert "not permitted" in run(sandbox, script, user="root")
    for path in ("/absolute/outside", "/relative/outside", f"../../../../../..{outside}"):
        with pytest.raises(VolumePathNotFoundException):
            volume.read_file(path)
        with pytest.raises(VolumePathNotFoundException):
            volume.write_file(path, "changed")
    volume.write_file(str(outside), "the volume's", force=True)
    assert volume.read_file("/absolute/outside") == volume.read_file("/relative/outside") == "the volume's"
    volume.remove("/absolute")
    assert outside.read_text() == "the host's"


def test_a_fork_and_a_pause_in_the_middle_of_writing_lose_nothing(shared):
    volume, parent = shared
    copying = "until [ -e /tmp/stop ]; do cp /tmp/data /mnt/v/$(hostname) || touch /tmp/failed; done; touch /tmp/done"
    finish = "touch /tmp/stop; until [ -e /tmp/done ]; do sleep 0.1; done; test ! -e /tmp/failed"
    run(parent, f"head -c 3000000 /dev/urandom > /tmp/data; ({copying}) > /dev/null 2>&1 & sleep 0.5")
    (child,) = parent.fork()
    with child:
        parent.pause()
        parent.connect(timeout=900)
        run(parent, finish)
        run(child, finish)
        run(child, f"cmp /tmp/data /mnt/v/{parent.sandbox_id} && echo from the child > /mnt/v/note")
        assert run(parent, "cat /mnt/v/note") == volume.read_file("/note").strip() == "from the child"


def test_appends_from_two_sandboxes_are_all_kept_if_they_take_turns(shared):
    volume, parent = shared
    turn = "until mkdir log.lock 2> /dev/null; do :; done; echo $(hostname) $n >> log; rmdir log.lock"
    (child,) = parent.fork()
    with child, ThreadPoolExecutor() as threads:
        list(threads.map(lambda each: run(each, f"cd /mnt/v; for n in $(seq 10); do {turn}; done"), (parent, child)))
    expected = [f"{each.sandbox_id} {n}" for each in (parent, child) for n in range(1, 11)]
    assert sorted(volume.read_file("/log").splitlines()) == sorted(expected)


def test_a_mount_that_fails_fails_the_create(node, volume):
    reply = node.http.post("/sandboxes", json={"volumeMounts": [{"name": volume.name, "path": "/etc/passwd/v"}]})
    assert "cannot mount its volumes" in reply.json()["message"]
    assert Volume.destroy(volume.volume_id)


def test_an_open_file_lasts_through_fork_pause_and_restart_but_not_into_a_strangers_sandbox(node, volume):
    def send(sandbox, digit):
        return run(sandbox, f"printf {digit} > /tmp/digits; cat /tmp/outcome")

    parent = Sandbox.create(timeout=900, volume_mounts={"/mnt/v": volume})
    parent.files.write("/tmp/writer.py", WRITER)
    run(parent, "mkfifo /tmp/digits /tmp/outcome; python3 /tmp/writer.py > /dev/null 2>&1 &")
    assert send(parent, 0) == "written"
    volume.make_dir("/moved")
    run(parent, "mv /mnt/v/log /mnt/v/moved/")

    (child,) = parent.fork()
    assert send(child, 1) == "written"
    assert volume.read_file("/moved/log") == "01"
    child.pause()
    node.kill()
    node.start()
    assert send(parent, 2) == "written"
    child.connect()
    assert send(child, 3) == "written"
    child.kill()

    with Sandbox.create(parent.create_snapshot().snapshot_id) as stranger:
        assert send(stranger, 4) == "Stale file handle"
        assert run(stranger, "ls -A /mnt/v") == ""
    assert volume.read_file("/moved/log") == "0123"

    node.http.post(f"/sandboxes/{parent.sandbox_id}/pause", json={"memory": False}).raise_for_status()
    with pytest.raises(VolumeException, match=parent.sandbox_id):
        Volume.destroy(volume.volume_id)
    parent.connect()
    assert run(parent, "ls /mnt/v") == "moved"
    parent.kill()
    assert Volume.destroy(volume.volume_id)
    assert "Traceback" not in node.log
