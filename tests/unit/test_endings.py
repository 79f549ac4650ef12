import time

import pytest
from msgspec.structs import replace

from agentenv.actors.node import _starting
from agentenv.actors.sandbox.post_mortem import classify
from agentenv.model import Context, Lifecycle, Machine, Settings, Snapshot

PANIC = "[ 1.2] Kernel panic - not syncing: "


@pytest.mark.parametrize(
    ("console", "by_its_guest", "disk_is_full", "reason"),
    [
        (PANIC + "System is deadlocked on memory", True, False, "guest_out_of_memory"),
        (PANIC + "EXT4-fs (device vdb): panic forced after error", True, True, "disk_full"),
        (PANIC + "EXT4-fs (device vdb): panic forced after error", True, False, "guest_panic"),
        (PANIC + "a guest can print anything", False, False, "host_fault"),
        ("", True, True, "guest_shutdown"),
    ],
)
def test_the_reason_follows_from_the_last_words(console, by_its_guest, disk_is_full, reason):
    assert classify(console, by_its_guest=by_its_guest, disk_is_full=disk_is_full)[0] == reason


def test_a_drain_does_not_let_a_sandbox_outlive_its_deadline_or_die_before_it():
    machine, now = Machine(1, 512, 1024), time.time()
    snapshot = Snapshot(id="s", created_at=0, kit="k", accelerator="tcg", machine=machine, context=Context(), disk=())

    def drained(on_timeout):
        new = _starting("a", snapshot, Settings(template_id="t", lifecycle=Lifecycle(on_timeout)), Context(), 100)
        return replace(new, state="paused", deadline=now, drained_until=now + 100)

    assert [drained("kill").overdue(now + later, 10) for later in (99, 101)] == [None, "deadline"]
    assert [drained("pause").overdue(now + later, 10) for later in (99, 109, 111)] == [None, None, "retention"]
