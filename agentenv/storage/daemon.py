"""The storage daemon: one loop that serves devices and the control socket. The keeper starts it; only a signal ends it.

Usage: python -m agentenv.storage.daemon HOME KEEPER_PID FUSE_FD ROOT_FD LISTENER_FD FETCHER_LISTENER_FD
"""

import contextlib
import logging
import os
import queue
import select
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import assert_never

import msgspec

from agentenv import errors, full_disk
from agentenv.storage import fetching, keeper, protocol
from agentenv.storage.batch import Batch, BatchingStacks
from agentenv.storage.devices import Device, Devices
from agentenv.storage.fuse import FuseTransport
from agentenv.storage.parking import Parking
from agentenv.storage.trace import Recording
from agentenv.storage.ublk import UblkTransport
from agentenv.storage.ublk_disks import Disks
from agentenv.storage.ublk_host import Host

log = logging.getLogger(__name__)


class Ublk:
    """That transport, which starts when a device first needs it. Until then the loop waits in its poller."""

    def __init__(self, host: Host, devices: Devices, parking: Parking, batch: Batch, poller: select.epoll) -> None:
        self._start = partial(
            Disks, host, devices, partial(UblkTransport, parking, devices.waiting_writes, batch, poller)
        )
        self._poller = poller
        self.disks: Disks | None = None
        if host.directory.exists():
            try:
                self.started()
            except OSError:
                log.exception("the ublk devices cannot be recovered")

    def started(self) -> Disks:
        if not self.disks:
            self.disks = self._start()
            self._poller.register(self.disks, select.EPOLLIN)
        return self.disks

    def poll(self, seconds: float | None) -> list[tuple[int, int]]:
        return (self.disks.transport if self.disks else self._poller).poll(seconds)


class Control:
    """Carries out the server's requests."""

    def __init__(self, devices: Devices, parking: Parking, ublk: Ublk, keeper: int, root: int) -> None:
        self._ublk = ublk
        self._parking = parking
        self._devices = devices
        self._keeper = keeper
        self._root = root
        self._decoder = msgspec.json.Decoder(protocol.Request)

    def answer(self, line: bytes) -> bytes:
        try:
            with full_disk.reporting("a device's files"):
                return protocol.encode(protocol.Reply(self._carry_out(self._decode(line))))
        except errors.AgentEnvError as error:
            failure = protocol.Failure.of(error)
        except Exception as error:  # A crash would stall every guest, and the client would only ask again.
            log.exception("a request failed")
            failure = protocol.Failure(errors.AgentEnvError.__name__, f"the storage daemon failed: {error!r}")
        return protocol.encode(protocol.Reply[None](failure=failure))

    def _decode(self, line: bytes) -> protocol.Request:
        try:
            version = msgspec.json.decode(line, type=protocol.Message).version
            if version != protocol.VERSION:
                raise errors.Conflict(
                    f"the storage daemon speaks version {protocol.VERSION}, not {version}; restart it"
                )
            request: protocol.Request = self._decoder.decode(line)
        except msgspec.DecodeError as error:
            raise errors.Invalid(f"bad storage request: {error}") from None
        return request

    def _carry_out(self, request: protocol.Request) -> object:
        devices = self._devices
        match request:
            case protocol.Create():
                devices.create(request)
            case protocol.Locate():
                return self._locate(devices.get(request.device))
            case protocol.Rebase():
                devices.get(request.device).rebase(request.layers)
            case protocol.Seal():
                device = devices.get(request.device)
                device.seal(request.layer)
                return device.record.layers
            case protocol.Remove():
                return self._remove(request.device)
            case protocol.StartTrace():
                device = devices.get(request.device)
                device.recording = device.recording or Recording()
            case protocol.EndTrace():
                device = devices.get(request.device)
                recording, device.recording = device.recording, None
                return recording.trace() if recording else ()
            case protocol.ListDevices():
                return {name: device.record.layers for name, device in devices.by_name.items()}
            case protocol.Identify():
                return self._processes()
            case _:
                assert_never(request)
        return None

    def _processes(self) -> protocol.Processes:
        return protocol.Processes(os.getpid(), self._keeper if os.getppid() == self._keeper else None)

    def _locate(self, device: Device) -> protocol.Location | None:
        if device.record.transport == "fuse":
            return protocol.Location(self._fuse_path(device), device.record.writable)
        path = self._ublk.started().locate(device)
        return protocol.Location(str(path), device.record.writable) if path else None

    def _remove(self, name: str) -> protocol.Removed:
        if not (device := self._devices.remove(name)):
            return protocol.Removed(None)
        self._parking.abandon(device.node)
        if self._ublk.disks:
            self._ublk.disks.withdraw(device)
        is_cached = device.record.transport == "fuse" and not device.record.writable
        return protocol.Removed(self._fuse_path(device) if is_cached else None)

    def _fuse_path(self, device: Device) -> str:
        return f"/proc/{self._processes().keeper or os.getpid()}/fd/{self._root}/{device.node}"


