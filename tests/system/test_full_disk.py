"""A server whose home is on a disk that really fills."""

import subprocess
from contextlib import contextmanager

import pytest
from e2b import Sandbox

from agentenv import linux
from tests import running_server as servers
from tests.chaos.disk import new_disk
from tests.running_server import eventually
from tests.shared_repository import NO_POOLS


@pytest.fixture
def disk(tmp_path):
    """Not a tmpfs, where a guest needs room even to touch a page of its memory."""
    with new_disk(tmp_path / "disk", 1200) as disk:
        yield disk


@pytest.fixture
def small(disk, monkeypatch):
    monkeypatch.setattr(servers, "CACHE", disk.path)
    with servers.running_server(NO_POOLS + "[snapshot]\nmin_free_mb = 16\n") as server:
        yield server


@contextmanager
def filled(disk):
    try:
        disk.fill()
        yield
    finally:
        disk.make_room()


def test_a_full_disk_fails_captures_harms_nothing_and_lets_sandboxes_be_killed(small, disk):
    server = small
    stored, running, doomed = (Sandbox.create(timeout=600) for _ in range(3))
    for each in (stored, running):
        each.commands.run("echo whole > /dev/shm/note; echo whole > note; sync")
    stored.pause()
    reserve = server.home / "records.reserve"
    reserved = reserve.stat().st_size
    with filled(disk):
        refused = server.http.post("/sandboxes", json={"templateID": "base"})
        assert (refused.status_code, "nearly full" in refused.text) == (507, True)
        for verb in ("pause", "snapshots"):
            failed = server.http.post(f"/sandboxes/{running.sandbox_id}/{verb}", json={})
            assert failed.status_code == 507, failed.text
            disk.fill()
        assert doomed.kill()
        assert reserve.stat().st_size < reserved
    assert eventually(lambda: not server.record(doomed).vm)
    running.pause()
    for each in (stored, running):
        assert each.connect().commands.run("cat note /dev/shm/note").stdout == "whole\nwhole\n"


def test_a_guests_writes_wait_for_room_and_it_can_be_killed_meanwhile(small, disk):
    patient, doomed = (Sandbox.create(timeout=600) for _ in range(2))
    script = "head -c 8M /dev/urandom > /dev/shm/data; read; dd if=/dev/shm/data of=data bs=1M oflag=direct"
    writers = [each.commands.run(script, background=True, stdin=True, timeout=0) for each in (patient, doomed)]
    vmm, log = small.vmm_of(doomed), small.home / "devices/daemon.log"
    log.write_text("So that it has a block with room in it.\n")
    with filled(disk):
        for each, writer in zip((patient, doomed), writers, strict=True):
            each.commands.send_stdin(writer.pid, "\n")
        eventually(lambda: "writes wait for room" in log.read_text(), 120)
        assert small.http.post(f"/sandboxes/{patient.sandbox_id}/pause").status_code == 507
        assert doomed.kill()
        eventually(lambda: vmm not in small.processes())
    assert writers[0].wait().exit_code == 0
    patient.commands.run("dd if=data bs=1M iflag=direct | cmp - /dev/shm/data")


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
