"""Commands: their life, their output, and who follows it. All of it outlives the host's session."""

import fcntl
import os
from collections import deque
from contextlib import suppress
from functools import partial
from select import EPOLLHUP, EPOLLIN

from agentenv.guest import login, wire
from agentenv.guest.cgroups import Cgroup, Cgroups
from agentenv.guest.failures import CLOSED, Refused, Reply
from agentenv.guest.feeder import Feeder
from agentenv.guest.handles import Handle
from agentenv.guest.loop import Loop, Timer
from agentenv.guest.output_log import OutputLog
from agentenv.guest.reaper import Reaper
from agentenv.guest.spawn import Child, Spawner, resize_terminal
from agentenv.guest.users import User

RUNNING_MAX = 1024
ENDED_MAX = 256  # Remembered, with their output and exit status.
OUTPUT_BYTES_MAX = 8 * 1024 * 1024  # Kept for one command.
ALL_OUTPUT_BYTES_MAX = 32 * 1024 * 1024
OUTPUT_BYTES_SAFE = 16 * 1024  # A command never loses this much unsent output to the floods of others.
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_PIPE_BYTES = 64 * 1024  # What the kernel gives.
_WIDE_PIPE_BYTES = wire.CHUNK_BYTES_MAX
_LAST_READS_MAX = 32  # Empties the largest pipe, yet ends even if something still writes to it.


class Follower(Handle):
    """One reader of a process's output."""

    def __init__(self, process: "Process", offset: int) -> None:
        self.process = process
        self.confirmed = offset  # All before this has reached the client.
        self._next = offset
        self._waiting: deque[Reply] = deque()
        process.followers.append(self)

    def read_output(self, reply: Reply) -> None:
        self.confirmed = self._next
        self._waiting.append(reply)
        self.deliver()
        self.process.resume_if_room()

    def deliver(self) -> None:
        log, ending = self.process.log, self.process.exit
        while self._waiting and (ending or self._next < log.end):
            start, self._next, chunks = log.read(self._next, wire.CHUNK_BYTES_MAX)
            self._waiting.popleft()(wire.Output(start, chunks, ending if self._next == log.end else None))

    def confirm(self, offset: int) -> None:
        self.confirmed = min(max(offset, 0), self._next)

    def close(self) -> None:
        while self._waiting:
            self._waiting.popleft()(CLOSED)
        self.process.remove_follower(self)


