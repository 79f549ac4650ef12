"""Run a command of this checkout in the lab, and end with its status.

`python` there is this Python. The checkout is shared both ways, but for `.cache`, which is on the lab's own disk and is
kept between runs. Variables named AENV_TEST_* are passed in, and a path in one is shown read-only.
CONTRIBUTING.md has more.
"""

import argparse
import compileall
import fcntl
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from fnmatch import fnmatch

from agentenv.files import opened
from tests import bare_vm, prepared
from tests.downloads import download_all
from tests.lab import machine
from tests.lab.machine import STATE
from tests.lab.messages import PORTS
from tests.lab.suites import SUITES
from tests.prepared import CACHE, DEPS, ROOT, building

KEPT = STATE / "kept"  # Exists if the lab that is up should stay up.
KEEP_SECONDS = 1800
BOOT_SECONDS_MAX = 300
TEST_SECONDS_MAX = 1800
# A snapshot fits only the accelerator that made it, so the lab makes its own stores.
_NOT_SHOWN = ("lab", "deps", "kits", "store-*", "home-*", "tmp*", "*.tmp", "*.lock", "*.log")


def prepare():
    """Do out here all that would be slow in there. Returns what the lab's `.cache` should link to."""
    download_all()
    machine.download()
    prepared.base_disk(bare_vm.MACHINE.disk_mib)
    machine.often_linked()
    for package in ("agentenv", "tests", "benches"):
        compileall.compile_dir(ROOT / package, quiet=2)
    shown = [path for path in CACHE.iterdir() if not any(fnmatch(path.name, pattern) for pattern in _NOT_SHOWN)]
    shown += [path for kept in (DEPS, CACHE / "kits") for path in kept.iterdir() if path.suffix != ".tmp"]
    return {str(path.relative_to(CACHE)): str(path.resolve()) for path in shown}


def _try_lock(fd):
    with suppress(BlockingIOError):
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def is_up():
    with building("lab"), opened(STATE / "up.lock", os.O_CREAT | os.O_RDWR) as fd:
        return not _try_lock(fd)


def ensure_up():
    """Its processes inherit the lock, so that is held for just as long as it is up."""
    with building("lab"), opened(STATE / "up.lock", os.O_CREAT | os.O_RDWR) as fd:
        if _try_lock(fd):
            KEPT.unlink(missing_ok=True)
            with (STATE / "console.log").open("w") as log:
                subprocess.Popen(
                    [sys.executable, "-m", "tests.lab.machine"],
                    cwd=ROOT, stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=[fd], start_new_session=True,
                )  # fmt: skip


def wait_until_down():
    """Unless it is kept. Otherwise the next command could find it on its way down."""
    while is_up() and not KEPT.exists():
        time.sleep(0.1)


def fail(why):
    sys.exit(f"{why}. Its console said:\n{(STATE / 'console.log').read_text(errors='replace')[-4000:]}")


@contextmanager
def free_port():
    deadline = time.monotonic() + BOOT_SECONDS_MAX
    while is_up() and time.monotonic() < deadline:
        for name in (f"port{number}" for number in range(1, PORTS + 1)):
            with (
                opened(STATE) as directory,
                opened(STATE / f"{name}.lock", os.O_CREAT | os.O_RDWR) as lock,
                socket.socket(socket.AF_UNIX) as port,
            ):
                if _try_lock(lock) and port.connect_ex(f"/proc/self/fd/{directory}/{name}") == 0:
                    yield port
                    return
        time.sleep(0.1)
    fail("The lab did not start, or all its ports are taken")


def run(command, links):
    path = f"{os.path.realpath(sys.prefix)}/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    env = {"PATH": path, "HOME": "/root", "LANG": "C.UTF-8", "PYTHONUNBUFFERED": "1", "IN_LAB": "1"}
    # Loading every installed plugin would take pytest most of a minute.
    env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "pytest_trio.plugin,pytest_timeout"}
    env |= {"PYTEST_TIMEOUT": str(TEST_SECONDS_MAX)} | machine.passed_variables()
    request = {"command": command, "env": env, "links": links, "linger_secs": KEEP_SECONDS if KEPT.exists() else 0}
    with free_port() as port, port.makefile("rb") as lines, suppress(ConnectionError, TimeoutError):
        port.settimeout(BOOT_SECONDS_MAX)
        for line in lines:  # What an interrupted command still had to say comes first.
            if line.endswith(b'{"ready": true}\n'):
                break
        port.settimeout(None)
        port.sendall(json.dumps(request).encode() + b"\n")
        for message in map(json.loads, lines):
            if "status" in message:
                return message["status"] if message["status"] >= 0 else 128 - message["status"]
            if "stream" in message:
                output = (sys.stdout if message["stream"] == 1 else sys.stderr).buffer
                output.write(message["data"].encode("latin-1"))
                output.flush()
    return fail("The lab stopped")


def main():
    parser = argparse.ArgumentParser("python -m tests.lab", description=__doc__)
    parser.add_argument("--keep", action="store_true", help=f"leave it up until idle for {KEEP_SECONDS} seconds")
    parser.add_argument("--down", action="store_true", help="stop a lab that was kept")
    parser.add_argument("--reset", action="store_true", help="stop it and empty its disk")
    parser.add_argument("--suite", choices=SUITES, help="run these tests; more of pytest's arguments may follow --")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if options.suite:
        more = [word for word in options.command if word != "--"]
        options.command = ["python", "-m", "pytest", "--durations=5", *SUITES[options.suite], *more]
    if os.geteuid() != 0:
        parser.error("the lab needs root")
    if not (options.command or options.down or options.reset):
        parser.error("give a command")
    STATE.mkdir(parents=True, exist_ok=True)
    if (options.down or options.reset) and is_up():
        KEPT.unlink(missing_ok=True)
        run(["true"], {})
        wait_until_down()
    if options.reset:
        machine.remove_disks()
    if not options.command:
        return 0
    links = prepare()
    ensure_up()
    if options.keep:
        KEPT.touch()
    status = run(options.command, links)
    wait_until_down()
    return status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
