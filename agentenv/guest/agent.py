"""Serves the host's requests: each is checked, handed to the module that does the work, and answered."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import msgspec
from msgspec.structs import replace

from agentenv.guest import files, wire
from agentenv.guest.cgroups import USER, Cgroups, mount_cgroups
from agentenv.guest.drives import mount_drives
from agentenv.guest.entries import describe
from agentenv.guest.episode import Episode
from agentenv.guest.failures import DONE, Refused, Reply, failure
from agentenv.guest.handles import Handle, Handles
from agentenv.guest.idleness import Idleness
from agentenv.guest.link import Link
from agentenv.guest.loop import Loop
from agentenv.guest.machine import Machine, memory_bytes
from agentenv.guest.memory_file import overwrite
from agentenv.guest.network import Hostname, install_name_files
from agentenv.guest.ports import Connection
from agentenv.guest.processes import Follower, Process, Processes
from agentenv.guest.reaper import Reaper
from agentenv.guest.survey import Survey
from agentenv.guest.trust import trust
from agentenv.guest.users import User, Users
from agentenv.guest.warm_up import Rehearsal, Script, brief_script, whole_script
from agentenv.guest.watch import Watcher

ENV_FILE = "/run/agentenv-env.json"
_FIRST_IDENTITY = wire.Identity("sandbox", {}, "root", None)


@dataclass
class _Sandbox:
    """What requests act on. A warm-up gets a stand-in, and so leaves no trace in the real one."""

    processes: Processes
    hostname: Hostname
    handles: Handles
    identity: wire.Identity
    published: int  # A file that shows its variables to programs that were started before it had them.
    has_run_a_command: bool = False  # In this session.


class Agent:
    def __init__(self, port: int) -> None:
        self._loop = loop = Loop()
        self._link = Link(loop, port, self._serve)
        self._machine = Machine()
        self._episode = Episode(loop)
        self._users = Users()
        reaper, available_bytes = Reaper(loop), memory_bytes()["MemAvailable"]
        root_cgroup = mount_cgroups()
        self._idleness = Idleness(root_cgroup)

        def sandbox(cgroup: str, hosts: int, published: int) -> _Sandbox:
            processes = Processes(loop, reaper, Cgroups(loop, root_cgroup, cgroup, available_bytes))
            return _Sandbox(processes, Hostname(hosts), Handles(), _FIRST_IDENTITY, published)

        self._sandbox = self._real = sandbox(
            USER, install_name_files(), os.open(ENV_FILE, os.O_WRONLY | os.O_CREAT, 0o644)
        )
        self._stand_in = sandbox("warm-up", os.memfd_create("hosts"), os.memfd_create("env"))
        self._real.hostname.set(_FIRST_IDENTITY.hostname)

    def run(self) -> NoReturn:
        self._loop.run(self._link.pump)

    def _serve(self, request: wire.Request, reply: Reply) -> None:
        """A handler returns its answer, or None if it has seen to the reply itself."""
        try:
            answer = _HANDLERS[type(request)](self, request, reply)
        except Exception as error:
            answer = failure(error)
        if answer is not None:
            reply(answer)

    def _user(self, who: str | None) -> User:
        return self._users.accounts().find(who or self._sandbox.identity.user)

    def _describe(self, path: str) -> wire.Entry:
        return describe(path, self._users.accounts())

    # The session and the machine

    def _hello(self, request: wire.Hello, reply: Reply) -> None:
        self._link.begin_session(request.nonce, wire.Welcome(wire.VERSION, wire.REVISION), reply)
        self._sandbox.handles.end_session()
        self._sandbox.has_run_a_command = False

    def _quiesce(self, request: wire.Quiesce, reply: Reply) -> None:
        self._sandbox.processes.cgroups.freeze()
        if request.flush_disk:
            self._machine.flush_disk()
        self._machine.note_quiet()
        reply(DONE)
        self._link.go_quiet()

    def _wake(self, request: wire.Wake, _: Reply) -> wire.Done:
        self._link.speak_again()
        self._machine.refresh(self._episode.shifted(request))
        try:
            if request.identity:
                self._become(request.identity)
        finally:
            self._sandbox.processes.cgroups.thaw()
        return DONE

    def _become(self, identity: wire.Identity) -> None:
        sandbox = self._sandbox
        former, sandbox.identity = sandbox.identity, identity
        sandbox.hostname.set(identity.hostname)
        if identity.mounts and not former.mounts:
            mount_drives(identity.mounts)
        if identity.trusted_ca:
            sandbox.identity = replace(identity, env=trust(identity.trusted_ca) | identity.env)
        overwrite(sandbox.published, msgspec.json.encode(sandbox.identity.env))
        if sandbox is self._real:
            self._episode.follow(former, identity)

    def _warm_up(self, _: wire.WarmUp, reply: Reply) -> None:
        if self._link.quiet:  # The rehearsal's Wake would end the silence.
            raise Refused("unavailable", "the agent is quiet until Wake or Hello")
        self._rehearse(whole_script(self._real.identity.env), reply)

    def _prime(self, _: wire.Prime, reply: Reply) -> None:
        # A shell that drew from a pinned seed would change what later commands draw.
        if self._real.has_run_a_command or self._real.handles or self._episode.is_pinned or self._link.quiet:
            reply(DONE)
        else:
            self._rehearse(brief_script(self._real.identity.env), reply)

    def _rehearse(self, script: Script, reply: Reply) -> None:
        """Other requests wait meanwhile, so none of them sees the stand-in."""
        self._real.processes.cgroups.keep_a_spare()
        with suppress(Refused):
            self._user(None)
        Rehearsal(self._loop, self._serve, partial(self._end_warm_up, reply)).begin(script)
        self._sandbox = self._stand_in
        self._link.paused = True

    def _end_warm_up(self, reply: Reply) -> None:
        self._stand_in.processes.forget_ended()
        self._sandbox = self._real
        self._link.paused = False
        reply(DONE)

    def _measure(self, _: wire.Measure, __: Reply) -> wire.Usage:
        return replace(self._machine.usage(), is_pinned=self._episode.is_pinned)

    def _settle(self, _: wire.Settle, __: Reply) -> wire.Done:
        self._idleness.settle()
        return DONE

    def _check_idle(self, _: wire.CheckIdle, __: Reply) -> wire.Done:
        self._idleness.check()
        return DONE

    def _close(self, request: wire.Close, _: Reply) -> wire.Done:
        if handle := self._sandbox.handles.pop(request.handle):
            if request.offset is not None and isinstance(handle, Follower):
                handle.confirm(request.offset)
            handle.close()
        return DONE

    # Processes

    def _start(self, request: wire.Start, _: Reply) -> wire.Following:
        self._sandbox.handles.check_free(request.handle)
        self._sandbox.has_run_a_command = True
        process = self._sandbox.processes.start(request, self._user(request.user), self._sandbox.identity)
        return self._add_follower(request.handle, process, 0)

    def _follow(self, request: wire.Follow, _: Reply) -> wire.Following:
        self._sandbox.handles.check_free(request.handle)
        process = self._sandbox.processes.find(request.process, or_ended=True)
        offset = process.sent() if request.offset is None else request.offset
        if not 0 <= offset <= process.log.end:
            raise Refused("invalid_argument", f"offset {offset} is outside the {process.log.end} bytes of output")
        return self._add_follower(request.handle, process, offset)

    def _add_follower(self, handle: wire.Handle, process: Process, offset: int) -> wire.Following:
        self._sandbox.handles.add(handle, Follower(process, offset))
        return wire.Following(process.pid, offset)

    def _read_output(self, request: wire.ReadOutput, reply: Reply) -> None:
        self._sandbox.handles.get(request.handle, Follower).read_output(reply)

    def _list_processes(self, _: wire.ListProcesses, __: Reply) -> wire.Processes:
        return wire.Processes(self._sandbox.processes.running())

    def _input(self, request: wire.Input, reply: Reply) -> None:
        self._sandbox.processes.find(request.process).feed(request.data, request.terminal, reply)

    def _close_input(self, request: wire.CloseInput, _: Reply) -> wire.Done:
        self._sandbox.processes.find(request.process).close_input()
        return DONE

    def _signal(self, request: wire.Signal, _: Reply) -> wire.Done:
        self._sandbox.processes.find(request.process).signal(request.number)
        return DONE

    def _resize(self, request: wire.Resize, _: Reply) -> wire.Done:
        self._sandbox.processes.find(request.process).resize(request.terminal)
        return DONE

    # Files and ports

    def _stat(self, request: wire.Stat, _: Reply) -> wire.Entry:
        try:
            return self._describe(self._user(request.user).resolve(request.path))
        except NotADirectoryError as error:
            raise Refused("not_found", f"{error.filename}: a parent is not a directory") from None

    def _make_dir(self, request: wire.MakeDir, _: Reply) -> wire.Entry:
        user = self._user(request.user)
        files.make_directory(path := user.resolve(request.path), user)
        return self._describe(path)

    def _move(self, request: wire.Move, _: Reply) -> wire.Entry:
        user = self._user(request.user)
        files.move(user.resolve(request.path), destination := user.resolve(request.destination), user)
        return self._describe(destination)

    def _remove(self, request: wire.Remove, reply: Reply) -> None:
        if not request.path:  # It would mean the user's home.
            raise Refused("invalid_argument", "the path to remove is empty")
        self._loop.start(files.remove(self._user(request.user).resolve(request.path), reply))

    def _open_dir(self, request: wire.OpenDir, _: Reply) -> wire.Done:
        self._sandbox.handles.check_free(request.handle)
        path = self._user(request.user).resolve(request.path)
        self._sandbox.handles.add(
            request.handle, files.Listing(self._loop, path, request.depth, self._users.accounts())
        )
        return DONE

    def _open_read(self, request: wire.OpenRead, _: Reply) -> wire.Entry:
        self._sandbox.handles.check_free(request.handle)
        path = self._user(request.user).resolve(request.path)
        self._sandbox.handles.add(request.handle, file := files.File(path, os.O_RDONLY))
        return file.with_size(self._describe(path))

    def _open_write(self, request: wire.OpenWrite, _: Reply) -> wire.Entry:
        self._sandbox.handles.check_free(request.handle)
        user = self._user(request.user)
        self._sandbox.handles.add(
            request.handle, files.create(path := user.resolve(request.path), user, request.metadata)
        )
        return self._describe(path)

    def _open_survey(self, request: wire.OpenSurvey, _: Reply) -> wire.Done:
        self._sandbox.handles.check_free(request.handle)
        self._sandbox.handles.add(request.handle, Survey(request.path))
        return DONE

    def _seek(self, request: wire.Seek, _: Reply) -> wire.Done:
        self._sandbox.handles.get(request.handle, files.File).seek(request.offset)
        return DONE

    def _read(self, request: wire.Read, reply: Reply) -> None:
        if request.size < 1:
            raise Refused("invalid_argument", f"cannot read {request.size} bytes")
        self._sandbox.handles.get(request.handle, Handle).read(min(request.size, wire.CHUNK_BYTES_MAX), reply)

    def _write(self, request: wire.Write, reply: Reply) -> None:
        self._sandbox.handles.get(request.handle, Handle).write(request.data, reply)

    def _watch(self, request: wire.Watch, reply: Reply) -> None:
        self._sandbox.handles.check_free(request.handle)
        path = self._user(request.user).resolve(request.path)
        self._sandbox.handles.add(request.handle, Watcher(self._loop, self._users, path, request, reply))

    def _read_events(self, request: wire.ReadEvents, reply: Reply) -> None:
        self._sandbox.handles.get(request.handle, Watcher).read_events(request.wait, reply)

    def _dial(self, request: wire.Dial, reply: Reply) -> None:
        self._sandbox.handles.check_free(request.handle)
        self._sandbox.handles.add(request.handle, Connection(self._loop, request.port, reply))


_HANDLERS: dict[type, Callable[[Agent, Any, Reply], wire.Answer | None]] = {
    wire.Hello: Agent._hello,
    wire.Quiesce: Agent._quiesce,
    wire.Wake: Agent._wake,
    wire.WarmUp: Agent._warm_up,
    wire.Prime: Agent._prime,
    wire.Measure: Agent._measure,
    wire.Settle: Agent._settle,
    wire.CheckIdle: Agent._check_idle,
    wire.Close: Agent._close,
    wire.Start: Agent._start,
    wire.Follow: Agent._follow,
    wire.ReadOutput: Agent._read_output,
    wire.ListProcesses: Agent._list_processes,
    wire.Input: Agent._input,
    wire.CloseInput: Agent._close_input,
    wire.Signal: Agent._signal,
    wire.Resize: Agent._resize,
    wire.Stat: Agent._stat,
    wire.MakeDir: Agent._make_dir,
    wire.Move: Agent._move,
    wire.Remove: Agent._remove,
    wire.OpenDir: Agent._open_dir,
    wire.OpenRead: Agent._open_read,
    wire.OpenWrite: Agent._open_write,
    wire.OpenSurvey: Agent._open_survey,
    wire.Seek: Agent._seek,
    wire.Read: Agent._read,
    wire.Write: Agent._write,
    wire.Watch: Agent._watch,
    wire.ReadEvents: Agent._read_events,
    wire.Dial: Agent._dial,
}
