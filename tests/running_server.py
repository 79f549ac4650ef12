"""A real server process for tests, benchmarks and the demo, with a home of its own."""

import os
import secrets
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import httpx
import msgspec

from agentenv import linux
from agentenv.actors.vm import host_name
from agentenv.files import closing_fd, link_or_copy
from agentenv.model import Sandbox
from tests.prepared import CACHE, DEPS, ROOT, download, only_base, prepared_store


def enter_closed_network():
    """Move this thread, and all it starts, to a network namespace that has only loopback."""
    linux.unshare(linux.CLONE_NEWNET)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for name in list(os.environ):
        if name.startswith("E2B_") or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ.update(_client_variables("http://127.0.0.1:1", "e2b_none"))


def _client_variables(url, api_key):
    urls = dict.fromkeys(("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"), url)
    return urls | {"E2B_DOMAIN": "localhost", "E2B_API_KEY": api_key}


def free_ports(count, address="127.0.0.1"):
    with ExitStack() as probes:
        return [probes.enter_context(socket.create_server((address, 0))).getsockname()[1] for _ in range(count)]


def eventually(check, seconds=30):
    """Call `check` until it is true, and return its result. A named function may assert instead, and return None."""
    may_assert = getattr(check, "__name__", "") != "<lambda>"
    deadline = time.monotonic() + seconds * (10 if "IN_LAB" in os.environ else 1)
    while True:
        try:
            result = check()
            assert result or (result is None and may_assert), f"{check} gave {result!r}"
            return result
        except AssertionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(1 if "IN_LAB" in os.environ else 0.05)  # In there, asking costs as much as the work waited for.


@contextmanager
def stalled(pid):
    """The process stands for the length of the block. A server that starts lets its VMMs go on, so this insists."""
    is_over = threading.Event()

    def keep_stopped():
        with suppress(ProcessLookupError):
            while not is_over.wait(0.001):
                signal.pidfd_send_signal(pidfd, signal.SIGSTOP)
            signal.pidfd_send_signal(pidfd, signal.SIGCONT)

    with closing_fd(os.pidfd_open(pid)) as pidfd, ThreadPoolExecutor(1) as thread:
        signal.pidfd_send_signal(pidfd, signal.SIGSTOP)
        thread.submit(keep_stopped)
        try:
            yield
        finally:
            is_over.set()


class Server:
    def __init__(self, home, config="", program=None):
        self.home = home
        self.config = config
        self.api_key = f"e2b_{secrets.token_hex(20)}"
        (self.port,) = free_ports(1)
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, headers={"X-API-Key": self.api_key}, timeout=120)
        self.client_variables = _client_variables(self.url, self.api_key)
        self.process = None
        self.program = program or [sys.executable, "-m", "agentenv.server"]

    @property
    def log(self):
        return (self.home / "server.log").read_text()

    def start(self):
        (self.home / "aenv.toml").write_text(only_base(self.config))
        variables = {
            "API_ADDR": f"127.0.0.1:{self.port}",
            "AENV_HOME_PATH": str(self.home),
            "AENV_DEPS_PATH": str(DEPS),
            "AENV_API_KEY": self.api_key,
        }
        command = [*self.program, "--config", self.home / "aenv.toml"]
        with (self.home / "server.log").open("a") as log:
            self.process = subprocess.Popen(
                command, cwd=ROOT, env=os.environ | variables, stdout=log, stderr=log, start_new_session=True
            )
        eventually(self._is_healthy, 300)

    def kill(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        return self.process.wait(120)

    def kill_sandboxes(self):
        while page := self.http.get("/v2/sandboxes").json():
            for each in page:
                self.http.delete(f"/sandboxes/{each['sandboxID']}")

    def wait_for_pools(self):
        eventually(
            lambda: all(pool["ready"] >= pool["wanted"] for pool in self.http.get("/admin/pools").json().values()), 120
        )

    def record(self, sandbox):
        """What the database says of a sandbox."""
        with closing(sqlite3.connect(f"file:{self.home}/records.db?mode=ro", uri=True)) as database:
            (row,) = database.execute("SELECT record FROM sandboxes WHERE id = ?", [sandbox.sandbox_id]).fetchone()
        return msgspec.json.decode(row, type=Sandbox)

    def vmm_of(self, sandbox):
        return self.record(sandbox).vm.pid

    def processes(self):
        """The command line of each process that belongs to this home, but the server's, by pid."""
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            try:
                command = (entry / "cmdline").read_bytes().decode(errors="replace").split("\0")
            except OSError:
                continue
            if str(self.home) in command or any(word.startswith(f"{host_name(self.home)}-") for word in command):
                found[int(entry.name)] = command
        return found

    def _is_healthy(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"the server ended:\n{self.log[-5000:]}")
        try:
            return self.http.get("/health").is_success
        except httpx.TransportError:
            return False


@contextmanager
def running_server(config="", store=None, program=None):
    """The E2B variables point at it for the length of the block. Afterwards nothing of it is left."""
    store = store or prepared_store()
    home = Path(tempfile.mkdtemp(prefix="home-", dir=CACHE)).resolve()
    shutil.copytree(store, home / "snapshot-store", symlinks=True, copy_function=link_or_copy, ignore=_LOCKS)
    server, before = Server(home, config, program), dict(os.environ)
    os.environ.update(server.client_variables)
    try:
        server.start()
        yield server
    finally:
        os.environ.update(before)
        try:
            if server.process.poll() is not None:
                server.start()
            server.kill_sandboxes()
            status = server.kill(signal.SIGTERM)
            assert (status, server.processes()) == (0, {}), server.log[-5000:]
        finally:
            server.process.kill()
            for pid in server.processes():
                os.kill(pid, signal.SIGKILL)
            server.http.close()
            shutil.copy(home / "server.log", CACHE / "last-server.log")
            shutil.rmtree(home)


_LOCKS = shutil.ignore_patterns("server.lock")


if __name__ == "__main__":  # Run a command against a server that lasts only as long as it does.
    download()
    enter_closed_network()
    with running_server() as temporary:
        temporary.wait_for_pools()
        status = subprocess.call(sys.argv[1:])
    sys.exit(status)
