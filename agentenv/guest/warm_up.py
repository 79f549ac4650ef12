"""A rehearsal of a sandbox's first requests.

A restored guest must fault in, and under emulation translate, all the code that it touches. The rehearsal pays for
that ahead of time, by sending real requests through the real handlers.
"""

import os
import time
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path

from agentenv.guest import wire
from agentenv.guest.failures import Reply
from agentenv.guest.loop import Loop

ROUNDS = 3
ROUND_MS_MAX = 10_000

_NOBODY = "65534:65534"
_HANDLE = 1
_LAST_PID = Path("/proc/sys/kernel/ns_last_pid")

# What the usual profiles do. `set -n` reads a file without running it.
_SCRIPT = r"""
if [ "$(id -u)" -eq 0 ]; then PS1='# '; else PS1='$ '; fi
PATH="/usr/local/bin:/usr/bin:/bin"; export PATH
if [ "${PS1-}" ] && [ -d /etc/profile.d ]; then
  for i in $(run-parts --list --regex '^[a-zA-Z0-9_][a-zA-Z0-9._-]*\.sh$' /etc/profile.d) /etc/profile.d/*.sh; do
    if [ -r "$i" ]; then :; fi
  done
  unset i
fi
case $- in *i*) ;; *) . /dev/null ;; esac
rehearse() { if [ -n "$BASH_VERSION" ] && [ -f "$HOME/.bashrc" ]; then :; fi; return; }; rehearse
. /dev/stdin <<'END'
# A sourced file.
case $- in *i*) ;; *) return;; esac
END
echo ready | cat
echo ready
"""
_COMMAND = wire.Command("/bin/bash", ["--noprofile", "--norc", "-c", _SCRIPT], {})
_WITHOUT_BASH = wire.Command("/bin/sh", ["-c", _SCRIPT], {})

Script = Generator[wire.Request, wire.Answer, None]


class Rehearsal:
    """Plays the host's part, and calls `on_end` when it is over."""

    def __init__(self, loop: Loop, serve: Callable[[wire.Request, Reply], None], on_end: Callable[[], None]) -> None:
        self._loop = loop
        self._serve = serve
        self._on_end = on_end
        self._decoder = wire.Decoder(wire.REQUESTS)

    def begin(self, identity: wire.Identity) -> None:
        """The first request comes in a later turn of the loop."""
        script = _script(identity)
        self._loop.call_later(0, partial(self._ask, script, next(script)))

    def _ask(self, script: Script, request: wire.Request) -> None:
        self._decoder.buffer += wire.frame(1, request)
        taken = self._decoder.take()
        assert taken
        self._serve(taken[1], partial(self._on_answer, script))

    def _on_answer(self, script: Script, answer: wire.Answer) -> None:
        wire.frame(1, answer)
        self._loop.call_later(0, partial(self._continue, script, answer))  # Handlers are not re-entrant.

    def _continue(self, script: Script, answer: wire.Answer) -> None:
        try:
            self._ask(script, script.send(answer))
        except StopIteration:
            self._on_end()
        except Exception:
            self._on_end()
            raise


def _script(identity: wire.Identity) -> Script:
    last_pid = _LAST_PID.read_bytes()
    command = _COMMAND if os.access(_COMMAND.program, os.X_OK) else _WITHOUT_BASH
    # The sandbox's variables could name code of the user's, as BASH_ENV and LD_PRELOAD do.
    locale = {name: value for name, value in identity.env.items() if name in ("LANG", "LC_ALL")}
    plain = wire.Identity(identity.hostname, locale, _NOBODY, "/")
    for _ in range(ROUNDS):
        yield wire.Quiesce()
        yield wire.Wake(time.time_ns(), os.urandom(32), plain)
        answer = yield wire.Start(_HANDLE, command, None, deadline_ms=ROUND_MS_MAX)
        while isinstance(answer, wire.Following) or (isinstance(answer, wire.Output) and not answer.exit):
            answer = yield wire.ReadOutput(_HANDLE)
        yield wire.Close(_HANDLE, 0)
        if not isinstance(answer, wire.Output) or answer.exit != wire.Exit(0):
            break
    _LAST_PID.write_bytes(last_pid)
