"""Time the network on its own, with no VM. As root: `python -m benches.network`."""

import os
import socket
import statistics
import tempfile
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path

import trio

from agentenv import linux
from agentenv.net import nftables
from agentenv.net.network import Network, open_network
from agentenv.net.policy import Policy
from agentenv.net.slot import GATEWAY_ADDRESS, GATEWAY_MAC, PREFIX_LENGTH, TAP_NAME, Slot, inside, new_namespace
from tests.internet import GOOD, Internet, configure_guest_link, ip, open_internet

SLOTS = 50
ROUNDS = 9
TRANSFERS = 41
TRANSFER_BYTES = 64 << 20
SINK_PORT = 9
ONLY_NAT = """flush ruleset
table ip nat { chain out { type nat hook postrouting priority srcnat; masquerade; }; }"""


def policy_of(rules: int) -> Policy:
    """Addresses that do not merge into ranges."""
    return Policy(deny_out=tuple(f"198.18.{number // 100}.{number % 100 * 2}" for number in range(rules)))


async def watch_stalls(stalls: list[float]) -> None:
    while True:
        started = time.perf_counter()
        await trio.sleep(0.001)
        stalls.append(time.perf_counter() - started - 0.001)


def report(what: str, seconds: list[float]) -> None:
    print(f"{what}: median {statistics.median(seconds) * 1000:.2f} ms, worst {max(seconds) * 1000:.2f} ms")


async def create_at_once(network: Network, stack: ExitStack) -> list[Slot]:
    slots: list[Slot] = []
    stalls: list[float] = []

    async def create() -> None:
        slots.append(stack.enter_context(closing(await network.create_slot())))
        if len(slots) == SLOTS:
            nursery.cancel_scope.cancel()

    started = time.perf_counter()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(watch_stalls, stalls)
        for _ in range(SLOTS):
            nursery.start_soon(create)
    print(f"{SLOTS} slots at once: {(time.perf_counter() - started) * 1000:.0f} ms")
    report("  event loop delay meanwhile", stalls)
    return slots


async def time_policies(network: Network, slots: list[Slot]) -> None:
    for rules in (0, 20, 1000):
        serves, updates, stalls = [], [], []
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch_stalls, stalls)
            for _ in range(ROUNDS):
                first, second = policy_of(rules), policy_of(rules + 1)
                started = time.perf_counter()
                egress = await nursery.start(network.serve, slots.pop(), first, {}.get)
                served = time.perf_counter()
                await egress.update(second)
                serves.append(served - started)
                updates.append(time.perf_counter() - served)
                await trio.sleep(0.05)
            nursery.cancel_scope.cancel()
        report(f"serve with {rules} rules", serves)
        report("  update", updates)
        report("  event loop delay meanwhile", stalls)


def wire_guest(slot: Slot, stack: ExitStack) -> int:
    """Put a veth in the tap's place, so that the kernel sets the pace and not whatever reads the tap."""
    guest = new_namespace()
    stack.callback(os.close, guest)
    with inside(slot.net_fd):
        peer = f"peer name eth0 netns /proc/{os.getpid()}/fd/{guest}"
        ip(f"link del {TAP_NAME}", f"link add {TAP_NAME} address {GATEWAY_MAC} up type veth {peer}")
        ip(f"address add {GATEWAY_ADDRESS}/{PREFIX_LENGTH} dev {TAP_NAME}")
    with inside(guest):
        configure_guest_link("eth0")
    return guest


def upload(guest: int, sink: socket.socket, greeting: bytes) -> float:
    """Return MB/s."""

    def drain() -> None:
        with sink.accept()[0] as connection:
            left = len(greeting) + TRANSFER_BYTES
            while left > 0 and (size := connection.recv_into(buffer)):
                left -= size

    buffer, chunk = bytearray(1 << 20), bytes(1 << 20)
    reader = threading.Thread(target=drain)
    reader.start()
    started = time.perf_counter()
    with inside(guest), socket.create_connection((GOOD, SINK_PORT)) as sock:
        sock.sendall(greeting)
        for _ in range(TRANSFER_BYTES // len(chunk)):
            sock.sendall(chunk)
        reader.join()
    return TRANSFER_BYTES / 1e6 / (time.perf_counter() - started)


async def time_throughput(network: Network, internet: Internet, slots: list[Slot], stack: ExitStack) -> None:
    cases = {
        "NAT only": Policy(),
        "1000 address rules": policy_of(1000),
        "by name, through the proxy": Policy(allow_internet=False, allow_out=("good.test",)),
    }
    guests = {case: wire_guest(slot, stack) for case, slot in zip(cases, slots, strict=False)}
    with inside(internet.net_fd):
        sink = stack.enter_context(socket.create_server((GOOD, SINK_PORT)))
    greeting = b"PUT / HTTP/1.1\r\nHost: good.test\r\nContent-Length: %d\r\n\r\n" % TRANSFER_BYTES
    speeds: dict[str, list[float]] = {case: [] for case in cases}
    async with trio.open_nursery() as nursery:
        for policy, slot in zip(cases.values(), slots, strict=False):
            await nursery.start(network.serve, slot, policy, {}.get)
        nftables.load(ONLY_NAT, slots[0].net_fd)
        for _ in range(TRANSFERS):
            for case, guest in guests.items():
                speeds[case].append(await trio.to_thread.run_sync(upload, guest, sink, greeting))
        nursery.cancel_scope.cancel()
    for case, values in speeds.items():
        print(f"throughput, {case}: median {statistics.median(values):.0f} MB/s")


async def main(home: Path) -> None:
    with open_internet(home) as internet, ExitStack() as stack:
        async with open_network(home, internet.config()) as network:
            slots = await create_at_once(network, stack)
            await time_policies(network, slots)
            await time_throughput(network, internet, slots, stack)


if __name__ == "__main__":
    linux.unshare(linux.CLONE_NEWNET)
    with tempfile.TemporaryDirectory() as directory:
        trio.run(main, Path(directory))
