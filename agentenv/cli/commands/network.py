"""Commands for what a sandbox may reach, and for reaching it."""

import re
import selectors
import socket
import threading
from contextlib import ExitStack, closing, suppress
from functools import partial

import click

from agentenv.cli import attach, display, options
from agentenv.cli.api import CHUNK_BYTES, Api, Json
from agentenv.cli.envd import BUSYBOX, Guest, Process
from agentenv.cli.failures import Failure

CONNECTIONS_MAX = 48  # Each takes up to four descriptors, of the 256 that macOS gives a program.

policy_options = options.together(
    click.option("--allow", multiple=True, metavar="HOST", help="An address, CIDR or domain. It beats any denial."),
    click.option("--deny", multiple=True, metavar="HOST", help="An address, CIDR or domain."),
    click.option("--internet/--no-internet", default=None, help="Whether all else may be reached."),
)


@click.command()
@options.sandbox
@policy_options
@click.option("--remove", multiple=True, metavar="HOST", help="Take it off both lists.")
@click.option("--reset", is_flag=True, help="Begin with an open policy, not with the present one.")
@options.output
@click.pass_obj
def network(
    api: Api,
    sandbox: str,
    allow: tuple[str, ...],
    deny: tuple[str, ...],
    internet: bool | None,
    remove: tuple[str, ...],
    reset: bool,
    form: display.Form,
) -> None:
    """Show or change what a sandbox may reach."""
    policy = _policy(api, sandbox)
    if allow or deny or remove or reset or internet is not None:
        if policy["rules"] and not reset:
            raise Failure("it has header rules, which cannot be read back whole; use the API, or --reset to drop them")
        before = {"allowOut": [], "denyOut": []} if reset else policy
        if unknown := set(remove) - {*before["allowOut"], *before["denyOut"]}:
            raise Failure(f"neither list has {', '.join(sorted(unknown))}")
        changes = {
            "allowOut": [each for each in before["allowOut"] if each not in (*remove, *allow, *deny)] + list(allow),
            "denyOut": [each for each in before["denyOut"] if each not in (*remove, *deny)] + list(deny),
        }
        switch = {} if internet is None else {"allowInternetAccess": internet}
        api.call("PUT", f"/sandboxes/{sandbox}/network", before | changes | switch)
        policy = _policy(api, sandbox)
    if form == "json":
        display.show_json(policy)
        return
    rows = [*((each, "allow") for each in policy["allowOut"]), *((each, "deny") for each in policy["denyOut"])]
    rows.append(("all else", "allow" if policy["allowInternetAccess"] else "deny"))
    display.show(form, rows, {"DESTINATION": lambda row: row[0], "RULE": lambda row: row[1]})


def _policy(api: Api, sandbox: str) -> Json:
    described = api.get(f"/sandboxes/{sandbox}")
    defaults: Json = {"allowOut": [], "denyOut": [], "dnsServers": None, "rules": None}
    policy = {name: described["network"].get(name, default) for name, default in defaults.items()}
    return {"allowInternetAccess": described["allowInternetAccess"], **policy}


@click.command("port-forward")
@options.sandbox
@click.argument("ports", metavar="[LOCAL:]REMOTE...", nargs=-1, required=True)
@click.option("--address", default="127.0.0.1", show_default=True, help="Where to listen. Callers need no key.")
@click.pass_obj
def port_forward(api: Api, sandbox: str, ports: tuple[str, ...], address: str) -> None:
    """Forward local TCP ports to a sandbox's, until interrupted.

    With :REMOTE, any free local port is used.
    """
    wanted, guest = [_port_pair(each) for each in ports], Guest.running(api, sandbox)
    room = threading.Semaphore(CONNECTIONS_MAX)
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for local, remote in wanted:
            listener = stack.enter_context(_listen(address, local))
            selector.register(listener, selectors.EVENT_READ, (listener, remote))
            display.say(f"Forwarding {address}:{listener.getsockname()[1]} to port {remote}")
        stack.enter_context(attach.kept_running(guest))
        while True:
            for listener, remote in (key.data for key, _ in selector.select()):
                room.acquire()  # Others wait in the listener's queue.
                attach.in_background(partial(_forward, guest, listener.accept()[0], remote, room))


def _port_pair(given: str) -> tuple[int, int]:
    if match := re.fullmatch(r"(?:([0-9]{0,5}):)?([0-9]{1,5})", given):
        local, remote = int(match[2] if match[1] is None else match[1] or 0), int(match[2])
        if local < 65536 and 0 < remote < 65536:
            return local, remote
    raise click.UsageError(f"{given!r} is no port, or pair of ports such as 8080:80")


def _listen(address: str, port: int) -> socket.socket:
    try:
        return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except OSError as error:
        raise Failure(f"cannot listen on {address}:{port}: {error.strerror}; choose another as LOCAL:REMOTE") from None


def _forward(guest: Guest, client: socket.socket, port: int, room: threading.Semaphore) -> None:
    """The bytes go through a command in the guest, since the agent cannot half-close a connection of its own."""

    def send(process: Process) -> None:
        try:
            while data := client.recv(CHUNK_BYTES):
                process.send(data)
            process.close_input()
        except (Failure, OSError):
            process.end(patiently=True)

    try:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        command = [BUSYBOX, "nc", "127.0.0.1", str(port)]
        with closing(Process(guest, command, stdin=True, tag="agentenv.no-checkpoint")) as process:
            attach.in_background(partial(send, process))
            try:
                for stream, data in process.output():
                    if stream == "stderr":
                        raise Failure(data.decode(errors="replace").removeprefix("nc: ").strip())
                    client.sendall(data)
            except OSError:  # The client has left.
                process.end()
    except (Failure, OSError) as failure:
        display.complain(Failure(f"port {port}: {failure}"))
    finally:
        with client, suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)
        room.release()


COMMANDS = [network, port_forward]
