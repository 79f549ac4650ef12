import subprocess
from contextlib import closing

import trio
import trio.testing

from agentenv.vmm.process import Process


async def test_the_end_of_one_process_is_not_taken_for_anothers():
    """A wait that was given up leaves its descriptor's number to the next."""
    first, second = (subprocess.Popen(["sleep", "60"]) for _ in range(2))  # noqa: ASYNC220
    with first, second, closing(Process(first.pid)) as one, closing(Process(second.pid)) as other:
        with trio.move_on_after(0.01):
            await one.wait()

        async def watch():
            await other.wait()
            seen.append(other.has_ended())

        seen = []
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            await trio.testing.wait_all_tasks_blocked()
            first.kill()
            first.wait()
            await trio.testing.wait_all_tasks_blocked(0.05)
            other.kill()
    assert seen == [True]
