"""Runs the real `aenv` as a user would: with pipes, or on a terminal."""

import json
import os
import re
import select
import shlex
import subprocess
import sys
import termios
import time
import tty
from contextlib import contextmanager

from tests.prepared import ROOT

PROGRAM = (sys.executable, "-m", "agentenv.cli")
WAIT_SECONDS_MAX = 120


def local_home(server, directory):
    """A home as that of a server that made its own key. A test's server is given one, and stores none."""
    home = directory / "home"
    (home / "secrets").mkdir(parents=True)
    (home / "secrets/api-key").write_text(f"{server.api_key}\n")
    (home / "server.json").symlink_to(server.home / "server.json")
    return home


class Aenv:
    """It sees none of this machine's settings or servers: only `variables`, and a home in `directory`."""

    def __init__(self, directory, server=None, program=PROGRAM, **variables):
        self.directory, self.program = directory, program
        self.variables = {
            "PATH": os.environ["PATH"],
            "HOME": str(directory),
            "TERM": "xterm",
            "AENV_HOME_PATH": str(directory / "no-server"),
            "API_ADDR": "127.0.0.1:1",
        }
        self.variables |= {"PYTHONPATH": str(ROOT)} if program == PROGRAM else {}
        self.variables |= {"AENV_URL": server.url, "AENV_API_KEY": server.api_key} if server else {}
        self.variables |= variables

    def __call__(self, *words, input=b""):
        """It must succeed. Returns what it printed."""
        ended = self.run(*words, input=input)
        assert ended.returncode == 0, ended.stderr.decode()
        return ended.stdout.decode().strip()

    def json(self, *words):
        return json.loads(self(*words))

    def fails(self, *words, status=1, input=b""):
        """Returns its complaint."""
        ended = self.run(*words, input=input)
        assert ended.returncode == status, (ended.stdout, ended.stderr)
        assert b"Traceback" not in ended.stderr, ended.stderr.decode()
        return ended.stderr.decode()

    def run(self, *words, input=b""):
        with self.started(*words) as process:
            stdout, stderr = process.communicate(input, WAIT_SECONDS_MAX)
        return subprocess.CompletedProcess(words, process.returncode, stdout, stderr)

    def shell(self, script):
        """Run it in bash, with `aenv` on the PATH. It must succeed. Returns what it printed."""
        program = self.directory / ".bin/aenv"
        program.parent.mkdir(exist_ok=True)
        program.write_text(f'#!/bin/sh\nexec {shlex.join(self.program)} "$@"\n')
        program.chmod(0o755)
        variables = self.variables | {"PATH": f"{program.parent}:{self.variables['PATH']}"}
        ended = subprocess.run(
            ["bash", "-ec", script], cwd=self.directory, env=variables, input="", capture_output=True, text=True
        )
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    @contextmanager
    def started(self, *words, launcher=(), stdio=subprocess.PIPE):
        command = [*launcher, *self.program, *map(str, words)]
        with subprocess.Popen(
            command, cwd=self.directory, env=self.variables, stdin=stdio, stdout=stdio, stderr=stdio
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    @contextmanager
    def terminal(self, *words):
        master, slave = os.openpty()
        try:
            termios.tcsetwinsize(master, (30, 100))
            modes = termios.tcgetattr(slave)
            launcher = "env", "--default-signal", "setsid", "--ctty"  # Tests that run in the background ignore Ctrl-C.
            with self.started(*words, launcher=launcher, stdio=slave) as process:
                yield Terminal(process, master, modes)
        finally:
            os.close(master)
            os.close(slave)

    def screen(self, *words):
        """All that it writes to a terminal. It must succeed."""
        with self.terminal(*words) as terminal:
            assert terminal.wait() == 0, terminal.unread
            return terminal.unread.decode().replace("\r\n", "\n")


class Terminal:
    def __init__(self, process, master, modes):
        self.process, self._master, self._modes = process, master, modes
        self.unread = b""

    @property
    def is_as_before(self):
        return termios.tcgetattr(self._master) == self._modes

    @property
    def is_raw(self):
        return not termios.tcgetattr(self._master)[tty.LFLAG] & termios.ICANON

    def type(self, keys):
        os.write(self._master, keys.encode())

    def resize(self, rows, columns):
        termios.tcsetwinsize(self._master, (rows, columns))

    def expect(self, pattern):
        match = self._read_until(lambda: re.search(pattern.encode(), self.unread))
        self.unread = self.unread[match.end() :]
        return match

    def wait(self):
        self._read_until(lambda: self.process.poll() is not None)
        while self._read(0):
            pass
        return self.process.returncode

    def _read_until(self, check):
        deadline = time.monotonic() + WAIT_SECONDS_MAX
        while not (result := check()):
            has_ended = self.process.poll() is not None
            if not self._read(0.02):
                assert time.monotonic() < deadline and (not has_ended or check()), self.unread
        return result

    def _read(self, seconds):
        data = os.read(self._master, 65536) if select.select([self._master], [], [], seconds)[0] else b""
        self.unread += data
        return data
