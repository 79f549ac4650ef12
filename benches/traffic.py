"""Sandbox traffic through a real server, beside the raw channel of a bare guest."""

import http.client
import os
import statistics
import threading
import time
import zlib
from collections import deque
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import anyio.from_thread
from e2b import Sandbox

from agentenv.guest import wire
from benches import host
from benches.targets import at_least, under
from tests.bare_vm import bare_vm
from tests.envd_client import STREAMING, Envd, bash, frame
from tests.running_server import running_server

COMMANDS = 200
BULK_MIB = 256
STREAMS = 500
MIB = os.urandom(1 << 20)
FILE = "/home/user/bulk"


class Client:
    """The standard library's client, which costs the shared cores least."""

    def __init__(self, server, sandbox):
        self.headers = Envd(server, sandbox).headers
        self.connection = http.client.HTTPConnection("127.0.0.1", server.port)

    def open(self, method, path, body=None, headers=None):
        self.connection.request(method, path, body, self.headers | (headers or {}))
        response = self.connection.getresponse()
        assert response.status == 200, response.read()
        return response

    def request(self, *arguments):
        response, tail = self.open(*arguments), b""
        while data := response.read1(1 << 20):
            tail = data[-200:]
        response.read()
        assert b'{"error"' not in tail, tail

    def run(self, text):
        self.request("POST", "/process.Process/Start", frame(bash(text)), STREAMING)

    def upload(self, pieces, encoding="identity"):
        headers = {"Content-Type": "application/octet-stream", "Content-Encoding": encoding}
        self.request("POST", f"/files?path={FILE}", pieces, headers)

    def download(self):
        self.request("GET", f"/files?path={FILE}")


async def raw_run(channel, text, ahead=1):
    with channel.handle() as handle:
        channel.ask(wire.Start(handle, wire.Command("/bin/bash", ["-c", text], {}), None), wire.Following)
        await pipeline(channel, wire.ReadOutput(handle), wire.Output, lambda answer: answer.exit, ahead)


async def raw_download(channel):
    with channel.handle() as handle:
        channel.ask(wire.OpenRead(handle, FILE, None), wire.Entry)
        await pipeline(channel, wire.Read(handle), wire.Data, lambda answer: not answer.data)


async def raw_upload(channel):
    with channel.handle() as handle:
        channel.ask(wire.OpenWrite(handle, FILE, None), wire.Entry)
        left = iter(range((BULK_MIB << 20) // wire.CHUNK_BYTES_MAX - 1, -1, -1))
        await pipeline(channel, wire.Write(handle, MIB[: wire.CHUNK_BYTES_MAX]), wire.Done, lambda _: not next(left))


async def pipeline(channel, request, expected, is_last, ahead=3):
    asked = deque(channel.ask(request, expected) for _ in range(ahead))
    while not is_last(await asked.popleft().answer()):
        asked.append(channel.ask(request, expected))


def seconds(job):
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def medians(rounds, *jobs):
    """The jobs take turns, so that a busy host slows them alike."""
    return map(statistics.median, zip(*([seconds(job) for job in jobs] for _ in range(rounds)), strict=True))


def latency(client, raw):
    times = medians(COMMANDS, partial(client.run, "true"), partial(raw, raw_run, "true"))
    return [each * 1000 for each in times]


def bulk(client, raw, rounds):
    """MiB/s through the server and on the raw channel, by case."""
    speeds = {}
    for name, jobs in {
        "upload": (lambda: client.upload([MIB] * BULK_MIB), partial(raw, raw_upload)),
        "download": (client.download, partial(raw, raw_download)),
        "stdout": (partial(client.run, f"cat {FILE}"), partial(raw, raw_run, f"cat {FILE}", 3)),
    }.items():
        speeds[f"{name} of {BULK_MIB} MiB, MiB/s"] = [BULK_MIB / each for each in medians(rounds, *jobs)]
    return speeds


def neighbour(server, client):
    """A command's milliseconds alone, and while another sandbox is busy."""
    command = partial(client.run, "true")
    with Sandbox.create(timeout=600) as busy, ExitStack() as stack:
        (alone,) = medians(COMMANDS, command)
        pid = busy.commands.run("sleep 600", background=True, timeout=0).pid
        for _ in range(STREAMS):
            follower = Client(server, busy)
            stack.enter_context(closing(follower.connection))
            stack.enter_context(
                follower.open("POST", "/process.Process/Connect", frame({"process": {"pid": pid}}), STREAMING)
            )
        uploading = threading.Thread(target=Client(server, busy).upload, args=[[MIB] * 2 * BULK_MIB])
        uploading.start()
        times = []
        while uploading.is_alive():
            times.append(seconds(command))
    return alone * 1000, statistics.median(times) * 1000


def memory(server, client):
    def peak_mib():
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # Resets the peak.
    before = peak_mib()
    client.upload([MIB] * 1024)
    client.download()
    client.upload([zlib.compress(bytes(64 << 20), wbits=31)] * 16, "gzip")
    return {"growth of the server's memory over 1 GiB up, down and up from gzip, MiB": peak_mib() - before}


def measure(rounds):
    def raw(job, *arguments):
        return portal.call(job, vm.channel, *arguments)

    with (
        running_server() as server,
        Sandbox.create(timeout=3600) as sandbox,
        anyio.from_thread.start_blocking_portal("trio") as portal,
        portal.wrap_async_context_manager(bare_vm(accelerator=host.accelerator())) as vm,
    ):
        server.wait_for_pools()
        client = Client(server, sandbox)
        figures = memory(server, client)  # First, since a grown heap would hide growth.
        commands, speeds = latency(client, raw), bulk(client, raw, rounds)
        alone_ms, disturbed_ms = neighbour(server, client)
    rows = [["`bash -c true`, back to back, ms", *commands], *([case, *each] for case, each in speeds.items())]
    targets = [at_least(case, ours, theirs / 2, "0.5 x the raw channel") for case, (ours, theirs) in speeds.items()]
    targets.append(
        under(f"a command beside {STREAMS} streams and an upload, ms", disturbed_ms, 2 * alone_ms, "2 x alone")
    )
    tables = {"Medians.": [["Case", "Through the server", "Raw channel"], *rows]}
    return {"tables": tables, "targets": targets, "figures": figures}
