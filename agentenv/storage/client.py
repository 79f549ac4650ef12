"""The server's handle on the storage daemon."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import trio

from agentenv import errors
from agentenv.files import closing_fd, write_durably
from agentenv.storage import cache, fetching, protocol, remote
from agentenv.storage.settings import Login, Sources
from agentenv.tasks import end_of_process, in_thread, within

REQUEST_SECONDS_MAX = 20
START_SECONDS_MAX = 120  # On a host that is busy booting, just importing numpy can be slow.
RETRY_SECONDS = 0.01

Result = TypeVar("Result")

_IMPORT_ROOT = Path(__file__).parents[2]


@contextlib.asynccontextmanager
async def open_storage(home: Path, transport: protocol.TransportName = "fuse") -> AsyncIterator["Storage"]:
    """Adopt the home's keeper and daemon, or start them. They and their devices outlive this scope."""
    storage = Storage(home, transport)
    await storage.daemon_pid()
    yield storage


class Storage:
    """Any number of tasks may call this at once.

    A request is repeated across restarts of the daemon, and raises Unavailable after REQUEST_SECONDS_MAX. One that
    is cancelled has happened wholly or not at all, and never takes effect after a later one.
    """

    def __init__(self, home: Path, transport: protocol.TransportName = "fuse") -> None:
        self.transport = transport  # Of new devices. Each keeps the one that it was made with.
        self._home = home.absolute()
        self._starting = trio.Lock()
        self._writing = trio.Lock()
        self._stopped = False
        self._has_answered = False

    async def configure(self, sources: Sources) -> None:
        """Say how to reach remote layers, and how much of them to cache. It holds until the next call."""
        await self._leave_for_fetcher(fetching.sources_path(self._home), sources)
        await self.shrink_cache(start_fetcher=sources.oss is not None)  # Before a guest waits for that.

    async def shrink_cache(self, *, start_fetcher: bool = False) -> None:
        """Bring the block cache within its bounds now, and not only when it next stores something."""
        if start_fetcher or cache.directory_of(self._home).exists():
            await in_thread(fetching.ask, self._home, fetching.Prefetch((), ()))

    async def set_login(self, name: str, login: Login | None) -> None:
        """Set or forget the credentials for blobs whose place names this login."""
        await self._leave_for_fetcher(fetching.login_path(self._home, name), login)

    async def create(
        self,
        device: str,
        size_bytes: int,
        layers: Sequence[str],
        *,
        writable: bool,
        upper_bytes_max: int | None = None,
        as_file: bool = False,
    ) -> None:
        """Make a device on `layers`, bottom first, unless it exists. With no layers it reads as zeros.

        `as_file` is for a user that cannot take a block device.
        """
        transport = "fuse" if as_file else self.transport
        await self._ask(
            protocol.Create(device, size_bytes, tuple(layers), writable, upper_bytes_max, transport), object
        )

    async def open(self, device: str) -> int:
        """A new descriptor of the device, which the caller closes. Closing does not wait for I/O; all other uses do.

        Whoever reopens a writable one without O_DIRECT must sync it before a seal.
        """
        with within(START_SECONDS_MAX, lambda: errors.Unavailable(f"storage device {device} did not start")):
            while not (location := await self._ask(protocol.Locate(device), object)):  # noqa: ASYNC110
                await trio.sleep(RETRY_SECONDS / 2)
        path, writable = msgspec.structs.astuple(msgspec.convert(location, protocol.Location))
        try:
            return await trio.to_thread.run_sync(os.open, path, os.O_RDWR | os.O_DIRECT if writable else os.O_RDONLY)
        except OSError as error:
            raise errors.Unavailable(f"cannot open storage device {device}: {error.strerror}") from error

    async def rebase(self, device: str, layers: Sequence[str]) -> None:
        """Replace a writable device's lower layers, keeping its upper."""
        await self._ask(protocol.Rebase(device, tuple(layers)), object)

    async def seal(self, device: str, layer: str) -> tuple[str, ...]:
        """Make the upper a layer of this name, unless it is empty. Return the device's lower layers."""
        return await self._ask(protocol.Seal(device, layer), tuple[str, ...])

    async def remove(self, device: str) -> None:
        """Delete the device and its upper, if it exists. Descriptors that are still open give errors."""
        removed = await self._ask(protocol.Remove(device), protocol.Removed)
        if removed.cached_at:
            # Finding the name gone makes the kernel free the device's cached pages.
            await trio.to_thread.run_sync(os.path.exists, removed.cached_at, abandon_on_cancel=True)

    async def start_trace(self, device: str) -> None:
        """Record what is read of a device. Pages that the kernel has cached of a read-only one are not seen."""
        await self._ask(protocol.StartTrace(device), object)

    async def end_trace(self, device: str) -> protocol.Trace:
        """What has been read since `start_trace`. Nothing, if the daemon has restarted."""
        return await self._ask(protocol.EndTrace(device), tuple[tuple[int, int], ...])

    async def prefetch(self, layers: Sequence[str], trace: protocol.Trace) -> None:
        """Start to cache what a trace needs of a stack's remote layers, up to half of the cache."""
        await in_thread(remote.prefetch, [self._home / "layers" / layer for layer in layers], trace)

    async def devices(self) -> dict[str, tuple[str, ...]]:
        """Each device's lower layers."""
        return await self._ask(protocol.ListDevices(), dict[str, tuple[str, ...]])

    async def daemon_pid(self) -> int:
        return (await self._ask(protocol.Identify(), protocol.Processes)).daemon

    async def stop(self) -> None:
        """End the keeper and its processes, and wait for that. Devices stay on disk, but open descriptors die."""
        if self._stopped:
            return
        processes = await self._ask(protocol.Identify(), protocol.Processes)
        self._stopped = True
        pid = processes.keeper or processes.daemon
        with contextlib.suppress(ProcessLookupError), closing_fd(os.pidfd_open(pid)) as pidfd:
            signal.pidfd_send_signal(pidfd, signal.SIGTERM)  # The keeper ends the others first.
            await end_of_process(pidfd)

    async def _leave_for_fetcher(self, path: Path, content: Sources | Login | None) -> None:
        """In a file that only root can read, so that it outlasts every process."""

        def write() -> None:
            if content is None:
                path.unlink(missing_ok=True)
            elif not path.exists() or path.read_bytes() != msgspec.json.encode(content):  # A start needs no space.
                write_durably(path, msgspec.json.encode(content))

        async with self._writing:
            await in_thread(write)

    async def _ask(self, request: protocol.Request, result: type[Result]) -> Result:
        cause = "it did not answer"
        seconds = REQUEST_SECONDS_MAX if self._has_answered else START_SECONDS_MAX
        with trio.move_on_after(seconds):
            while not self._stopped:
                try:
                    reply = await self._exchange(protocol.encode(request))
                    self._has_answered = True
                    return _result_of(reply, result)
                except (FileNotFoundError, ConnectionRefusedError):
                    await self._start()
                except (ConnectionError, BlockingIOError) as error:
                    cause = str(error)
                await trio.sleep(RETRY_SECONDS)
            raise errors.Unavailable("the storage daemon has been stopped")
        log = protocol.devices_directory(self._home) / "daemon.log"
        raise errors.Unavailable(f"the storage daemon is unavailable after {seconds} s: {cause}; see {log}")

    async def _exchange(self, request: bytes) -> bytes:
        with trio.socket.socket(trio.socket.AF_UNIX) as connection:
            with protocol.socket_address(self._home) as address:
                await connection.connect(address)
            while request:
                request = request[await connection.send(request) :]
            reply = b""
            while not reply.endswith(b"\n"):
                if not (received := await connection.recv(1 << 16)):
                    raise ConnectionError("it hung up")
                reply += received
            return reply

    async def _start(self) -> None:
        try:
            self._starting.acquire_nowait()
        except trio.WouldBlock:
            return  # Another task is at it.
        try:
            command = [sys.executable, "-m", "agentenv.storage.keeper", str(self._home)]
            ended = await trio.run_process(
                command, stdout=subprocess.DEVNULL, capture_stderr=True, check=False, cwd=_IMPORT_ROOT
            )
        finally:
            self._starting.release()
        if ended.returncode:
            raise errors.Unavailable(
                f"the storage daemon cannot start: {ended.stderr.decode(errors='replace').strip()}"
            )


def _result_of(line: bytes, result: type[Result]) -> Result:
    reply: protocol.Reply[Any] = msgspec.json.decode(line, type=protocol.Reply)
    if reply.failure:
        raise reply.failure.as_error()
    return msgspec.convert(reply.result, result)
