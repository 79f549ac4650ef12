"""The faults. Each says how it strikes, how it is undone, and what harm it excuses: anything else is a violation."""

import os
import signal
import socket
from contextlib import suppress

import psutil

from tests.chaos.model import require
from tests.chaos.rig import ANSWER_SECONDS, is_alive, signal_process
from tests.running_server import eventually

CUT = "cut"  # In place of a status: the connection failed, or a stream ended early.


class Fault:
    failures = frozenset()  # The statuses that requests in flight may fail with.
    seconds = None  # If set, it is undone after this long, and otherwise once all requests have returned.
    is_instant = True  # Otherwise it takes effect some time later, and cannot be aimed at a step.
    ends_the_server = False
    needs_shared_repository = False

    def __init__(self, rig, clients, random):
        """Made just before the operations start. The first client's is the one that the fault aims at."""
        self.rig, self.clients, self.random = rig, clients, random
        self.detail = ""

    def strike(self, actor):
        """At a step the server stands still, and `actor` is the one that waits there. Returns the actors to kill."""

    def undo(self):
        pass

    def excuse(self):
        """Tell the model, once all requests have returned."""

    def touches(self, box):
        """Whether a sandbox that was not operated on is worth a check."""
        return True

    def check(self, client):
        """What it calls for beyond the usual checks."""

    def _boxes(self):
        return [box for client in self.clients for box in (*client.boxes, *client.unborn)]


class ActorKilled(Fault):
    failures = frozenset({503, CUT})

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._kinds = {}
        for path in self.rig.actors():
            self._kinds.setdefault(path.partition("-")[0], []).append(path)
        self._kinds = {kind: paths for kind, paths in self._kinds.items() if not kind.startswith("sandboxes/")}
        self._kinds["sandboxes/"] = [f"sandboxes/{box.id}" for box in self._boxes()]

    def strike(self, actor):
        busy = [kind for kind in ("sandboxes/", "requests", "storage/device", "storage/layer") if kind in self._kinds]
        self.detail = actor or self.random.choice(self.random.choice((busy, sorted(self._kinds))))
        return [actor] if actor else self._kinds[self.detail]


class OtherActorsKilled(Fault):
    """Those that wait for the one at the step, or that it is about to ask."""

    failures = ActorKilled.failures

    def strike(self, actor):
        others = sorted({"requests", "sandboxes", "storage", "templates", "pools"} - {(actor or "").partition("/")[0]})
        doomed = self.random.sample(others, self.random.randint(2, len(others)))
        self.detail = " ".join(doomed)
        return doomed


class ServerKilled(Fault):
    failures = frozenset({CUT})
    ends_the_server = True

    def strike(self, actor):
        self.rig.kill()

    def undo(self):
        self.rig.start()


class ServerUpgraded(ServerKilled):
    """A clean stop and a start."""

    failures = frozenset({503, CUT})
    is_instant = False

    def strike(self, actor):
        os.kill(self.rig.process.pid, signal.SIGTERM)

    def undo(self):
        self.rig.process.join(ANSWER_SECONDS)
        status = self.rig.kill()
        self.rig.start()
        require(status == 0, f"asked to stop, the server ended with {status}")


class DaemonKilled(Fault):
    modules = ("agentenv.storage.daemon", "agentenv.fetcher")

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._pids = self.rig.pids(*self.modules)

    def strike(self, actor):
        for pid in self._pids:
            signal_process(pid)


class KeeperKilled(DaemonKilled):
    modules = ("agentenv.storage.keeper",)
    failures = frozenset({503})  # A device is opened by a path that leads through the keeper.
    is_instant = False


class VmmKilled(Fault):
    """That of the sandbox that is operated on, or else those that no record names: they are starting, or pooled."""

    failures = frozenset({404, 500, 503, CUT})

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._owners = {vm.pid: box for box in self._boxes() if box.handle and (vm := self.rig.record(box.handle).vm)}
        self._killed = []

    def strike(self, actor):
        subject = self.clients[0].subject
        own = [pid for pid, box in self._owners.items() if box is subject]
        others = [pid for pid in self.rig.pids("-name") if pid not in self._owners]
        self._killed = others if others and (not own or self.random.random() < 0.3) else own
        self.detail = f"{len(self._killed)} {'named' if self._killed == own else 'unnamed'}"
        for pid in self._killed:
            signal_process(pid)

    def undo(self):
        eventually(lambda: not any(map(is_alive, self._killed)), ANSWER_SECONDS)

    def excuse(self):
        for box in self._boxes():
            pid = next((pid for pid, owner in self._owners.items() if owner is box), None)
            is_resumed = any(
                box is client.subject and client.operation in ("resume", "spill", "rollback") for client in self.clients
            )
            if pid in self._killed or ((pid is None or is_resumed) and set(self._killed) - set(self._owners)):
                box.endanger("host_fault")


class PowerLost(ServerKilled):
    def strike(self, actor):
        self.rig.kill_everything()
        for disk in self.rig.disks:
            disk.lose_power()

    def undo(self):
        for disk in self.rig.disks:
            disk.unmount()
            disk.mount()
        self.rig.start()

    def excuse(self):
        for box in self._boxes():
            box.endanger("host_fault")

    def check(self, client):
        for saved in client.snapshots:
            saved.opened = saved.opened and saved.has_survived_power_loss
            saved.has_survived_power_loss = True
        client.open_all()


class Drained(Fault):
    failures = frozenset({503, CUT})
    is_instant = False

    def strike(self, actor):
        drained = self.rig.http.post("/admin/drain").json()
        self._left = drained["failed"] or self.rig.http.get("/v2/sandboxes", params={"state": "running"}).json()

    def undo(self):
        self.rig.http.delete("/admin/drain")
        require(not self._left, f"the node was drained, but for {self._left}")

    def excuse(self):
        self._unaware = {box for box in self._boxes() if box.states == {"running"}}
        for box in self._boxes():
            box.endanger("paused")

    def check(self, client):
        client.wake_drained(self._unaware)


class DiskFilled(Fault):
    failures = frozenset({507})
    seconds = 2

    def strike(self, actor):
        self._disk = self.random.choice(self.rig.disks)
        self.detail = self._disk.path.name
        self._disk.fill()

    def undo(self):
        self._disk.make_room()


class RepositoryStalled(Fault):
    seconds = 1
    needs_shared_repository = True

    def strike(self, actor):
        self.rig.disks[-1].stall()

    def undo(self):
        self.rig.disks[-1].carry_on()

    def touches(self, box):
        return False


class ClientsDropped(Fault):
    failures = frozenset({CUT})

    def strike(self, actor):
        for connection in psutil.Process().net_connections("tcp"):
            if connection.raddr and connection.raddr.port == self.rig.port:
                with suppress(OSError), socket.fromfd(connection.fd, socket.AF_INET, socket.SOCK_STREAM) as twin:
                    twin.shutdown(socket.SHUT_RDWR)

    def touches(self, box):
        return False


FAULTS = {
    "actor": ActorKilled,
    "other-actors": OtherActorsKilled,
    "server": ServerKilled,
    "upgrade": ServerUpgraded,
    "daemon": DaemonKilled,
    "keeper": KeeperKilled,
    "vmm": VmmKilled,
    "power": PowerLost,
    "drain": Drained,
    "full-disk": DiskFilled,
    "stall": RepositoryStalled,
    "drop": ClientsDropped,
}
