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
from pathlib import Path
from typing import assert_never

import msgspec

from agentenv import errors
from agentenv.storage import fetching, files, keeper, protocol
from agentenv.storage.devices import Device, Devices
from agentenv.storage.fuse import FuseTransport
from agentenv.storage.parking import Parking
from agentenv.storage.stacks import Stacks
from agentenv.storage.trace import Recording

log = logging.getLogger(__name__)


class Control:
    """Carries out the server's requests."""

    def __init__(self, devices: Devices, parking: Parking, keeper: int, root: int) -> None:
        self._parking = parking
        self._devices = devices
        self._keeper = keeper
        self._root = root
        self._decoder = msgspec.json.Decoder(protocol.Request)

    def answer(self, line: bytes) -> bytes:
        try:
            with files.reporting_full_disk("a device's files"):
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
                if removed := devices.remove(request.device):
                    self._parking.abandon(removed.node)
                return protocol.Removed(self._locate(removed).path if removed and not removed.record.writable else None)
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

    def _locate(self, device: Device) -> protocol.Location:
        holder = self._processes().keeper or os.getpid()
        return protocol.Location(f"/proc/{holder}/fd/{self._root}/{device.node}", device.record.writable)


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


def serve(
    fuse: int, transport: FuseTransport, parking: Parking, listener: socket.socket, control: Control, parent: int
) -> None:
    """Returns if the keeper, whose pidfd is `parent`, ends."""
    listener.setblocking(False)
    poller = select.epoll()
    for fd in (fuse, parking.fileno(), listener.fileno(), parent):
        poller.register(fd, select.EPOLLIN)
    connections: dict[int, Connection] = {}
    while True:
        if parking.unsent:
            parking.send_due_at_intervals()
        for fd, events in poller.poll(fetching.RETRY_SECONDS_MIN if parking.unsent else None):
            if fd == fuse:
                transport.serve()
            elif fd == parking.fileno():
                parking.receive()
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
        jobs, parking = queue.SimpleQueue[Callable[[], object]](), Parking()
        threading.Thread(target=do_slow_work, args=(jobs,), daemon=True).start()
        devices = Devices(protocol.devices_directory(home), Stacks(home / "layers", jobs.put, parking.note_gap))
        control = Control(devices, parking, keeper_pid, root)
        serve(fuse, FuseTransport(fuse, devices, parking), parking, control_socket, control, parent)
    log.error("the keeper has been killed; taking its place")
    os.execv(sys.executable, [sys.executable, "-m", keeper.__name__, str(home), *sys.argv[3:]])


if __name__ == "__main__":
    main()
