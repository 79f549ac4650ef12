"""Rounds of chaos on one server. In a round each client does one thing, a fault strikes, and the model is checked."""

import json
import os
import signal
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from random import Random
from typing import NamedTuple

import psutil
from e2b import Sandbox

from tests.chaos import leaks
from tests.chaos.client import OPERATIONS, SDK, TEMPLATE, Client, make_template
from tests.chaos.faults import CUT, FAULTS
from tests.chaos.model import Violation, require
from tests.chaos.rig import ANSWER_SECONDS
from tests.running_server import eventually

CLIENTS = 2
LEAK_SECONDS = 45  # Freeing is done in the background, and tried again after a failure.

_PUBLISHED = ("layers", "snapshots", "addresses", "scratch")


class Round(NamedTuple):
    name: str  # It seeds all else that is chosen in the round.
    fault: str
    operation: str
    step: str | None = None  # With none, the fault comes at a random moment.


class Storm:
    def __init__(self, rig, say):
        self.rig, self._say = rig, say
        self.tally, self.violations, self.steps_hit = Counter(), [], set()
        self._witness_pid = make_template()
        self._new_clients()
        self._seconds = dict.fromkeys(OPERATIONS, 0.1)  # How long each lately took.
        self._log_read = 0
        self._threads = ThreadPoolExecutor(4 * CLIENTS)
        self._at_rest = self._first_holdings()

    def _new_clients(self):
        self.clients = [Client(f"c{index}", self.rig, self._witness_pid) for index in range(CLIENTS)]

    def survey(self, operations):
        """Do each operation undisturbed, and return its steps. Each goes with the first that takes it."""
        client, steps = self.clients[0], {}
        for index, operation in enumerate(operations):
            client.random = Random(index)
            act = client.prepare(operation)
            self.rig.wait_for_rest()
            self.rig.order("watch")
            act()
            self.rig.wait_for_rest()
            for step in self.rig.order("rest"):
                steps.setdefault(step, operation)
            client.settle(lambda _: True)
        self._clear()
        return steps

    def play(self, round_):
        self.attempt(round_.name, self._play, round_)

    def check_for_leaks(self, name):
        self.attempt(name, self._check_for_leaks)

    def stop(self):
        """With no sandbox running, a server that is told to stop takes all that it has off the host."""

        def leaves_nothing():
            status = self.rig.kill(signal.SIGTERM)
            left = (self.rig.processes(), leaks.cgroups_of(self.rig), leaks.links_of(self.rig))
            require(status == 0 and not any(left), f"the server ended with {status} and left {left}")

        self.attempt("the end", leaves_nothing)

    def attempt(self, name, job, *arguments):
        """After a violation the model is no longer to be trusted, so the storm goes on with a new one."""
        try:
            job(*arguments)
            self._check_log()
        except Exception as error:
            self.violations.append(f"{name}: {error}")
            self._say(f"VIOLATION in {name}: {error if isinstance(error, Violation) else traceback.format_exc()}")
            self.rig.kill()
            self.rig.start()
            self._clear()
            self._log_read = self.rig.log_path.stat().st_size

    def _play(self, round_):
        rig, random = self.rig, Random(round_.name)
        with rig.log_path.open("a") as log:
            print(f"=== {round_}", file=log)
        # Beside a step, others only use their guests: their own steps would trip the wire.
        others = ["write"] if round_.step else random.choices(list(OPERATIONS), list(OPERATIONS.values()), k=CLIENTS)
        acts = []
        for client, operation in zip(self.clients, (round_.operation, *others), strict=False):
            client.random = Random(f"{round_.name}/{client.name}")
            acts.append(client.prepare(operation))
        if round_.step:
            self.rig.wait_for_rest()
        fault = FAULTS[round_.fault](rig, self.clients, random)
        known = {box for client in self.clients for box in client.boxes}
        side, share = random.choice(("during", "after")), random.random()
        if round_.step:
            rig.order("watch", (round_.step, side))
        running = [self._threads.submit(self._timed, *each) for each in zip(self.clients, acts, strict=True)]
        actor = self._wait_for_step(running[0]) if round_.step else None
        if not round_.step:
            time.sleep(share * self._seconds[round_.operation])
        in_flight = sum(not each.done() for each in running)
        self._strike(fault, actor)
        try:
            wait(running, fault.seconds or 2 * ANSWER_SECONDS)
        finally:
            fault.undo()
        require(not wait(running, 2 * ANSWER_SECONDS).not_done, "a request hangs")
        errors = [each.exception() for each in running]

        self.tally.update([round_.fault, "at a step" if actor else "in flight" if in_flight else "between requests"])
        if actor:
            self.steps_hit.add(round_.step)
        outcomes = [f"{c.operation} {_status(e) if e else 'ok'}" for c, e in zip(self.clients, errors, strict=True)]
        where = f"{side} {round_.step}" if actor else "step not reached" if round_.step else f"at {share:.0%}"
        self._say(f"{round_.name}: {round_.fault} {fault.detail} [{where}]: {', '.join(outcomes)}")
        for error in filter(None, errors):
            if isinstance(error, Violation):
                raise error
            require(_status(error) in fault.failures, f"the fault does not excuse {error!r}")
        fault.excuse()
        self.rig.wait_for_rest()
        for client in self.clients:
            client.settle(lambda box: box is client.subject or box not in known or fault.touches(box))  # noqa: B023
            fault.check(client)

    def _timed(self, client, act):
        began = time.monotonic()
        act()
        self._seconds[client.operation] = min(time.monotonic() - began, 2 * self._seconds[client.operation])

    def _wait_for_step(self, operation):
        """The actor that stands at the step, or None if the operation has gone another way."""
        deadline = time.monotonic() + ANSWER_SECONDS
        while not self.rig.reports.poll(0.1):
            if operation.done() or time.monotonic() > deadline:
                self.rig.order("rest")
                if not self.rig.reports.poll(0.05):
                    return None
        return self.rig.reports.recv()

    def _strike(self, fault, actor):
        doomed = ()
        try:
            doomed = fault.strike(actor) or ()
        finally:
            if actor:
                self.rig.order("rest")
                self.rig.order("go on", doomed)
        for path in () if actor else doomed:
            self.rig.http.delete(f"/admin/actors/{path}")

    def _check_log(self):
        """An actor is restarted after a bug just as after a kill, so only the log tells them apart."""
        with self.rig.log_path.open("rb") as log:
            log.seek(self._log_read)
            text = log.read().decode(errors="replace")
            self._log_read = log.tell()
        for line in text.splitlines():
            if line.startswith("{") and line.endswith("}"):
                entry = json.loads(line)
                cause = entry.get("exception", "agentenv.").splitlines()[-1]
                expected = cause.endswith("was killed") if entry["event"] == "actor failed" else "agentenv." in cause
                require(expected, f"{entry['event']}: {cause}\n{entry.get('exception')}")
            else:
                require("Traceback" not in line, f"the server has crashed:\n{text[text.find(line) :]}")

    def _clear(self):
        self.tally.update(f"ended: {reason}" for client in self.clients for reason in client.endings)
        self.rig.wait_for_rest()
        self.rig.kill_sandboxes()
        for each in self.rig.http.get("/snapshots").json():
            if not each["snapshotID"].startswith(TEMPLATE):
                self.rig.http.delete(f"/templates/{each['snapshotID']}")
        self._new_clients()

    def _holdings(self):
        rig = self.rig
        while True:
            rig.wait_for_pools()
            rig.http.post("/admin/repository/gc", json={})
            with suppress(FileNotFoundError, psutil.NoSuchProcess):  # It went while it was being looked at.
                pools = sorted(rig.http.get("/admin/pools").json())
                leases = Counter(each.partition("-")[0] for each in rig.order("leases"))
                actors = Counter(path.partition("-")[0] for path in rig.actors())
                del actors["storage/layer"]  # A held layer gets an actor only when it is asked for something.
                stored = {f"published {each}": sorted(os.listdir(rig.store / each)) for each in _PUBLISHED}
                return leaks.holdings(rig) | {"pools": pools, "leases": leases, "actors": actors} | stored

    def _come_to_rest(self):
        """A server opens some things at its first create, and after a drain only a create brings a pool back."""
        self._clear()
        for template in ("base", TEMPLATE):
            Sandbox.create(template, **SDK).kill()
        self.rig.wait_for_rest()

    def _first_holdings(self):
        def is_steady():
            seen.append(self._holdings())
            time.sleep(0.5)
            return len(seen) > 3 and seen[-4:] == [seen[-1]] * 4

        seen = []
        self._come_to_rest()
        eventually(is_steady, ANSWER_SECONDS)
        return seen[-1]

    def _check_for_leaks(self):
        def is_as_at_first():
            now, first = self._holdings(), self._at_rest
            if len(self.rig.disks) > 1:  # Of a shared repository's layers it may have any.
                now["layers"] = first["layers"] if set(now["layers"]) <= named else now["layers"]
                now["published scratch"] = []  # Another node might be writing it, so it is collected after a day.
            changed = {kind: (first[kind], now[kind]) for kind in now if now[kind] != first[kind]}
            require(not changed, f"leaked, with what there was at first and what there is now: {changed}")

        published = (*self._at_rest["published layers"], *self._at_rest["published addresses"])
        named = {each.removesuffix(".json") for each in published}
        for client in self.clients:
            client.random = Random(0)
            client.open_all()
        self._come_to_rest()
        eventually(is_as_at_first, LEAK_SECONDS)
        self.tally["leak checks"] += 1


def _status(error):
    """As the SDK reports it."""
    if status := getattr(error, "status_code", None):
        return status
    if "the server's disk is full" in str(error):  # The protocol for commands has no such status.
        return 507
    return {"SandboxNotFoundException": 404}.get(type(error).__name__, CUT)
