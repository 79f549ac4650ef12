"""What the keeper of steps frees and where it puts a head, against real records."""

import json
import math
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import trio
from msgspec.structs import replace

from agentenv.actors.node import _starting
from agentenv.actors.records import Records
from agentenv.actors.trajectory.steps import GoBack, Steps
from agentenv.actors.trajectory.trees import Add, Free, Prune, Trees
from agentenv.errors import Unavailable
from agentenv.model import Context, Ending, Machine, Origin, Settings, Snapshot
from agentenv.storage.database import open_database
from agentenv.supervisor import Supervisor

SNAPSHOT = Snapshot(
    id="s", created_at=0, kit="k", accelerator="tcg", machine=Machine(1, 512, 1024), context=Context(), disk=()
)
PARENT = replace(_starting("parent", SNAPSHOT, Settings(template_id="t"), Context(), 100), state="running")


class Tree:
    """One sandbox, whose rollbacks fail."""

    def __init__(self, database):
        leases = SimpleNamespace(hold=lambda *_: None, release=lambda _: None)
        layers = SimpleNamespace(leases=leases, lease=lambda _: nullcontext())
        self.records, self.supervisor, self.fails_too_late = Records(database), Supervisor(), False
        self.reopened = lambda: Trees(database, Records(database), layers)
        self.database, self.head_after_a_crash = database, None
        self.steps = Steps(self.supervisor, database, self.records, None, layers, lambda _: self, lambda: None)

    async def ask(self, _):
        if self.fails_too_late:
            await self.records.store(replace(PARENT, rollbacks=1))
        self.head_after_a_crash = self.reopened().head(PARENT)
        raise Unavailable("it failed")

    async def add_step(self, **fields):
        step = replace(self.steps._new_step(PARENT, "manual", SNAPSHOT), **fields)
        return await self.steps.keeper.ask(Add(step), seconds=math.inf)


@pytest.fixture
async def tree(tmp_path, nursery):
    with open_database(tmp_path / "records.db", may_create=True) as database:
        tree = Tree(database)
        nursery.start_soon(tree.supervisor)
        await tree.records.store(PARENT)
        yield tree


async def test_a_fork_that_is_still_starting_keeps_its_tree_until_it_fails(tree, mock_clock):
    mock_clock.autojump_threshold = 0.1  # Commits run in a thread.
    step, trees = await tree.add_step(), tree.steps.trees
    origin = Origin("parent", "parent", step.id, 0)
    tree.records.starting["fork"] = replace(PARENT, id="fork", state="starting", origin=origin)
    await tree.records.store(replace(PARENT, state="ended", ending=Ending("killed", "", 0)))
    trees.untidy.add("parent")
    await tree.steps.keeper.ask(Prune("parent"), seconds=math.inf)
    assert trees.steps("parent") == [step]

    del tree.records.starting["fork"]
    with trio.fail_after(300):
        while "parent" in trees:  # noqa: ASYNC110
            await trio.sleep(1)


@pytest.mark.parametrize("too_late", [True, False])
async def test_after_a_rollback_that_fails_or_is_cut_off_the_head_says_where_the_sandbox_is(tree, too_late):
    first, second = await tree.add_step(), await tree.add_step()
    tree.fails_too_late = too_late
    with pytest.raises(Unavailable):
        await tree.steps.recorder("parent").ask(GoBack(first.number))
    assert tree.steps.trees.head(PARENT) == tree.head_after_a_crash == (first if too_late else second)
    third = await tree.add_step()
    assert tree.steps.trees.head(PARENT) == tree.reopened().head(PARENT) == third


async def test_only_a_teams_own_restorable_steps_count_for_it(tree):
    first, _ = await tree.add_step(size_bytes=100), await tree.add_step(size_bytes=20)
    assert [tree.steps.trees.kept_bytes(team) for team in ("default", "other")] == [120, 0]
    await tree.steps.keeper.ask(Free(first))
    assert tree.steps.trees.kept_bytes("default") == tree.reopened().kept_bytes("default") == 20


async def test_a_rollback_that_an_earlier_release_stored_has_happened(tree):
    first, second = await tree.add_step(), await tree.add_step()
    stored = json.dumps({"step": first.id, "after": second.number, "version": 1}).encode()
    await tree.database.commit("INSERT INTO step_returns VALUES (?, ?)", PARENT.id, stored)
    assert tree.reopened().head(PARENT) == first
