"""How each language's process is started, and how it is handed code.

A process gets a socket, stdout and stderr, and leads a session. It reads jobs from the socket and writes lines to it:
events in JSON, and a number when it is ready for a job, which is the last job's exit status.
"""

import asyncio
import json
import shlex
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

SOURCE_ROOT = Path(__file__).parents[2]
ZYGOTE_MESSAGE_BYTES_MAX = 64 << 10

# After an interrupt, each next command becomes a return, until the sourced code and all its functions are left.
_BASH_UNWIND = "if [[ ${BASH_SOURCE-} ]]; then return 130; else trap - DEBUG; set +T; fi"
_BASH_ON_INTERRUPT = f"set -T; trap {shlex.quote(_BASH_UNWIND)} DEBUG"
_BASH_LOOP = (
    f"exec 200<&0 </dev/null; trap {shlex.quote(_BASH_ON_INTERRUPT)} INT; shopt -s expand_aliases; "
    "while builtin echo $? >&200; IFS= builtin read -r -d '' -u 200 _job; do builtin eval \"$_job\" 200>&-; done"
)


class Job(NamedTuple):
    code: str
    number: int
    lasting_env: dict[str, str]
    run_env: dict[str, str]


class Child(NamedTuple):
    pid: int
    # Gives its exit code, or None if that is lost. Until then its pid cannot pass to another process.
    reap: Callable[[], Awaitable[int | None]]


class Language(Protocol):
    name: str

    async def spawn(self, cwd: str, fds: tuple[int, int, int]) -> Child: ...

    def encode(self, job: Job) -> bytes: ...


class Python:
    name = "python"

    def __init__(self) -> None:
        self._zygote = _Zygote()

    async def spawn(self, cwd: str, fds: tuple[int, int, int]) -> Child:
        if self._zygote.has_ended():
            self._zygote = _Zygote()
        pid = await self._zygote.ask({"fork": cwd}, fds)
        if pid is None:
            raise OSError("the process that forks contexts has failed")
        return Child(pid, partial(self._zygote.ask, {"reap": pid}))

    def encode(self, job: Job) -> bytes:
        return json.dumps(job).encode() + b"\n"


class _Zygote:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        self._turn = asyncio.Lock()
        with theirs:
            command = [sys.executable, "-m", "agentenv.interpreter.zygote"]
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), cwd=SOURCE_ROOT)

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    async def ask(self, request: dict[str, object], fds: tuple[int, ...] = ()) -> int | None:
        async with self._turn:
            try:
                socket.send_fds(self._socket, [json.dumps(request).encode()], fds)
                return int(await asyncio.get_running_loop().sock_recv(self._socket, ZYGOTE_MESSAGE_BYTES_MAX))
            except (OSError, ValueError):
                return None


class Bash:
    name = "bash"

    async def spawn(self, cwd: str, fds: tuple[int, int, int]) -> Child:
        control, stdout, stderr = fds
        process = subprocess.Popen(  # noqa: ASYNC220 - asyncio's own would reap it as soon as it ends.
            ["bash", "-c", _BASH_LOOP], stdin=control, stdout=stdout, stderr=stderr, cwd=cwd, start_new_session=True
        )
        return Child(process.pid, partial(asyncio.to_thread, process.wait))

    def encode(self, job: Job) -> bytes:
        exports = "".join(f"export {each}; " for each in _assignments(job.lasting_env))
        code = shlex.quote(job.code.replace("\0", "").replace("\r\n", "\n").removeprefix("\ufeff"))
        script = f"{exports}{' '.join(_assignments(job.run_env))} source /dev/fd/201 201<<<{code}"
        return script.encode(errors="replace") + b"\0"


def _assignments(env: dict[str, str]) -> list[str]:
    return [f"{name}={shlex.quote(value)}" for name, value in env.items() if name.isascii() and name.isidentifier()]