class Process:
    """Ends when the program has exited and its output is closed. A signal or the deadline cuts that wait short."""

    def __init__(self, table: "Processes", request: wire.Start, child: Child, cgroup: Cgroup) -> None:
        self._table = table
        self._loop = table.loop
        self._cgroup = cgroup
        self._outputs = child.outputs
        self._input = None if child.input is None else Feeder(table.loop, child.input)
        self._is_terminal = request.terminal is not None
        self._code: int | None = None
        self._waits_for_output = not self._is_terminal
        self._stalled = False
        self._sent_earlier = 0  # To followers that have left.
        self._deadline: Timer | None = None
        self.pid = child.pid
        self.command = request.command
        self.log = OutputLog()
        self.followers: list[Follower] = []
        self.exit: wire.Exit | None = None
        self._watch_outputs()
        if request.deadline_ms is not None:
            self._check_deadline(table.cgroups.clock() + request.deadline_ms / 1000)

    # Requests

    def feed(self, data: bytes, terminal: bool, reply: Reply) -> None:
        self._require_terminal(terminal)
        if self._input is None or self._input.finishing:
            raise Refused("internal", f"the stdin of process {self.pid} is not enabled, or was closed")
        self._input.feed(data, reply)

    def close_input(self) -> None:
        self._require_terminal(False)
        if self._input:
            self._input.finish()

    def resize(self, size: tuple[int, int]) -> None:
        self._require_terminal(True)
        assert self._input
        resize_terminal(self._input.fd, size)

    def signal(self, number: int) -> None:
        if self._code is None:
            os.kill(self.pid, number)
        self._waits_for_output = False
        self._end_if_over()

    def _require_terminal(self, wanted: bool) -> None:
        if wanted != self._is_terminal:
            raise Refused("internal", f"process {self.pid} has {'no terminal' if wanted else 'a terminal, not a pipe'}")

    # Output

    def sent(self) -> int:
        """The first byte that no client was sent."""
        return max([self._sent_earlier, *(follower.confirmed for follower in self.followers)])

    def remove_follower(self, follower: Follower) -> None:
        self.followers.remove(follower)
        self._sent_earlier = max(self._sent_earlier, follower.confirmed)
        self.resume_if_room()

    def shed(self, cost_max: int, *, only_sent: bool = False) -> None:
        """Drop the oldest output, but none that a follower still needs."""
        log, cost = self.log, self.log.cost
        needed = [follower.confirmed for follower in self.followers]
        log.shed(cost_max, min([self.sent() if only_sent else log.end - OUTPUT_BYTES_SAFE, *needed]))
        self._table.account(self, log.cost - cost)

    def resume_if_room(self) -> None:
        if self._stalled and self._make_room():
            self._stalled = False
            self._watch_outputs()

    def _make_room(self) -> bool:
        """Return whether the program may go on writing."""
        if self.log.cost > OUTPUT_BYTES_MAX:
            self.shed(OUTPUT_BYTES_MAX)
        if self.log.cost <= OUTPUT_BYTES_MAX and self._table.make_room():
            return True
        return all(follower.confirmed == self.log.end for follower in self.followers)

    def _watch_outputs(self) -> None:
        for fd in self._outputs:
            self._loop.watch(fd, EPOLLIN, partial(self._on_output, fd))

    def _on_output(self, fd: int, events: int) -> None:
        if self._take_output(fd) and events & EPOLLHUP:
            self._take_output(fd)  # Seeing the end now saves a turn, and often an answer.
        if not self._make_room():
            self._stalled = True
            for output in self._outputs:
                self._loop.unwatch(output)
        self._end_if_over()
        self._deliver()

    def _take_output(self, fd: int) -> bool:
        """Return whether there was any."""
        try:
            data = os.read(fd, _WIDE_PIPE_BYTES if self._table.has_room() else _PIPE_BYTES)
        except BlockingIOError:
            return False
        except OSError:  # How a terminal ends.
            data = b""
        if not data:
            self._close_output(fd)
            return False
        if len(data) == _PIPE_BYTES:  # It was full. A wider one means fewer context switches.
            with suppress(OSError):
                fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, _WIDE_PIPE_BYTES)
        cost = self.log.cost
        self.log.append(self._outputs[fd], data)
        self._table.account(self, self.log.cost - cost)
        return True

    def _close_output(self, fd: int) -> None:
        self._loop.unwatch(fd)
        os.close(fd)
        del self._outputs[fd]

    def _deliver(self) -> None:
        for follower in self.followers:
            follower.deliver()

    # The end

    def on_exit(self, code: int) -> None:
        self._code = code
        self._end_if_over()

    def _check_deadline(self, due: float) -> None:
        cgroups = self._table.cgroups
        if self.exit:
            return
        if cgroups.frozen:
            cgroups.after_thaw(partial(self._check_deadline, due))
        elif (seconds := due - cgroups.clock()) > 0:
            self._deadline = self._loop.call_later(seconds, partial(self._check_deadline, due))
        else:
            # A program that has finished, and waits only for a slow reader, has met its deadline.
            if self._code is None or not self._cgroup.is_empty():
                self._cgroup.kill()
            self._waits_for_output = False
            self._end_if_over()

    def _end_if_over(self) -> None:
        if self._code is None or self.exit or (self._outputs and self._waits_for_output):
            return
        for fd in list(self._outputs):
            for _ in range(_LAST_READS_MAX):
                if not self._take_output(fd):
                    break
            if fd in self._outputs:
                self._close_output(fd)
        if self._input:
            self._input.close(wire.Failed("not_found", f"process {self.pid} ended before it read its input"))
        if self._deadline:
            self._loop.cancel(self._deadline)
            self._deadline = None
        if self._cgroup.killed:
            self.exit = wire.Exit(self._code, "deadline")
        elif self._code and self._cgroup.ran_out_of_memory():
            self.exit = wire.Exit(self._code, "out_of_memory")
        else:
            self.exit = wire.Exit(self._code)
        self._deliver()
        self._table.retire(self, self._cgroup)


