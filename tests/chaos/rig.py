"""What is tested: a server with a tripwire, on disks of its own."""

import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import httpx

from agentenv.actors.uninstall import uninstall
from agentenv.config import load
from agentenv.files import link_or_copy
from agentenv.vmm.process import Process
from tests.chaos import tripwire
from tests.chaos.disk import new_disk
from tests.prepared import CACHE, DEPS, only_base, prepared_store
from tests.running_server import Server, eventually

DISK_MIB = 4096
ANSWER_SECONDS = 120  # Only a hang takes this long, even on a busy machine.

# Most of a server's start is its imports, so each is forked from a process that has done them.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload([tripwire.__name__])


class Rig(Server):
    def __init__(self, home, config, log_path, disks, *, syncs):
        super().__init__(home, config)
        self.log_path, self.disks = log_path, disks  # The home is on the first, and the repository on the last.
        self.store = disks[-1].path / "store" if len(disks) > 1 else home / "snapshot-store"
        self._syncs = syncs
        self._speaking = threading.Lock()
        self.variables = {
            "API_ADDR": f"127.0.0.1:{self.port}",
            "AENV_HOME_PATH": str(home),
            "AENV_DEPS_PATH": str(DEPS),
            "AENV_API_KEY": self.api_key,
        }
        self.config_path = log_path.with_suffix(".toml")
        self.config_path.write_text(only_base(f'backend.posix_fs.snapshot_store = "{self.store}"\n{config}'))

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    @property
    def is_up(self):
        return self.process is not None and self.process.is_alive()

    def start(self):
        self._orders, their_orders = _processes.Pipe()
        self.reports, their_reports = _processes.Pipe()
        with their_orders, their_reports:
            arguments = (self.config_path, self.variables, self.log_path, their_orders, their_reports, self._syncs)
            self.process = _processes.Process(target=tripwire.serve, args=arguments)
            self.process.start()
        eventually(self._is_healthy, ANSWER_SECONDS)

    def _is_healthy(self):
        if not self.is_up:
            raise RuntimeError(f"the server ended:\n{self.log[-5000:]}")
        with suppress(httpx.TransportError):
            return self.http.get("/health").is_success
        return False

    def kill(self, how=signal.SIGKILL):
        if self.is_up:
            os.kill(self.process.pid, how)
        self.process.join(ANSWER_SECONDS)
        return self.process.exitcode

    def order(self, order, argument=None):
        """Speak to the tripwire. A server that is down has nothing to say."""
        with self._speaking, suppress(EOFError, ConnectionError):
            self._orders.send((order, argument))
            return self._orders.recv()
        return None

    def actors(self):
        """How many messages each actor has, by path."""

        def walk(listing, prefix):
            for each in listing:
                yield prefix + each["name"], each["mail"]
                yield from walk(each.get("children", []), f"{prefix}{each['name']}/")

        return dict(walk(self.http.get("/admin/actors").json(), ""))

    def wait_for_rest(self):
        """A request whose client has gone is still carried out."""

        def is_at_rest():
            with suppress(httpx.TransportError):  # This connection may have been dropped with the clients'.
                return not any(any(self.actors().values()) for _ in range(2))
            if not self.is_up:
                raise ConnectionError("the server has ended")
            return False

        eventually(is_at_rest, ANSWER_SECONDS)

    def pids(self, *words):
        """Of this home's processes that have one of these arguments."""
        return sorted(pid for pid, command in self.processes().items() if set(words) & set(command))

    def kill_everything(self):
        """All stand still first, so that none sees another die."""
        self.kill()
        while doomed := self.processes():
            for how in (signal.SIGSTOP, signal.SIGKILL):
                for pid in doomed:
                    signal_process(pid, how)
            eventually(lambda: not any(map(is_alive, doomed)), ANSWER_SECONDS)


def signal_process(pid, how=signal.SIGKILL):
    with suppress(ProcessLookupError):
        os.kill(pid, how)


def is_alive(pid):
    with suppress(ProcessLookupError), closing(Process(pid)) as process:
        return not process.has_ended()
    return False


@contextmanager
def running_rig(config, log_path, *, shared=False, syncs=True):
    """A `shared` repository has a disk to itself, so its layers are packed, and fetched as they are read."""
    store = prepared_store()
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="chaos-", dir=CACHE))).resolve()
        disks = [stack.enter_context(new_disk(root / name, DISK_MIB)) for name in ("node", "repository")[: 1 + shared]]
        log_path.write_text("")
        rig = Rig(disks[0].path / "home", config, log_path, disks, syncs=syncs)
        rig.home.mkdir()
        shutil.copytree(store, rig.store, symlinks=True, copy_function=link_or_copy)
        for disk in disks:
            disk.stall()  # This syncs it.
            disk.carry_on()
        os.environ.update(rig.client_variables)
        try:
            rig.start()
            yield rig
        finally:
            with suppress(OSError):
                disks[-1].carry_on()
            rig.kill()
            rig.http.close()
            uninstall(load(rig.config_path, rig.variables))
