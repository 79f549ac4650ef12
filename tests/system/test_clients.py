"""The stock clients that the other tests do not use."""

import asyncio
import os
import subprocess

import pytest
from e2b import AsyncSandbox, CommandExitException, SandboxQuery

from tests.clients import OLD_PYTHON, javascript_tour, python_tour

TOURS = {
    "old python": python_tour(OLD_PYTHON),
    "javascript": javascript_tour(),
    "old javascript": javascript_tour("e2b-old"),
}


@pytest.mark.parametrize("client", TOURS)
def test_a_stock_client_works_unchanged(server, client):
    tour = subprocess.run(TOURS[client], capture_output=True, text=True, timeout=240)
    assert (tour.returncode, tour.stdout) == (0, "toured\n"), tour.stderr


def test_the_asynchronous_python_client_works_unchanged(server):
    asyncio.run(_tour_asynchronously())


async def _tour_asynchronously():
    metadata, content = {"tour": os.urandom(8).hex()}, os.urandom(1 << 20)
    async with await AsyncSandbox.create(timeout=600, metadata=metadata) as sandbox:
        results = await asyncio.gather(*(sandbox.commands.run(f"echo {number}") for number in range(5)))
        assert [int(result.stdout) for result in results] == [0, 1, 2, 3, 4]

        events = asyncio.Queue()
        watch = await sandbox.files.watch_dir("/tmp", events.put_nowait)
        await sandbox.files.write("/tmp/a 漢%.bin", content)
        assert (await events.get()).name == "a 漢%.bin"
        await watch.stop()

        waiting = await sandbox.commands.run("cat; exit 3", background=True, stdin=True, timeout=0)
        await waiting.disconnect()
        assert await sandbox.pause()
        (listed,) = await AsyncSandbox.list(SandboxQuery(metadata=metadata)).next_items()
        assert listed.state == "paused"
        await sandbox.connect()
        assert (await sandbox.get_metrics())[-1].mem_total > 0

        (child,) = await sandbox.fork(timeout=600)
        async with child:
            assert await child.files.read("/tmp/a 漢%.bin", format="bytes") == content
            await child.commands.send_stdin(waiting.pid, "forked")
            await child.commands.close_stdin(waiting.pid)
            with pytest.raises(CommandExitException) as failure:
                await (await child.commands.connect(waiting.pid)).wait()
            assert (failure.value.exit_code, failure.value.stdout) == (3, "forked")
    assert not await sandbox.is_running()
