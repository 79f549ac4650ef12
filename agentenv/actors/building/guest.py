"""A build's actions, carried out in a guest."""

import posixpath
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import IO

import trio

from agentenv.actors.building.build_log import BuildLog, Lines
from agentenv.actors.building.uploads import Uploads
from agentenv.errors import AgentEnvError, Invalid, TooLarge
from agentenv.guest import wire
from agentenv.guest.failures import Refused
from agentenv.guest.users import Accounts, User
from agentenv.images import build_scripts, steps
from agentenv.images.build_archives import Archive, Placement, Source, has_wildcard
from agentenv.images.build_settings import BuildConfig
from agentenv.tasks import in_thread
from agentenv.vmm import commands
from agentenv.vmm.channel import Channel, GuestError

READY_RETRY_SECONDS = (0.2, 2.0)  # At first, and at most.
MATCHES_BYTES_MAX = 512 * 1024
_ROOT = "0:0"

Writer = Callable[[bytes], Awaitable[None]]


class BuildGuest:
    def __init__(self, channel: Channel, log: BuildLog, config: BuildConfig) -> None:
        self._channel, self._log, self._config = channel, log, config

    async def prepare(self, action: steps.Prepare) -> None:
        await self._shell(build_scripts.END_OTHER_PROCESSES)
        if action.workdir:
            await self.make_directory(action.workdir, _ROOT)

    async def add_user(self, action: steps.AddUser) -> None:
        await self._shell(build_scripts.ADD_USER, action.name, "sudo" if action.sudo else "")

    async def make_directory(self, path: str, owner: str) -> None:
        if not await self._is_directory(path):
            await self._channel.call(wire.MakeDir(path, owner), wire.Entry)

    async def run(self, action: steps.Run) -> None:
        if action.script is not None:
            await self._shell('cat > "$1"; chmod 755 "$1"', action.argv[0], stdin=iter([action.script.encode()]))
        output = Lines(self._log)
        _check("the command", await self._command(action, output), output)
        await self._shell(build_scripts.END_OTHER_PROCESSES)
        if action.script is not None:
            await self._channel.call(wire.Remove(action.argv[0], _ROOT), wire.Done)

    async def copy(self, action: steps.Copy, archive: Archive, sources: list[Source]) -> None:
        path, owner = await self._target(action)
        keep_owners = isinstance(action.origin, steps.FromStage | steps.Image)
        placement = Placement(owner=owner, keep_owners=keep_owners, mode=action.mode)
        unpacks = isinstance(action.origin, steps.Uploaded) and action.origin.unpack
        nested = {each: inner for each in sources if unpacks and (inner := await in_thread(archive.nested, each))}
        exists = await self._is_directory(path)
        into_directory = exists or nested or len(sources) != 1 or action.destination.endswith("/")
        if not (into_directory or archive.is_directory(sources[0])):
            path, name = posixpath.split(path)
            placement = placement._replace(rename=name)
        placement = placement._replace(directory=path)
        await self.make_directory(path, _spelled(owner))
        for inner in nested.values():
            await self._unpack(path, inner.stream([Source("", "")], placement._replace(keep_owners=True)))
        if plain := [each for each in sources if each not in nested]:
            await self._unpack(path, archive.stream(plain, placement._replace(new_directory=not exists)))

    async def download(self, action: steps.Copy, origin: steps.Download) -> None:
        path, owner = await self._target(action)
        if action.destination.endswith("/") or await self._is_directory(path):
            if not action.sources[0]:
                raise Invalid("the URL does not end in a file name, so the destination must be one")
            path = posixpath.join(path, action.sources[0])
        await self.make_directory(posixpath.dirname(path), _spelled(owner))
        await self._shell(build_scripts.DOWNLOAD, origin.url, path, origin.sha256)
        mode = 0o600 if action.mode is None else action.mode
        await self._shell('chown "$2" "$1" && chmod "$3" "$1"', path, _spelled(owner), f"{mode:o}")

    async def pack(self, patterns: tuple[str, ...], uploads: Uploads, file: IO[bytes]) -> list[Source]:
        """Write what the patterns match to a file, as a tar archive."""
        listing = bytearray()

        async def collect(data: bytes) -> None:
            listing.extend(data)
            if len(listing) > MATCHES_BYTES_MAX:
                raise TooLarge("the wildcards match too many files; copy their directory instead")

        patterns = tuple(steps.under("/", pattern).rstrip("/") or "/" for pattern in patterns)
        await self._shell(build_scripts.FIND_SOURCES, *patterns, stdout=collect)
        words = listing.decode(errors="replace").split("\0")
        for pattern in patterns:
            if pattern not in words[::3] and not has_wildcard(pattern):
                raise Invalid(f"{pattern} does not exist in the stage or image that is copied from")
        pairs = zip(words[1::3], words[2::3], strict=False)
        sources = [Source(real.lstrip("/"), posixpath.basename(match)) for match, real in pairs]
        if sources:
            paths = dict.fromkeys(each.path or "." for each in sources)
            await self._shell(build_scripts.PACK, *paths, stdout=lambda data: in_thread(uploads.append, file, data))
        return sources

    async def finish(self, action: steps.Finish) -> None:
        """Leave the guest as its sandboxes are to find it."""
        try:
            async with trio.open_nursery() as nursery:
                start_ended = trio.Event()
                if action.start:
                    await nursery.start(self._start, action.start, start_ended)
                if action.ready:
                    await self._wait_until_ready(action.ready)
                elif action.start:
                    with trio.move_on_after(self._config.start_wait_secs):
                        await start_ended.wait()
                await self._shell("sync")  # So that the disk can also be booted alone.
                nursery.cancel_scope.cancel()
        except* AgentEnvError as failures:  # Both commands fail at once if the VM stops.
            raise failures.exceptions[0] from None
        await self._channel.call(wire.WarmUp(), wire.Done)

    async def free_mib(self) -> int:
        usage = await self._channel.call(wire.Measure(), wire.Usage)
        return (usage.disk_total - usage.disk_used) >> 20

    async def _start(self, action: steps.Run, ended: trio.Event, *, task_status: trio.TaskStatus[None]) -> None:
        self._log.say(f"Running the start command: {action.argv[-1]}")
        output = Lines(self._log)
        ending = await commands.run(self._channel, _command(action), action.user, output, task_status=task_status)
        output.flush()
        _check("the start command", ending, output)
        ended.set()

    async def _wait_until_ready(self, action: steps.Run) -> None:
        self._log.say(f"Waiting for the ready command: {action.argv[-1]}")
        (pause, pause_max), last = READY_RETRY_SECONDS, "it never ended"
        with trio.move_on_after(self._config.ready_timeout_secs):
            while code := (await self._command(action, output := commands.Tail())).code:
                if last != (last := f"its last exit code was {code}: {output}"):
                    self._log.output(f"Not ready; {last}".encode())
                await trio.sleep(pause)
                pause = min(2 * pause, pause_max)
            return
        raise Invalid(f"the ready command did not succeed within {self._config.ready_timeout_secs:g} s; {last}")

    async def _command(self, action: steps.Run, output: commands.Tail) -> wire.Exit:
        try:
            return await commands.run(self._channel, _command(action), action.user, output, wait_for_children=False)
        finally:
            if isinstance(output, Lines):
                output.flush()

    async def _unpack(self, directory: str, chunks: Iterator[bytes]) -> None:
        await self._shell('tar -x --numeric-owner -f - -C "$1"', directory, stdin=chunks)

    async def _shell(
        self, script: str, *arguments: str, stdin: Iterator[bytes] | None = None, stdout: Writer | None = None
    ) -> None:
        said = commands.Tail()

        async def sink(stream: wire.Stream, data: bytes) -> None:
            await (stdout(data) if stdout and stream == "stdout" else said(stream, data))

        command = wire.Command(build_scripts.BUSYBOX, ["sh", "-c", script, "sh", *arguments], {}, "/")
        ending = await commands.run(self._channel, command, _ROOT, sink, stdin=_Threaded(stdin) if stdin else None)
        if ending.code:
            raise Invalid(str(said) or f"the build's own tools ended with exit code {ending.code}")

    async def _is_directory(self, path: str) -> bool:
        try:
            return (await self._channel.call(wire.Stat(path, _ROOT), wire.Entry)).kind == "directory"
        except GuestError as error:
            if error.reason != "not_found":
                raise
            return False

    async def _target(self, action: steps.Copy) -> tuple[str, tuple[int, int] | None]:
        """The absolute destination, and the owner's numbers."""
        accounts = Accounts(await self._read("/etc/passwd"), await self._read("/etc/group"))
        path = action.destination.rstrip("/") or "/"
        if not path.startswith("/"):
            path = _find(accounts, action.user).resolve(path)
        if action.owner is None:
            return path, None
        owner = _find(accounts, f"{action.owner}:{action.owner}" if action.owner.isdigit() else action.owner)
        return path, (owner.uid, owner.gid)

    async def _read(self, path: str) -> str:
        with self._channel.handle() as handle:
            try:
                await self._channel.call(wire.OpenRead(handle, path, _ROOT), wire.Entry)
            except GuestError:
                return ""
            return (await self._channel.call(wire.Read(handle), wire.Data)).data.decode(errors="replace")


class _Threaded(AsyncIterator[bytes]):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks

    async def __anext__(self) -> bytes:
        if (chunk := await in_thread(lambda: next(self._chunks, None))) is None:
            raise StopAsyncIteration
        return chunk


def _command(action: steps.Run) -> wire.Command:
    return wire.Command(action.argv[0], list(action.argv[1:]), action.env, action.workdir)


def _check(what: str, ending: wire.Exit, output: commands.Tail) -> None:
    if ending.code:
        code = ending.code if ending.code > 0 else 128 - ending.code
        why = " after the sandbox ran out of memory" if ending.cause == "out_of_memory" else ""
        raise Invalid(f"{what} ended with exit code {code}{why}\n{output}".strip())


def _find(accounts: Accounts, who: str) -> User:
    try:
        return accounts.find(who)
    except Refused:
        raise Invalid(f"the image has no user or group {who!r}") from None


def _spelled(owner: tuple[int, int] | None) -> str:
    return f"{owner[0]}:{owner[1]}" if owner else _ROOT
