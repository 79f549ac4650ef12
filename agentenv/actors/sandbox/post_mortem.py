"""Why a VM has ended by itself. A trainer must be able to tell the agent's doing from the host's."""

import re
from pathlib import Path

import trio

from agentenv.actors.vm import Vm
from agentenv.model import Reason
from agentenv.storage.database import free_bytes

LAST_WORDS_SECONDS = 5
FULL_DISK_BYTES = 4 << 20  # With less free than this, a guest's writes have been waiting.


async def cause_of_death(vm: Vm, layers: Path) -> tuple[Reason, str]:
    by_its_guest = False
    with trio.move_on_after(LAST_WORDS_SECONDS):
        by_its_guest = await vm.vmm.guest_shut_down()
    return classify(vm.console(), by_its_guest=by_its_guest, disk_is_full=free_bytes(layers) < FULL_DISK_BYTES)


def classify(console: str, *, by_its_guest: bool, disk_is_full: bool) -> tuple[Reason, str]:
    if not by_its_guest:
        return "host_fault", "its VMM ended unexpectedly"
    if not (panic := re.search(r"Kernel panic[ -~]{0,200}", console)):
        return "guest_shutdown", "its guest rebooted or powered off"
    if re.search(r"Out of memory|deadlocked on memory", panic[0]):
        return "guest_out_of_memory", f"its guest ran out of memory: {panic[0]}"
    if disk_is_full:
        return "disk_full", f"its guest stopped while the server's disk was full: {panic[0]}"
    return "guest_panic", f"its guest stopped: {panic[0]}"
