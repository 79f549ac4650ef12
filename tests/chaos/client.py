"""A user of the stock SDK, who has sandboxes and snapshots of its own and keeps the model of them."""

import itertools
import json
import re
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from e2b import Sandbox, SandboxException

from tests.chaos import witness
from tests.chaos.model import EMPTY, Box, Saved, require
from tests.chaos.rig import ANSWER_SECONDS
from tests.running_server import eventually

TEMPLATE = "witness"
BOXES_MAX, SNAPSHOTS_MAX = 3, 2
LIFE_SECONDS = 24 * 3600
SDK = {"retries": 0, "request_timeout": ANSWER_SECONDS}  # Every failure is to be seen.
OPERATIONS = {"write": 2, "run": 1, "create": 2, "fork": 3, "pause": 4, "resume": 4, "snapshot": 3, "restore": 2,
              "upload": 1, "forget": 1, "kill": 1, "expire": 1, "spill": 1, "checkpoint": 1, "rollback": 2}  # fmt: skip


def make_template():
    """Returns the pid that the witness has in every sandbox."""
    sandbox = Sandbox.create(**SDK)
    sandbox.files.write("witness.py", Path(witness.__file__).read_text())
    command = sandbox.commands.run("exec python3 -S witness.py", background=True, stdin=True, timeout=0)
    command.disconnect()
    _ask_witness(sandbox, command.pid, 1, 0, 0, 0, 0)
    sandbox.create_snapshot(name=TEMPLATE)
    sandbox.kill()
    return command.pid


def _ask_witness(sandbox, pid, number, *rest):
    sandbox.commands.send_stdin(pid, " ".join(map(str, (number, *rest))).ljust(64))
    stream, output = sandbox.commands.connect(pid, timeout=ANSWER_SECONDS), ""
    try:
        for stdout, stderr, _ in stream:
            output += stdout or stderr
            if answer := re.search(rf"^{number} (.*)\n", output, re.MULTILINE):
                return json.loads(answer[1])
    finally:
        stream.disconnect()
    return require(False, f"the witness in sandbox {sandbox.sandbox_id} has ended: {output[-1000:]}")


