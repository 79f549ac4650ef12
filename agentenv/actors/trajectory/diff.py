"""Which files differ between two steps.

Each step is restored with its user's processes frozen, and its agent lists the files. So what was only in the guest's
page cache counts too, nothing changes meanwhile, and the host parses no guest's file system.
"""

import os
import stat
import subprocess
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial

import msgspec
import trio

from agentenv.actors.node import Node
from agentenv.actors.team_turns import TeamTurns
from agentenv.actors.trajectory.trees import Step, snapshot_of
from agentenv.errors import AgentEnvError, Conflict, Silent, TooLarge
from agentenv.guest import wire
from agentenv.model import Snapshot
from agentenv.net.policy import Policy
from agentenv.tasks import gather, in_thread, ungrouped, within
from agentenv.vmm.channel import Channel, GuestError

AT_ONCE = 2  # For each team. Each takes two VMs.
SECONDS_MAX = 300
FILES_MAX = 500_000
NAME_BYTES_MAX = 128 << 20  # Of all paths and link targets in one step.
CHANGES_MAX = 10_000
COMPARED_BYTES_MAX = 16 << 20  # A larger file counts as modified if it has been written to.
PATCHED_BYTES_MAX = 1 << 20
PATCHES_BYTES_MAX = 8 << 20  # All together.
CLOCK_SLACK_NS = 5 * 10**9

Files = dict[bytes, wire.FileState]
Span = tuple[int, int]  # Of a guest's clock, in nanoseconds.


class Change(msgspec.Struct, frozen=True):
    path: bytes
    before: wire.FileState | None
    after: wire.FileState | None
    patch: str | None = None


class Diff(msgspec.Struct, frozen=True):
    changes: list[Change]
    truncated: bool


class Differ:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._turns = TeamTurns("diffs", AT_ONCE)

    async def diff(self, sandbox_id: str, before: int | None, after: int | None, path: str, *, patches: bool) -> Diff:
        """By default `after` is the present, and `before` is the step that it comes from."""
        node, too_slow = self._node, Silent(f"the diff took over {SECONDS_MAX} s; retry, or give a narrower path")
        with node.layers.lease() as old_lease, node.layers.lease() as new_lease, within(SECONDS_MAX, lambda: too_slow):
            new = await node.steps.state(sandbox_id, after, new_lease)
            if before is None:
                if not (parent := node.steps.trees.get(new.parent)):
                    raise Conflict("there is no earlier step to compare with; name one as `before`")
                before = parent.number
            old = await node.steps.state(sandbox_id, before, old_lease)
            sandbox = node.records.find(sandbox_id)
            async with (
                self._turns.turn(sandbox.settings.team),
                self._frozen_guest(snapshot_of(old, sandbox)) as old_guest,
                self._frozen_guest(snapshot_of(new, sandbox)) as new_guest,
            ):
                old_files, new_files = await gather(*(partial(_survey, each, path) for each in (old_guest, new_guest)))
                candidates = await in_thread(_candidates, old_files, new_files, self._shared_times(old, new))
                return await _confirm(candidates, old_guest, new_guest, patches=patches)

    def _shared_times(self, old: Step, new: Step) -> set[Span]:
        """When two branches may each have written a file in the same tick, so that its time stamps tell nothing."""
        lines = [{step.id: step for step in self._node.steps.trees.ancestry(end)} for end in (old, new)]
        if old.id in lines[1] or new.id in lines[0]:
            return set()
        apart = [step for name, step in (lines[0] | lines[1]).items() if (name in lines[0]) != (name in lines[1])]
        common = [step.created_at for name, step in lines[0].items() if name in lines[1]]
        parted_at, now = max(common, default=min(step.created_at for step in apart)), time.time()
        spans = {(int(parted_at * 1e9), int(now * 1e9))}
        for origin in {step.origin for step in apart}:
            if origin and (pinned := origin.pins.clock_ns) is not None:
                spans.add((pinned, pinned + int((now - origin.at) * 1e9)))
        return {(start - CLOCK_SLACK_NS, end + CLOCK_SLACK_NS) for start, end in spans}

    @asynccontextmanager
    async def _frozen_guest(self, snapshot: Snapshot) -> AsyncIterator[Channel]:
        """No record names its VM, so if the server dies the next one removes it."""
        node = self._node
        async with node.admission.room_for(snapshot, is_new=True):
            vm = await node.restorer.restore(snapshot)
        try:
            with ungrouped():
                async with trio.open_nursery() as nursery:
                    await nursery.start(vm.attend, Policy(allow_internet=False), lambda _: None, lambda: None)
                    await vm.run()
                    if (await vm.channel.greet().answer()).revision < 1:
                        raise Conflict("the sandbox's template is from an older release; rebuild it to compare steps")
                    yield vm.channel
                    nursery.cancel_scope.cancel()
        finally:
            await node.vms.destroy(vm)


