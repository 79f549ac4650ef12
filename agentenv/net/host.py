"""Our footprint on the host: one table, a link for each slot, and a passage through the host's own firewall.

All of it carries a name made from the home directory, so servers do not disturb one another and nothing needs a
record. Every method blocks.
"""

import errno
import ipaddress
import random
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pyroute2 import IPRoute, NetlinkError

from agentenv.errors import Busy
from agentenv.files import path_digest
from agentenv.net import nftables
from agentenv.net.access import Walls
from agentenv.net.firewall import host_table
from agentenv.net.slot import UPLINK_NAME, Slot, disable_ipv6, inside, pin_neighbour, sysctl

_HOST_MAC = "02:00:00:00:00:03"
_UPLINK_MAC = "02:00:00:00:00:04"
_NEXT_HOP = "169.254.0.25"  # Only a key for the neighbour entry: the host's end of a link has no address.
_RTNH_F_ONLINK = 4
_WAYS = ("iifname", "oifname")

_COUNTER = r"(?:counter packets \d+ bytes \d+ )?"  # iptables adds one when it restores a rule.
_CHAIN = re.compile(r"^table (?P<table>\S+ \S+) \{|^\tchain (?P<chain>\S+) \{.*\n\s*(?P<hook>type .*)", re.MULTILINE)


def network_name(home: Path) -> str:
    return "aenv" + path_digest(home.resolve())[:6]


class Host:
    def __init__(self, home: Path, pool: str, walls: Walls) -> None:
        self.name = network_name(home)
        self._pool = ipaddress.IPv4Network(pool)
        self._walls = walls

    def set_up(self) -> None:
        nftables.run(host_table(self.name, self._walls))
        forwarding = sysctl("ipv4/ip_forward")
        if forwarding.read_text().strip() == "0":
            forwarding.write_text("1")

    def repair(self) -> None:
        """Put back what a reload of the host's firewall took away. Changes nothing if nothing is missing.

        In nftables a drop in any table is final, so a forward chain that drops by default must itself accept our
        links. Our rules go last there: they overrule its default, and none of its rules.
        """
        listing = nftables.run("list chains")
        script = [] if f"table inet {self.name} " in listing else [host_table(self.name, self._walls)]
        for chain, drops in _forward_chains(listing):
            if drops and not self._passages(chain):
                script += (f'add rule {chain} {way} "{self.name}*" accept' for way in _WAYS)
        if script:
            nftables.run("\n".join(script))

    def remove(self) -> None:
        """Links go first, so that none is ever without its walls."""
        with IPRoute() as routes:
            for index, name in socket.if_nameindex():
                if name.startswith(self.name):
                    with _ignoring(errno.ENODEV):  # Its namespace was already on the way out.
                        routes.link("del", index=index)
        script = [f"table inet {self.name}", f"delete table inet {self.name}"]
        for chain, _ in _forward_chains(nftables.run("list chains")):
            script += (f"delete rule {chain} handle {handle}" for handle in self._passages(chain))
        nftables.run("\n".join(script))

    def connect(self, slot: Slot) -> None:
        """Give a slot its way out. Its firewall must be in place."""
        address = self._add_link(slot)
        with inside(slot.net_fd), IPRoute() as routes:
            uplink = socket.if_nametoindex(UPLINK_NAME)
            routes.link("set", index=uplink, state="up")
            routes.addr("add", index=uplink, address=address, prefixlen=32)
            routes.route("add", dst="0.0.0.0/0", gateway=_NEXT_HOP, oif=uplink, flags=_RTNH_F_ONLINK)
            pin_neighbour(routes, uplink, _NEXT_HOP, _HOST_MAC)
            sysctl("ipv4/ip_forward").write_text("1")

    def _add_link(self, slot: Slot) -> str:
        """Claim an address. The kernel is the allocator: it refuses a second link of a name or route to an address."""
        size = self._pool.num_addresses
        start = random.randrange(size)
        peer = {"ifname": UPLINK_NAME, "address": _UPLINK_MAC, "net_ns_fd": slot.net_fd}
        with IPRoute() as routes:
            for step in range(size):
                number = (start + step) % size
                name, address = f"{self.name}{number:05x}", str(self._pool[number])
                with _ignoring(errno.EEXIST):
                    routes.link("add", kind="veth", ifname=name, address=_HOST_MAC, peer=peer)
                    link = socket.if_nametoindex(name)
                    disable_ipv6(name)
                    routes.link("set", index=link, state="up")
                    pin_neighbour(routes, link, address, _UPLINK_MAC)
                    with _ignoring(errno.EEXIST):
                        routes.route("add", dst=f"{address}/32", oif=link, scope="link")
                        return address
                    routes.link("del", index=link)  # Another server has this address.
        raise Busy(f"all {size} addresses of network.internal.veth_cidr are in use")

    def _passages(self, chain: str) -> list[str]:
        """The handles of our rules in someone else's chain."""
        return re.findall(
            rf'ifname "{self.name}\*" {_COUNTER}accept # handle (\d+)', nftables.run(f"list chain {chain}")
        )


def _forward_chains(listing: str) -> Iterator[tuple[str, bool]]:
    """Each chain that filters forwarded IPv4, as `family table chain`, and whether it drops by default."""
    table = ""
    for match in _CHAIN.finditer(listing):
        if match["table"]:
            table = match["table"]
        elif table.startswith(("ip ", "inet ")) and " hook forward " in match["hook"]:
            yield f"{table} {match['chain']}", "policy drop" in match["hook"]


@contextmanager
def _ignoring(code: int) -> Iterator[None]:
    try:
        yield
    except NetlinkError as error:
        if error.code != code:
            raise
