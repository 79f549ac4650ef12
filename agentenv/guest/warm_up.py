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

ROUND_MS_MAX = 10_000
BRIEF_MS_MAX = 2_000  # Here a user may be waiting.

_NOBODY = "65534:65534"
_HANDLE = 1
_LAST_PID = Path("/proc/sys/kernel/ns_last_pid")

# What the usual profiles do, first with the shell alone and then with other programs.
_BUILTINS = r"""
PATH="/usr/local/bin:/usr/bin:/bin"; export PATH
if [ "${PS1-}" ] && [ "${BASH-}" ]; then :; fi
for script in /etc/profile.d/*.sh; do if [ -r "$script" ]; then :; fi; done
unset script
. /dev/stdin <<'END'
# A sourced file.
if [ -n "$BASH_VERSION" ]; then if [ -f "$HOME/.bashrc" ] || [ -d "$HOME/bin" ]; then :; fi; fi
case $- in *i*) ;; *) return;; esac
END
echo ready
"""
_PROGRAMS = r"""
if [ "$(id -u)" -eq 0 ]; then PS1='# '; else PS1='$ '; fi
for script in $(run-parts --list --regex '^[a-zA-Z0-9_][a-zA-Z0-9._-]*\.sh$' /etc/profile.d); do :; done
echo ready | cat >/dev/null
"""
_BASH_ROUNDS = (
    ["--noprofile", "--norc", "-c", _PROGRAMS + _BUILTINS],
    ["-n", "-l", "-c", "echo ready"],  # Reads the profiles without running them.
    ["--noprofile", "--norc", "-l", "-c", _BUILTINS],
)
_SH_ROUNDS = (["-c", _PROGRAMS + _BUILTINS], ["-c", _BUILTINS])

Script = Generator[wire.Request, wire.Answer, None]


class Rehearsal:
    """Plays the host's part, and calls `on_end` when it is over."""

    def __init__(self, loop: Loop, serve: Callable[[wire.Request, Reply], None], on_end: Callable[[], None]) -> None:
        self._loop = loop
        self._serve = serve
        self._on_end = on_end
        self._decoder = wire.Decoder(wire.REQUESTS)

    def begin(self, script: Script) -> None:
        """The first request comes in a later turn of the loop."""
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


def whole_script(env: dict[str, str]) -> Script:
    """For a guest whose user's processes are frozen."""
    last_pid = _LAST_PID.read_bytes()
    plain = wire.Identity(os.uname().nodename, {}, _NOBODY, "/")
    for args in _rounds():
        yield wire.Quiesce()
        yield wire.Wake(time.time_ns(), os.urandom(32), plain, since_quiet=True)
        if not (yield from _shell(args, env, ROUND_MS_MAX)):
            break
    _LAST_PID.write_bytes(last_pid)


def brief_script(env: dict[str, str]) -> Script:
    """One shell that starts no program: only what every command needs."""
    last_pid = int(_LAST_PID.read_bytes())
    yield from _shell(_rounds()[-1], env, BRIEF_MS_MAX)
    if int(_LAST_PID.read_bytes()) == last_pid + 1:  # Or a pid that the user's processes have had would come again.
        _LAST_PID.write_bytes(b"%d" % last_pid)


def _rounds() -> tuple[list[str], ...]:
    return _BASH_ROUNDS if os.access("/bin/bash", os.X_OK) else _SH_ROUNDS


def _locale(env: dict[str, str]) -> dict[str, str]:
    """The sandbox's other variables could name code of the user's, as BASH_ENV and LD_PRELOAD do."""
    return {name: value for name, value in env.items() if name in ("LANG", "LC_ALL")}


def _shell(args: list[str], env: dict[str, str], ms_max: int) -> Generator[wire.Request, wire.Answer, bool]:
    """Returns whether it succeeded."""
    answer = yield wire.Start(_HANDLE, wire.Command("/bin/bash", args, _locale(env), "/"), _NOBODY, deadline_ms=ms_max)
    while isinstance(answer, wire.Following) or (isinstance(answer, wire.Output) and not answer.exit):
        answer = yield wire.ReadOutput(_HANDLE)
    yield wire.Close(_HANDLE, 0)
    return isinstance(answer, wire.Output) and answer.exit == wire.Exit(0)
