"""Finding sandboxes and snapshots, and ending many sandboxes at once."""

import time
from datetime import timedelta

import pytest
from e2b import Sandbox, SandboxException, SandboxQuery, SandboxState

from tests.teams import new_team

ODD = {"a b&c=d": "50% + %41 &=😀漢", "empty": ""}


@pytest.fixture
def api(server):
    with new_team(server) as api:
        yield api


def pages(paginator, field="sandbox_id"):
    found = []
    while paginator.has_next:
        found.append([getattr(each, field) for each in paginator.next_items()])
    return found


def matching(**filters):
    return [each.sandbox_id for each in Sandbox.list(SandboxQuery(**filters)).next_items()]


def test_filters_and_pages(server, api):
    a, b, c = (Sandbox.create(metadata=each).sandbox_id for each in (ODD, ODD | {"n": "2"}, {"n": "2"}))
    Sandbox.pause(b)

    assert matching(metadata=ODD) == [b, a]
    assert matching(metadata=ODD | {"n": "2"}) == [b]
    assert matching(metadata={"empty": ""}) == [b, a]
    assert matching(metadata={"a b&c=d": "50% + A &=😀漢"}) == []
    assert matching(state=[SandboxState.PAUSED]) == [b]
    assert matching(state=[SandboxState.RUNNING], metadata={"n": "2"}) == [c]
    assert len(api.get("/v2/sandboxes?state=paused&state=running").json()) == 3
    started = Sandbox.get_info(b).started_at
    assert matching(started_after=started) == [c, b]
    assert matching(started_after=started + timedelta(microseconds=1)) == [c]
    assert (matching(template="base"), matching(template="other")) == ([c, b, a], [])
    assert [each["sandboxID"] for each in api.get("/sandboxes").json()] == [c, a]
    assert not {a, b, c} & {each["sandboxID"] for each in server.http.get("/v2/sandboxes").json()}

    assert pages(Sandbox.list(limit=2)) == [[c, b], [a]]
    assert pages(Sandbox.list(limit=3, order="asc")) == [[a, b, c]]
    paginator = Sandbox.list(limit=1)
    paginator.next_items()
    Sandbox.kill(c)
    assert pages(paginator) == [[b], [a]]


@pytest.mark.parametrize(
    "query", ["limit=0", "limit=101", "nextToken=é", "state=gone", "metadata=x", "startedAfter=1x"]
)
def test_a_bad_filter_is_named(server, query):
    reply = server.http.get(f"/v2/sandboxes?{query}")
    assert reply.status_code == 400
    assert query.partition("=")[0] in reply.json()["message"]


def test_bulk_delete_ends_only_what_was_named(sandbox, api):
    old = Sandbox.create(metadata={"job": "1"}).sandbox_id
    time.sleep(1)
    between = time.time()
    time.sleep(2)
    paused, running = (Sandbox.create(metadata={"job": "2"}).sandbox_id for _ in range(2))
    Sandbox.pause(paused)

    vague = ["", "metadata=", "metadata=%26", "state=paused", "olderThanSeconds=0", "olderThanSeconds=1&metadata="]
    for query in *vague, "olderThanSeconds=1&metdata=job%3D1", "metadata=job%3D1&dry_run=true":
        assert api.delete(f"/sandboxes?{query}").status_code == 400, query
    assert api.delete("/sandboxes?metadata=job%3D1&metadata=other%3D1").json()["deleted"] == []
    assert api.delete("/sandboxes?metadata=job%3D2&state=paused&dryRun=true").json()["deleted"] == [paused]
    assert len(matching()) == 3

    age = int(time.time() - between) + 1
    assert api.delete(f"/sandboxes?olderThanSeconds={age}").json() == {"deleted": [old], "failed": {}}
    assert set(api.delete("/sandboxes?metadata=job%3D2").json()["deleted"]) == {paused, running}
    assert matching() == []
    assert sandbox.is_running()  # Older, but another team's.


def test_snapshots_are_listed_and_deleted_and_their_sandboxes_go_on(api):
    source = Sandbox.create()
    source.files.write("kept", "yes")
    plain, named = source.create_snapshot().snapshot_id, source.create_snapshot("mine:v1").snapshot_id
    child = Sandbox.create(named)
    other = child.create_snapshot().snapshot_id

    assert pages(Sandbox.list_snapshots(limit=2), "snapshot_id") == [[other, named], [plain]]
    assert pages(source.list_snapshots(), "snapshot_id") == [[named, plain]]
    assert pages(Sandbox.list_snapshots(name="mine"), "snapshot_id") == [[named]]

    assert [Sandbox.delete_snapshot(each) for each in (named, named, plain, other)] == [True, False, True, True]
    assert pages(Sandbox.list_snapshots(), "snapshot_id") == [[]]
    with pytest.raises(SandboxException, match="does not exist"):
        Sandbox.create(named)
    child.pause()
    assert child.connect().files.read("kept") == "yes"