class Client:
    def __init__(self, name, rig, witness_pid):
        self.name, self._rig, self._witness_pid = name, rig, witness_pid
        self.boxes, self.snapshots = [], []
        self.operation = self.subject = None  # The one in hand, and the sandbox that it is about.
        self.unborn = []  # Sandboxes that were asked for, and whose ids have not come back.
        self.endings = []  # The reason of each that has been seen.
        self.random = None  # Set for each round.
        self._numbers = itertools.count(2)

    def prepare(self, operation):
        """Bring about what the operation needs, and return it ready to be called."""
        self.operation, self.subject = operation, None
        while len(self.boxes) > BOXES_MAX - (operation in ("create", "fork", "restore")):
            self._discard(self.random.choice(self.boxes))
        while len(self.snapshots) > SNAPSHOTS_MAX - (operation == "snapshot"):
            self._forget(self._opened(self.snapshots[0]))
        match operation:
            case "create":
                return self._create
            case "restore":
                return partial(self._create, self._some_snapshot())
            case "forget":
                return partial(self._forget, self._opened(self._some_snapshot()))
            case "resume":
                self.subject = self._paused()
            case "rollback":
                self.subject = self.random.choice([box for box in self.boxes if box.checkpoint] or [self._running()])
                if not self.subject.checkpoint:
                    self._checkpoint(self.subject)
                    self._write(self.subject)
            case "kill":
                self.subject = self.random.choice(self.boxes or [self._running()])
            case _:
                self.subject = self._running()
                if operation != "run" and self.random.random() < 0.5:
                    ballast_mib = self.random.choices((0, 16, 64), (30, 2, 1))[0]
                    self._write(self.subject, spin=True, ballast_mib=ballast_mib)
        return partial(getattr(self, f"_{operation}"), self.subject)

    def _having(self, state):
        return [box for box in self.boxes if box.states == {state}]

    def _running(self):
        if not self._having("running"):
            self._write(self._resume(self.boxes[0]) if self.boxes else self._create())
        return self.random.choice(self._having("running"))

    def _paused(self):
        if not self._having("paused"):
            self._pause(self._running())
        return self.random.choice(self._having("paused"))

    def _some_snapshot(self):
        if not self.snapshots:
            self._snapshot(self._running())
        return self.random.choice(self.snapshots)

    def _opened(self, saved):
        if not saved.opened:
            self._write(box := self._create(saved))
            self._discard(box)
        return saved

    # Operations

    def _write(self, box, *, spin=False, ballast_mib=0):
        """Also the check of what it holds. So no sandbox is ever as it was last saved, and a rewind would show."""
        first = self.random.randrange(witness.SLOTS)
        write = next(self._numbers), first, self.random.randint(1, min(4, witness.SLOTS - first))
        before = set(box.contents)
        box.begin_write(*write)
        box.observe_write(before, _ask_witness(box.handle, self._witness_pid, *write, ballast_mib, int(spin)), *write)

    def _run(self, box):
        output = box.handle.commands.run("echo $E2B_SANDBOX_ID; seq 3000", timeout=ANSWER_SECONDS).stdout
        require(output.split() == [box.id, *map(str, range(1, 3001))], f"a command in {box.id} printed {output[:200]}")

    def _create(self, saved=None):
        self.unborn = [_copy_of(saved) if saved else Box("", {EMPTY})]
        template, metadata = saved.name if saved else TEMPLATE, {"client": self.name}
        box = self._born(Sandbox.create(template, timeout=LIFE_SECONDS, metadata=metadata, **SDK))
        if saved:
            saved.opened = True  # It is checked before anything else is done with it.
        return box

    def _fork(self, box):
        self.unborn = [_copy_of(box) for _ in range(self.random.choice((1, 1, 2)))]
        children = box.handle.fork(count=len(self.unborn), timeout=LIFE_SECONDS)
        for child in sorted(children, key=lambda child: isinstance(child, Exception)):
            if isinstance(child, Exception):
                raise child
            self._born(child)

    def _born(self, handle):
        box = self.unborn.pop()
        box.id, box.handle = handle.sandbox_id, handle
        self.boxes.append(box)
        return box

    def _pause(self, box):
        box.states.add("paused")
        require(box.handle.pause(), f"sandbox {box.id} was said to be paused already")
        box.states = {"paused"}

    def _upload(self, box):
        box.states.add("paused")
        self._post(f"/sandboxes/{box.id}/pause", {"waitForUpload": True})
        box.states = {"paused"}

    def _post(self, path, body):
        """For what the SDK cannot ask."""
        if not (reply := self._rig.http.post(path, json=body)).is_success:
            raise SandboxException(reply.text, status_code=reply.status_code)
        return reply

    def _resume(self, box):
        box.states.add("running")
        box.handle = Sandbox.connect(box.id, timeout=LIFE_SECONDS, **SDK)
        box.states = {"running"}
        return box

    def _expire(self, box):
        box.states.add("paused")
        box.checkpoint = None  # A rollback would resume it for as long as it was last given, which is no time.
        box.handle.set_timeout(0)
        box.is_due = True
        self._wait_for_deadline(box)

    def _spill(self, box):
        """Its memory goes to disk and it wakes on a new VM, all the while running as its client sees it."""
        self._rig.order("spill", box.id)
        self._rig.wait_for_rest()
        self._write(box)

    def _snapshot(self, box):
        saved = Saved(f"{self.name}-{next(self._numbers)}", set(box.contents), {False, True})
        self.snapshots.append(saved)
        box.handle.create_snapshot(name=saved.name)
        saved.exists = {True}

    def _checkpoint(self, box):
        box.checkpoint = self._post(f"/sandboxes/{box.id}/steps", {}).json()["step"], set(box.contents)

    def _rollback(self, box):
        step, contents = box.checkpoint
        box.contents, box.states = box.contents | contents, box.states | {"running"}
        self._post(f"/sandboxes/{box.id}/rollback", {"step": step})
        box.contents, box.states = set(contents), {"running"}

    def _forget(self, saved):
        saved.exists.add(False)
        require(Sandbox.delete_snapshot(saved.name, **SDK), f"snapshot {saved.name} was not there to delete")
        self.snapshots.remove(saved)

    def _kill(self, box):
        box.states.add("killed")
        if Sandbox.kill(box.id, **SDK):
            box.states = {"killed"}

    def _discard(self, box):
        self._kill(box)
        self._look_at(box)

    # Checks

    def settle(self, touched):
        """Once the server is at rest: find out what has happened, and check the sandboxes that were `touched`."""
        listed = self._rig.http.get("/v2/sandboxes", params={"metadata": f"client={self.name}"}).json()
        for sandbox_id in sorted({each["sandboxID"] for each in listed} - {box.id for box in self.boxes}):
            require(self.unborn, f"sandbox {sandbox_id} exists, but has ended or was never asked for")
            self.boxes.append(box := self.unborn.pop())
            box.id = sandbox_id
        self.unborn = []
        names = {name for each in self._rig.http.get("/snapshots").json() for name in each["names"]}
        for saved in self.snapshots:
            saved.observe(f"{saved.name}:default" in names)
        self.snapshots = [saved for saved in self.snapshots if saved.exists == {True}]
        strays = {name.partition(":")[0] for name in names} - {saved.name for saved in self.snapshots}
        require(not any(name.startswith(f"{self.name}-") for name in strays), f"deleted snapshots are back: {strays}")
        for box in list(self.boxes):
            if self._look_at(box) == "running" and touched(box):
                self._check(box)

    def _check(self, box):
        box.handle = box.handle or Sandbox.connect(box.id, **SDK)
        self._write(box)

    def _wait_for_deadline(self, box):
        """Its description, once any deadline that is near has been acted on."""

        def is_not_overdue():
            nonlocal reply
            reply = self._rig.http.get(f"/sandboxes/{box.id}")
            if reply.json().get("state") != "running":
                return True
            return datetime.fromisoformat(reply.json()["endAt"]) > datetime.now(UTC) + timedelta(minutes=10)

        reply = None
        eventually(is_not_overdue, ANSWER_SECONDS)
        return reply

    def _look_at(self, box):
        if (reply := self._wait_for_deadline(box)).is_success:
            box.observe_state(state := reply.json()["state"])
            require(not (box.is_due and state == "running"), f"sandbox {box.id} has lost its deadline")
            box.is_due = False
            return state
        require(ending := reply.json().get("ending"), f"sandbox {box.id} is gone without a reason: {reply.text}")
        box.observe_state(ending["reason"], ending["message"])
        self.boxes.remove(box)
        self.endings.append(ending["reason"])
        return ending["reason"]

    def wake_drained(self, boxes):
        """A client that never paused them need not know that they were."""
        for box in boxes & set(self.boxes):
            box.states = {"running"}
            self._check(box)
            self._look_at(box)

    def open_all(self):
        """Check what each pause holds, and each snapshot that has not been started yet."""
        for box in self._having("paused"):
            self._write(self._resume(box))
        for saved in self.snapshots:
            self._opened(saved)


def _copy_of(source):
    return Box("", set(source.contents))
