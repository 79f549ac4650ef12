"""`aenv-server`: reads the config, builds the tree of actors, and runs it until it is told to stop."""

import argparse
import gc
import json
import os
import resource
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from importlib import import_module
from pathlib import Path

import structlog
import trio

from agentenv import doctor, logs
from agentenv.actors import stock
from agentenv.actors.node import open_node
from agentenv.actors.services import Services
from agentenv.actors.uninstall import uninstall
from agentenv.config import Config, load
from agentenv.errors import AgentEnvError, Invalid
from agentenv.files import write_durably
from agentenv.http import listener, tls
from agentenv.supervisor import Supervisor
from agentenv.tasks import ungrouped

# How long a thread that computes in Python keeps the event loop waiting, after each of the loop's system calls.
THREAD_TURN_SECONDS = 0.0002

log = structlog.get_logger()


def main() -> None:
    parser = argparse.ArgumentParser(prog="aenv-server", description="Run microVM sandboxes behind the E2B API.")
    parser.add_argument("--config", type=Path, default=os.environ.get("AENV_CONFIG_PATH") or None, metavar="FILE")
    parser.add_argument("--setup-only", action="store_true", help="build the kit and the stock templates, then exit")
    commands = parser.add_subparsers(dest="command", title="instead of serving")
    make_ca = commands.add_parser("make-ca", help="make a private CA and a wildcard certificate for the TLS port")
    make_ca.add_argument("domain", metavar="DOMAIN", help="such as sandboxes.example.com, with :PORT unless it is 443")
    commands.add_parser("doctor", help="check this host, and say what will be used and how to mend what is missing")
    commands.add_parser("uninstall", help="end running sandboxes, and take all but the home off this host")
    commands.add_parser("gateway", help="be the one address of a fleet of nodes")
    commands.add_parser("scheduler", help="place a fleet's sandboxes, and keep its state in etcd")
    arguments = parser.parse_args()
    try:
        config = load(arguments.config, os.environ)
        logs.configure(config.log, os.environ)
        if arguments.command == "doctor":
            sys.exit(doctor.run(config))
        if arguments.command == "make-ca":
            print(tls.make_ca(config, arguments.domain), end="")
            return
        if arguments.command in ("gateway", "scheduler"):
            _run_until_signal(partial(import_module(f"agentenv.cluster.{arguments.command}").run, config))
            return
        if os.geteuid() != 0:
            raise Invalid("the server must run as root: it makes namespaces, cgroups and FUSE mounts")
        if arguments.command == "uninstall":
            uninstall(config)
            return
        _run_until_signal(partial(_run, config, [] if arguments.setup_only else listener.bind(config)))
    except AgentEnvError as error:
        sys.exit(f"aenv-server: {error}")


def _run_until_signal(job: Callable[[], Awaitable[None]]) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # VMMs inherit it. A core holds secrets or a guest's memory.
    sys.setswitchinterval(THREAD_TURN_SECONDS)
    with ungrouped():
        trio.run(_until_signal, job)


async def _until_signal(job: Callable[[], Awaitable[None]]) -> None:
    async def stop_on_signal() -> None:
        await anext(signals)
        log.info("stopping; running sandboxes carry on")
        nursery.cancel_scope.cancel()

    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stop_on_signal)
            await job()
            nursery.cancel_scope.cancel()


async def _run(config: Config, ports: list[listener.Port]) -> None:
    async with open_node(config) as node, AsyncExitStack() as stack:
        services = Services(node)
        serve = partial(listener.serve, services, ports)
        if ports and config.cluster.schedulers:
            from agentenv.cluster.member import joined  # Here, so that a node on its own does not pay for it.

            serve = partial(serve, front=(await stack.enter_async_context(joined(services))).front)
        nursery = await stack.enter_async_context(trio.open_nursery())
        if node.accelerator == "tcg":
            log.warning("guests are emulated, which is about 10 times slower than KVM")
        root = Supervisor("rest_for_one")
        root.child("node", node.supervisor)
        nursery.start_soon(root)
        base = await stock.ensure_base(node)
        if not ports:
            await stock.ensure_extras(node)
            log.info("set-up is complete")
            nursery.cancel_scope.cancel()
            return
        with suppress(OSError):  # For `aenv` on this host. A full disk must not stop a start.
            write_durably(config.home / "server.json", json.dumps({"version": 1, "api_addr": config.api_addr}).encode())
        node.restorer.keep_ready(base)
        gc.freeze()  # What exists by now stays, so later collections need not walk it.
        root.child("http", serve)
        log.info(
            "listening", address=config.api_addr, tls_address=config.tls.listen_addr or None, home=str(config.home)
        )
        try:
            await stock.ensure_extras(node)
        except AgentEnvError as error:
            log.error("cannot build a stock template; the next start tries again", error=str(error))


if __name__ == "__main__":
    main()