async def _survey(guest: Channel, path: str) -> Files:
    files: Files = {}
    count = name_bytes = 0
    with guest.handle() as handle:
        await guest.call(wire.OpenSurvey(handle, path), wire.Done)
        while batch := (await guest.call(wire.Read(handle), wire.Surveyed)).files:
            files.update((file.path, file) for file in batch)
            count += len(batch)
            name_bytes += sum(len(file.path) + len(file.link_target) for file in batch)
            if count > FILES_MAX or name_bytes > NAME_BYTES_MAX:
                raise TooLarge(f"a diff covers up to {FILES_MAX} files; give a narrower path")
    return files


def _candidates(old: Files, new: Files, shared_times: set[Span]) -> list[Change]:
    """All that has changed, and the plain files whose content may have."""

    def is_candidate(before: wire.FileState | None, after: wire.FileState | None) -> bool:
        if not (before and after) or _looks(before) != _looks(after):
            return True
        is_doubtful = any(start <= after.changed_ns <= end for start, end in shared_times)
        return stat.S_ISREG(after.mode) and (before != after or is_doubtful)

    paths = [path for path in old.keys() | new.keys() if is_candidate(old.get(path), new.get(path))]
    return [Change(path, old.get(path), new.get(path)) for path in sorted(paths)]


def _looks(file: wire.FileState) -> tuple[object, ...]:
    return file.mode, file.uid, file.gid, file.link_target, file.size if stat.S_ISREG(file.mode) else 0


async def _confirm(candidates: list[Change], old_guest: Channel, new_guest: Channel, *, patches: bool) -> Diff:
    changes: list[Change] = []
    room = PATCHES_BYTES_MAX if patches else 0
    for change in candidates:
        before, after = change.before, change.after
        is_sure = not (before and after) or _looks(before) != _looks(after)
        size = max(file.size for file in (before, after) if file)
        wants_patch = room > 0 and size <= PATCHED_BYTES_MAX
        old = new = None
        if wants_patch or (not is_sure and size <= COMPARED_BYTES_MAX):
            old, new = await gather(partial(_content, old_guest, before), partial(_content, new_guest, after))
        if not is_sure and (before == after if old is None or new is None else old == new):
            continue
        if len(changes) == CHANGES_MAX:
            return Diff(changes, truncated=True)
        patch = await _patch(change, old, new) if wants_patch and old is not None and new is not None else None
        room -= len(patch or "")
        changes.append(Change(change.path, before, after, patch))
    return Diff(changes, truncated=False)


async def _content(guest: Channel, file: wire.FileState | None) -> bytes | None:
    """Empty for a file that is missing, and None for one that cannot be read."""
    if not file or not stat.S_ISREG(file.mode):
        return None if file else b""
    content = bytearray()
    try:
        with guest.handle() as handle:
            await guest.call(wire.OpenRead(handle, file.path.decode(), "root"), wire.Entry)
            while len(content) < file.size and (data := (await guest.call(wire.Read(handle), wire.Data)).data):
                content += data
    except (GuestError, UnicodeDecodeError):
        return None
    return bytes(content)


async def _patch(change: Change, old: bytes, new: bytes) -> str | None:
    """By diff(1), since difflib can take hours on a hostile file, and cannot be cancelled."""
    if old == new or b"\0" in old or b"\0" in new or b"\0" in change.path:
        return None
    labels = [
        b"a" + change.path if change.before else b"/dev/null",
        b"b" + change.path if change.after else b"/dev/null",
    ]
    with ExitStack() as opened:
        fds = []
        for content in (old, new):
            fds.append(os.memfd_create("side"))
            opened.callback(os.close, fds[-1])
            os.write(fds[-1], content)
        command = [b"diff", b"-u", *(b"--label=" + each for each in labels), *(b"/dev/fd/%d" % fd for fd in fds)]
        try:
            done = await trio.run_process(
                command, pass_fds=fds, capture_stdout=True, stderr=subprocess.DEVNULL, check=False, env={"LC_ALL": "C"}
            )
        except OSError as error:
            raise AgentEnvError(f"the server cannot run diff, from the package diffutils: {error}") from None
    return done.stdout.decode(errors="replace") or None
