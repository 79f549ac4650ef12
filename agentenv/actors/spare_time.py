"""Work that is only worth doing on a core that nobody else wants."""

import os
from collections.abc import Callable
from pathlib import Path

import trio

from agentenv.actors.vm import Vm
from agentenv.guest import wire

LOAD_POLL_SECONDS = 0.05
LULL_SECONDS_MAX = 1  # So that a host that is always busy still refills its pools.
PRIMING_AFTER_SECONDS = 0.05  # A user who does not think has asked for something by then.
PRIMING_WAIT_SECONDS_MAX = 30


class Primer:
    """While a cold VM's user thinks, it has the guest run the code that its first command will."""

    def __init__(self, has_memory: Callable[[], bool]) -> None:
        self._has_memory = has_memory
        self._turn = trio.Lock()

    async def prime(self, vm: Vm) -> None:
        with trio.move_on_after(PRIMING_WAIT_SECONDS_MAX):
            await trio.sleep(PRIMING_AFTER_SECONDS)
            async with self._turn:
                await _free_core()
                if self._has_memory() and not vm.is_stopped:
                    vm.channel.tell(wire.Prime())
                    await trio.sleep(LOAD_POLL_SECONDS)  # Until its work shows in the load.


async def lull() -> None:
    """Wait a little for a free core. The server's own part in a refill cannot be given a low priority."""
    with trio.move_on_after(LULL_SECONDS_MAX):
        await _free_core()


async def _free_core() -> None:
    while _runnable_threads() > (os.cpu_count() or 1):  # noqa: ASYNC110 (the kernel has no event for it)
        await trio.sleep(LOAD_POLL_SECONDS)


def _runnable_threads() -> int:
    return int(Path("/proc/loadavg").read_bytes().split()[3].partition(b"/")[0])
