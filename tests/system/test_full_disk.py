"""A server whose home is on a disk that really fills."""

import errno
import subprocess
from contextlib import contextmanager

import pytest
from e2b import Sandbox

from agentenv import linux
from tests import running_server as servers
from tests.running_server import eventually
from tests.shared_repository import NO_POOLS


@pytest.fixture
def small(tmp_path, monkeypatch):
    (disk := tmp_path / "disk").mkdir()
    linux.mount("tmpfs", str(disk), "tmpfs", options="size=900m")
    monkeypatch.setattr(servers, "CACHE", disk)
    try:
        with servers.running_server(NO_POOLS + "[snapshot]\nmin_free_mb = 16\n") as server:
            yield server
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@contextmanager
def filled(server):
    """Gives a function that also takes what has been freed since."""

    def fill():
        with pytest.raises(OSError, match=f"Errno {errno.ENOSPC}"):
            while True:
                file.write(bytes(1 << 20))

    with (server.home / "filler").open("ab", buffering=0) as file:
        try:
            fill()
            yield fill
        finally:
            file.truncate(0)


def test_a_full_disk_fails_captures_harms_nothing_and_lets_sandboxes_be_killed(small):
    server = small
    stored, running, doomed = (Sandbox.create(timeout=600) for _ in range(3))
    for each in (stored, running):
        each.commands.run("echo whole > /dev/shm/note; echo whole > note; sync")
    stored.pause()
    reserve = server.home / "records.reserve"
    reserved = reserve.stat().st_size
    with filled(server) as fill:
        refused = server.http.post("/sandboxes", json={"templateID": "base"})
        assert (refused.status_code, "nearly full" in refused.text) == (507, True)
        for verb in ("pause", "snapshots"):
            failed = server.http.post(f"/sandboxes/{running.sandbox_id}/{verb}", json={})
            assert failed.status_code == 507, failed.text
            fill()
        assert doomed.kill()
        assert reserve.stat().st_size < reserved
    assert eventually(lambda: not server.record(doomed).vm)
    running.pause()
    for each in (stored, running):
        assert each.connect().commands.run("cat note /dev/shm/note").stdout == "whole\nwhole\n"


def test_a_snapshot_whose_template_cannot_be_written_is_not_kept(server, sandbox):
    store = server.home / "snapshot-store"
    linux.mount(str(store / "templates"), str(store / "templates"), "", linux.MS_BIND)  # No rename crosses a mount.
    try:
        assert server.http.post(f"/sandboxes/{sandbox.sandbox_id}/snapshots", json={}).status_code == 500
    finally:
        subprocess.run(["umount", store / "templates"], check=True)
    taken = server.record(sandbox).snapshot
    assert not (store / "snapshots" / taken.id).exists()
    sandbox.kill()
    eventually(lambda: not (store / "layers" / taken.device_state).exists())
