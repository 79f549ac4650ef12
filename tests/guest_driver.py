"""Blocking calls to a real guest's agent. The VM lives in a thread of its own, so that many tests can share it."""

from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import anyio.from_thread
import trio

from agentenv.guest import wire
from agentenv.vmm import qemu
from tests.bare_vm import IDENTITY, bare_vm

ANSWER_SECONDS_MAX = 60


class Result(NamedTuple):
    stdout: bytes
    stderr: bytes
    pty: bytes
    exit: wire.Exit


class Guest:
    def __init__(self, portal, vm):
        self._portal = portal
        self.vm = vm

    def ask(self, request, expected=wire.Done):
        return self._portal.call(self.vm.channel.ask, request, expected)

    def wait(self, pending, seconds=ANSWER_SECONDS_MAX):
        async def answer():
            with trio.fail_after(seconds):
                return await pending.answer()

        return self._portal.call(answer)

    def call(self, request, expected=wire.Done):
        return self.wait(self.ask(request, expected))

    def open(self, kind, *fields, expected=wire.Done, **named):
        handle = self.vm.channel.new_handle()
        return handle, self.call(kind(handle, *fields, **named), expected)

    def start(self, text, *, user=None, env=None, cwd=None, tag=None, **options):
        """Return the handle and the pid."""
        command = wire.Command("/bin/bash", ["-l", "-c", text], env or {}, cwd, tag)
        handle, following = self.open(wire.Start, command, user, expected=wire.Following, **options)
        return handle, following.pid

    def next_output(self, handle):
        return self.call(wire.ReadOutput(handle), wire.Output)

    def finish(self, handle):
        chunks = []
        while True:
            output = self.next_output(handle)
            chunks += output.chunks
            if output.exit:
                self.call(wire.Close(handle))
                streams = (b"".join(data for name, data in chunks if name == stream) for stream in Result._fields[:3])
                return Result(*streams, output.exit)

    def run(self, text, **options):
        return self.finish(self.start(text, **options)[0])

    def shell(self, text, **options):
        """The output of a command that must succeed without complaint."""
        result = self.run(text, **options)
        assert (result.exit, result.stderr) == (wire.Exit(0), b"")
        return result.stdout.decode().strip()

    def quiesce(self, **options):
        self.wait(self._portal.call(partial(self.vm.channel.quiesce, **options)))

    def wake(self, identity=IDENTITY):
        self.wait(self._portal.call(self.vm.channel.wake, identity))

    def capture(self, directory):
        self._portal.call(self.vm.capture, directory)

    def reconnect(self, *, last_bytes=b"", away_seconds=0.0):
        """Be a host that dies, perhaps in the middle of a frame, and then the one that adopts its guest."""

        async def replace_channel():
            vm = self.vm
            await vm.channel._socket.send(last_bytes)
            pid = vm.vmm.process.pid
            vm.vmm.close("the host died")
            await trio.sleep(away_seconds)
            vm.vmm = qemu.Qemu(pid, vm.directory / "sockets")
            vm.channel = vm.vmm.channel
            await vm.vmm.attach()
            return vm.channel.greet(after_cut=True)

        welcome = self._portal.call(replace_channel)
        self._portal.start_task_soon(self.vm.channel.run)
        self.wait(welcome)


@contextmanager
def running_guest(captured=None):
    with (
        anyio.from_thread.start_blocking_portal("trio") as portal,
        portal.wrap_async_context_manager(bare_vm(captured)) as vm,
    ):
        yield Guest(portal, vm)
