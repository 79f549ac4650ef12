"""Network policy through a real server. A guest is too slow to show what rules cost a transfer, so that has no VM."""

import os
import socket
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import trio
from e2b import Sandbox

from agentenv.net.network import Network, open_network
from agentenv.net.policy import Policy
from agentenv.net.slot import (
    GATEWAY_ADDRESS,
    GATEWAY_MAC,
    PREFIX_LENGTH,
    TAP_NAME,
    Slot,
    inside,
    new_namespace,
)
from benches.targets import at_least, under
from tests.internet import GOOD, Internet, configure_guest_link, ip, open_internet
from tests.running_server import Server, running_server

SLOTS = 50
TRANSFERS = 41
TRANSFER_BYTES = 64 << 20
SINK_PORT = 9
ONLY_NAT = """flush ruleset
table ip nat { chain out { type nat hook postrouting priority srcnat; masquerade; }; }"""


def policy_of(rules: int) -> Policy:
    """Addresses that do not merge into ranges."""
    return Policy(deny_out=tuple(f"198.18.{number // 100}.{number % 100 * 2}" for number in range(rules)))


def measure(rounds):
    """Medians, unless a name says otherwise."""
    with running_server() as server:
        figures = creates(server, rounds)
        with (
            tempfile.TemporaryDirectory() as directory,
            open_internet(Path(directory)),
            Sandbox.create(timeout=3600) as one,
            Sandbox.create(timeout=3600) as other,
        ):
            server.wait_for_pools()
            figures |= updates(server, one, other, rounds)
        figures |= burst(server, SLOTS)
    with tempfile.TemporaryDirectory() as directory:
        figures |= trio.run(throughput, Path(directory))
    filtered, plain = (figures[f"throughput, {case}, MB/s"] for case in ("1000 address rules", "NAT only"))
    targets = [at_least("throughput with 1000 address rules, MB/s", filtered, 0.9 * plain, "0.9 x NAT only")]
    for case in ("create with {} rules, ms", "update to {} rules, ms"):
        none, few, many = (case.format(rules) for rules in (0, 20, 1000))
        targets += [
            under(few, figures[few], figures[none] + 10, "no rules + 10 ms"),
            under(many, figures[many], 1000, "1 s"),
        ]
    return {"figures": figures, "targets": targets}


def rules_json(rules: int) -> dict[str, object]:
    return {"denyOut": policy_of(rules).deny_out}


def milliseconds(action: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    action(*arguments)
    return (time.perf_counter() - started) * 1000


@contextmanager
def repeating(action: Callable[[], object]) -> Iterator[list[float]]:
    """Time it again and again for the length of the block."""

    def repeat() -> None:
        while not times or not done.wait(0.005):
            times.append(milliseconds(action))

    times, done = [], threading.Event()
    with ThreadPoolExecutor(1) as thread:
        repeater = thread.submit(repeat)
        try:
            yield times
        finally:
            done.set()
        repeater.result()


def create(server: Server, rules: int, made: list[str]) -> None:
    made.append(
        server.http.post("/sandboxes", json={"network": rules_json(rules)}).raise_for_status().json()["sandboxID"]
    )


def creates(server: Server, rounds: int) -> dict[str, float]:
    times: dict[int, list[float]] = {0: [], 20: [], 1000: []}
    made: list[str] = []
    for _ in range(rounds):
        for rules, each in times.items():
            server.wait_for_pools()
            each.append(milliseconds(create, server, rules, made))
            server.http.delete(f"/sandboxes/{made.pop()}")
    return {f"create with {rules} rules, ms": statistics.median(each) for rules, each in times.items()}


def update(server: Server, sandbox: Sandbox, rules: int) -> None:
    server.http.put(f"/sandboxes/{sandbox.sandbox_id}/network", json=rules_json(rules)).raise_for_status()


def updates(server: Server, updated: Sandbox, other: Sandbox, rounds: int) -> dict[str, float]:
    def time_updates(rules: int) -> float:
        # Each differs from the one before, or there would be nothing to install.
        return statistics.median(milliseconds(update, server, updated, rules + turn % 2) for turn in range(2 * rounds))

    def command() -> None:
        other.commands.run("true")

    figures = {f"update to {rules} rules, ms": time_updates(rules) for rules in (0, 20, 1000)}
    command()
    alone = [milliseconds(command) for _ in range(2 * rounds)]
    with repeating(command) as meanwhile:
        time_updates(1000)
    return figures | {
        "another sandbox's command, ms": statistics.median(alone),
        "the same during updates to 1000 rules, ms": statistics.median(meanwhile),
        "the same at worst, ms": max(meanwhile),
    }


def burst(server: Server, count: int) -> dict[str, float]:
    made: list[str] = []
    server.wait_for_pools()
    with repeating(lambda: server.http.get("/health")) as health, ThreadPoolExecutor(count) as threads:
        total = milliseconds(lambda: list(threads.map(lambda _: create(server, 20, made), range(count))))
    for sandbox_id in made:
        server.http.delete(f"/sandboxes/{sandbox_id}")
    return {
        f"{count} creates at once with 20 rules, all done, ms": total,
        "/health meanwhile at worst, ms": max(health),
    }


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


async def throughput(home: Path) -> dict[str, float]:
    with open_internet(home) as internet, ExitStack() as stack:
        async with open_network(home, internet.config()) as network:
            slots = [stack.enter_context(closing(await network.create_slot())) for _ in range(3)]
            speeds = await transfers(network, internet, slots, stack)
            await network.remove()
    return {f"throughput, {case}, MB/s": statistics.median(values) for case, values in speeds.items()}


async def transfers(
    network: Network, internet: Internet, slots: list[Slot], stack: ExitStack
) -> dict[str, list[float]]:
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
        network.rules.load(ONLY_NAT, slots[0].net_fd)
        for _ in range(TRANSFERS):
            for case, guest in guests.items():
                speeds[case].append(await trio.to_thread.run_sync(upload, guest, sink, greeting))
        nursery.cancel_scope.cancel()
    return speeds