class Connection:
    """One request and its reply, moved without ever blocking."""

    def __init__(self, peer: socket.socket) -> None:
        peer.setblocking(False)
        self.peer = peer
        self._request = b""
        self._reply: bytes | None = None

    def advance(self, control: Control) -> int:
        """Do what can be done now. Return the events to wait for, or 0 when it is over."""
        try:
            if self._reply is None:
                received = self.peer.recv(1 << 16)
                self._request += received
                if not received or len(self._request) > protocol.REQUEST_BYTES_MAX:
                    return 0
                if not received.endswith(b"\n"):
                    return select.EPOLLIN
                self._reply = control.answer(self._request)
            self._reply = self._reply[self.peer.send(self._reply) :]
        except OSError:
            return 0
        return select.EPOLLOUT if self._reply else 0


def serve(home: Path, keeper_pid: int, parent: int, fuse: int, root: int, listener: socket.socket) -> None:
    """Returns if the keeper, whose pidfd is `parent`, ends."""
    jobs, parking, poller = queue.SimpleQueue[Callable[[], object]](), Parking(), select.epoll()
    threading.Thread(target=do_slow_work, args=(jobs,), daemon=True).start()
    stacks = BatchingStacks(home / "layers", jobs.put, parking.note_gap, batch := Batch())
    devices = Devices(protocol.devices_directory(home), stacks)
    transport, ublk = FuseTransport(fuse, devices, parking), Ublk(Host(home), devices, parking, batch, poller)
    control = Control(devices, parking, ublk, keeper_pid, root)
    listener.setblocking(False)
    for fd in (fuse, parking.fileno(), listener.fileno(), parent):
        poller.register(fd, select.EPOLLIN)
    connections: dict[int, Connection] = {}
    while True:
        if parking.unsent:
            parking.send_due_at_intervals()
        if devices.waiting_writes:
            devices.waiting_writes.retry_at_intervals()
        for fd, events in ublk.poll(fetching.RETRY_SECONDS_MIN if parking.unsent or devices.waiting_writes else None):
            if fd == fuse:
                transport.serve()
            elif fd == parking.fileno():
                parking.receive()
            elif ublk.disks and fd == ublk.disks.fileno():
                ublk.disks.advance()
            elif fd == parent:
                return
            elif fd == listener.fileno():
                with contextlib.suppress(OSError):
                    peer, _ = listener.accept()
                    connections[peer.fileno()] = Connection(peer)
                    poller.register(peer, select.EPOLLIN)
            # A request whose client has hung up is dropped: it might undo what that client asked for next.
            elif not events & select.EPOLLHUP and (wanted := connections[fd].advance(control)):
                poller.modify(fd, wanted)
            else:
                poller.unregister(fd)
                connections.pop(fd).peer.close()


def do_slow_work(jobs: queue.SimpleQueue[Callable[[], object]]) -> None:
    """Punching holes is slow, and so is the last close of a deleted file. This thread waits without the GIL."""
    while True:
        with contextlib.suppress(OSError):
            jobs.get()()


def main() -> None:
    logging.basicConfig(format="%(asctime)s storage daemon: %(message)s")
    home = Path(sys.argv[1])
    keeper_pid, fuse, root, listener, _ = map(int, sys.argv[2:])
    control_socket = socket.socket(fileno=listener)
    if (parent := keeper.watch(keeper_pid)) is not None:
        # In a thread that `exec` ends: the kernel hands on a ublk device only when the thread that served it has.
        serving = ThreadPoolExecutor(1).submit(serve, home, keeper_pid, parent, fuse, root, control_socket)
        if error := serving.exception():
            log.error("the loop has failed", exc_info=error)
            os._exit(1)  # Without waiting for threads that wait for the loop.
    log.error("the keeper has been killed; taking its place")
    os.execv(sys.executable, [sys.executable, "-m", keeper.__name__, str(home), *sys.argv[3:]])


if __name__ == "__main__":
    main()
