"""What the keeper of steps frees, against real records."""

from types import SimpleNamespace

import pytest
import trio
from msgspec.structs import replace

from agentenv.actors.node import _starting
from agentenv.actors.records import Records
from agentenv.actors.step_trees import Add, Step, Trees
from agentenv.model import Context, Ending, Machine, Origin, Settings, Snapshot
from agentenv.storage.database import open_database
from agentenv.supervisor import Supervisor

SNAPSHOT = Snapshot(
    id="s", created_at=0, kit="k", accelerator="tcg", machine=Machine(1, 512, 1024), context=Context(), disk=()
)


@pytest.fixture
def database(tmp_path):
    with open_database(tmp_path / "records.db", may_create=True) as database:
        yield database


async def test_a_fork_that_is_still_starting_keeps_its_tree_until_it_fails(database, nursery, autojump_clock):
    leases = SimpleNamespace(hold=lambda *_: None, release=lambda _: None)
    records, supervisor = Records(database), Supervisor()
    trees = Trees(database, records, SimpleNamespace(leases=leases, lease=lambda _: trio.CancelScope()))
    keeper = supervisor.child("trees", trees.run)
    nursery.start_soon(supervisor)
    autojump_clock.autojump_threshold = 0.2  # Commits run in a thread.

    parent = replace(_starting("parent", SNAPSHOT, Settings(template_id="t"), Context(), 100), state="running")
    await records.store(parent)
    step = Step(
        id="a",
        parent=None,
        root="parent",
        sandbox_id="parent",
        origin=None,
        kind="fork",
        created_at=0,
        snapshot=SNAPSHOT,
    )
    step = await keeper.ask(Add(step), seconds=float("inf"))
    records.starting["fork"] = replace(parent, id="fork", state="starting", origin=Origin("parent", "parent", "a", 0))
    await records.store(replace(parent, state="ended", ending=Ending("killed", "", 0)))
    await trio.sleep(3)
    assert trees.steps("parent") == [step]

    del records.starting["fork"]
    with trio.fail_after(100):
        while "parent" in trees:  # noqa: ASYNC110
            await trio.sleep(1)