class Processes:
    def __init__(self, loop: Loop, reaper: Reaper, cgroups: Cgroups) -> None:
        self.loop = loop
        self.cgroups = cgroups
        self._reaper = reaper
        self._spawner = Spawner()
        self._path_is_guarded = login.is_path_guarded()
        self._running: dict[Process, None] = {}  # Both are ordered sets, oldest first.
        self._ended: dict[Process, None] = {}
        self._output_cost = 0

    def start(self, request: wire.Start, user: User, identity: wire.Identity) -> Process:
        if self.cgroups.frozen:  # The child would freeze before its exec, and we would wait for it forever.
            raise Refused("unavailable", "the sandbox's processes are frozen")
        if len(self._running) >= RUNNING_MAX:
            raise Refused("resource_exhausted", f"the sandbox already runs {RUNNING_MAX} commands")
        command = request.command
        env = {"PATH": DEFAULT_PATH, "HOME": user.home, "USER": user.name, "LOGNAME": user.name}
        if user.shell.endswith("/bash"):  # Or each bash would look it up. Another may be `nologin`, which runs nothing.
            env["SHELL"] = user.shell
        env |= identity.env
        env |= command.env
        if self._path_is_guarded:
            env[login.KEPT_PATH] = env["PATH"]
        cwd = _working_directory(command.cwd, identity.workdir, user)
        cgroup = self.cgroups.take()
        try:
            child = self._spawner.spawn(request, user, env, cwd, cgroup.fd)
        except Exception:
            self.cgroups.give_back(cgroup)
            raise
        process = Process(self, request, child, cgroup)
        self._running[process] = None
        self._reaper.expected[child.pid] = process.on_exit
        return process

    def find(self, selector: int | str, *, or_ended: bool = False) -> Process:
        """The newest process with that pid or tag."""
        for processes in (self._running, self._ended) if or_ended else (self._running,):
            for process in reversed(processes):
                if selector in (process.pid, process.command.tag):
                    return process
        raise Refused("not_found", f"process with {'pid' if isinstance(selector, int) else 'tag'} {selector} not found")

    def running(self) -> list[tuple[int, wire.Command]]:
        return [(process.pid, process.command) for process in self._running]

    def retire(self, process: Process, cgroup: Cgroup) -> None:
        del self._running[process]
        self._ended[process] = None
        # Only Follow finds it from now on, and its arguments may be large.
        process.command = wire.Command("", [], {}, tag=process.command.tag)
        if len(self._ended) > ENDED_MAX:
            self._forget(next(iter(self._ended)))
        self.make_room()
        self.cgroups.give_back(cgroup)

    def forget_ended(self) -> None:
        for process in list(self._ended):
            self._forget(process)

    def _forget(self, process: Process) -> None:
        self.account(process, -process.log.cost)
        del self._ended[process]

    def account(self, process: Process, output_cost: int) -> None:
        if process in self._running or process in self._ended:
            self._output_cost += output_cost

    def has_room(self) -> bool:
        return self._output_cost <= ALL_OUTPUT_BYTES_MAX

    def make_room(self) -> bool:
        """Bring all output within its bound if followers allow: first what was sent, then from the largest logs."""
        if self.has_room():
            return True
        processes = [process for process in (*self._ended, *self._running) if process.log.cost]
        for process in processes:
            process.shed(0, only_sent=True)
        for process in sorted(processes, key=lambda process: -process.log.cost):
            if self.has_room():
                break
            process.shed(process.log.cost * 3 // 4)
        return self.has_room()


def _working_directory(asked: str | None, workdir: str | None, user: User) -> str:
    if not (wanted := asked or workdir):
        return user.home if os.access(f"{user.home}/.", os.F_OK) else "/"  # Many accounts have no home.
    cwd = user.resolve(wanted)
    if not os.access(f"{cwd}/.", os.F_OK):
        if wanted != workdir or os.path.lexists(cwd):
            raise Refused("invalid_argument", f"cwd '{cwd}' does not exist or is not a directory")
        os.makedirs(cwd)  # An image may name one that it lacks, and Docker makes it.
    return cwd
