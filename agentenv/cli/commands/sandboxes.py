"""Commands that make sandboxes, run things in them, and move them between states."""

import os
import sys
from contextlib import nullcontext
from urllib.parse import quote

import click

from agentenv.cli import attach, display, options
from agentenv.cli.api import Api, Json
from agentenv.cli.commands import network, templates
from agentenv.cli.envd import Guest
from agentenv.cli.failures import Failure

COLUMNS: display.Columns = {
    "SANDBOX ID": lambda each: each["sandboxID"],
    "TEMPLATE": lambda each: each.get("alias") or each["templateID"],
    "STATE": lambda each: each["state"],
    "CPU": lambda each: each["cpuCount"],
    "MEM (MiB)": lambda each: each["memoryMB"],
    "DISK (MiB)": lambda each: each["diskSizeMB"],
    "STARTED": lambda each: display.when(each["startedAt"]),
    "DEADLINE": lambda each: display.when(each["endAt"]) if each["state"] == "running" else None,
    "METADATA": lambda each: display.pairs(each["metadata"]),
}


@click.command()
@click.argument("target", default="base", shell_complete=templates.complete)
@click.option("-d", "--detach", is_flag=True, help="Print its id, and open no shell.")
@click.option("--cold", is_flag=True, help="TARGET is an OCI image.")
@options.cpu
@options.memory
@click.option("--disk-size-mb", "--disk-mb", "disk", type=click.IntRange(min=1), metavar="MIB", help="With --cold.")
@options.login
@options.timeout
@click.option("--on-timeout", type=click.Choice(["pause", "kill"]), help="By default as the server is set: pause.")
@click.option("--auto-resume", is_flag=True, help="Let traffic wake it when it is paused.")
@click.option("--secure", is_flag=True, expose_value=False, help="Changes nothing: commands always need its token.")
@options.environment
@options.pairs("-m", "--metadata", help="Label it.")
@click.option("--checkpoints", is_flag=True, help="Take a checkpoint after every command.")
@click.option("-v", "--volume", "volumes", multiple=True, metavar="NAME:PATH", help="Mount a volume.")
@network.policy_options
@click.pass_obj
def start(
    api: Api,
    target: str,
    detach: bool,
    cold: bool,
    cpu: int | None,
    memory: int | None,
    disk: int | None,
    login: dict[str, str] | None,
    timeout: int,
    on_timeout: str | None,
    auto_resume: bool,
    env: dict[str, str],
    metadata: dict[str, str],
    checkpoints: bool,
    volumes: tuple[str, ...],
    allow: tuple[str, ...],
    deny: tuple[str, ...],
    internet: bool | None,
) -> None:
    """Start a sandbox, and open a shell in it.

    TARGET is a template or a snapshot, by default `base`. Leaving the shell does not end the sandbox.
    """
    if (disk or login) and not cold:
        raise click.UsageError(f"{'--disk-size-mb' if disk else '--registry-user'} needs --cold, and an image")
    request = {
        "cpuCount": cpu,
        "memoryMB": memory,
        "timeout": timeout,
        "autoPause": on_timeout and on_timeout == "pause",
        "autoResume": {"enabled": auto_resume},
        "envVars": env,
        "metadata": ({"agentenv.checkpoints": "true"} if checkpoints else {}) | metadata,
        "volumeMounts": [_mount(each) for each in volumes],
        "allowInternetAccess": internet,
        "network": {"allowOut": allow, "denyOut": deny},
    }
    if cold:
        if sys.stderr.isatty():
            display.say(f"Starting {target}. The first time, that takes a pull and a boot.", aside=True)
        image = {"image": target, "diskSizeMB": disk, "credentials": login}
        sandbox = api.post("/sandboxes-cold", request | image, patient=True)
    else:
        sandbox = templates.with_reference(
            api, target, lambda found: api.post("/sandboxes", request | {"templateID": found}, patient=True)
        )
    if detach:
        display.say(sandbox["sandboxID"])
        return
    is_emulated = api.get(f"/sandboxes/{sandbox['sandboxID']}")["accelerator"] == "tcg"
    note = " (emulated: the server has no KVM, so it is about 10 times slower)" * is_emulated
    display.say(f"Started sandbox {sandbox['sandboxID']}{note}", aside=True)
    sys.exit(attach.shell(Guest(api, sandbox)))


def _mount(given: str) -> Json:
    name, _, path = given.partition(":")
    if not (name and path):
        raise click.UsageError(f"--volume takes NAME:PATH, not {given!r}")
    return {"name": name, "path": path}


@click.command()
@options.sandbox
@options.user
@click.pass_obj
def connect(api: Api, sandbox: str, user: str | None) -> None:
    """Open a shell, resuming the sandbox if it is paused (cn)."""
    sys.exit(attach.shell(Guest(api, _resumed(api, sandbox, options.TIMEOUT_SECONDS), user)))


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.option("-i", "--interactive", is_flag=True, help="Pass on input from a terminal too, not only from a pipe.")
@click.option("-n", "--no-stdin", is_flag=True, help="Pass on no input.")
@click.option("-t", "--tty", is_flag=True, help="Give the command a terminal.")
@options.user
@click.option("-w", "--workdir", metavar="DIRECTORY", help="Where to run it.")
@options.environment
@options.sandbox
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.pass_obj
def execute(
    api: Api,
    interactive: bool,
    no_stdin: bool,
    tty: bool,
    user: str | None,
    workdir: str | None,
    env: dict[str, str],
    sandbox: str,
    command: tuple[str, ...],
) -> None:
    """Run a command, and exit with its status.

    No shell reads the command. Options go before SANDBOX.
    """
    command = command[1:] if command[0] == "--" else command
    if not command or command[0].startswith("-"):
        raise click.UsageError("the command must follow SANDBOX, and options go before it")
    stdin = not no_stdin and (interactive or tty or not os.isatty(attach.STDIN))
    guest = Guest.running(api, sandbox, user)
    with attach.kept_running(guest) if tty else nullcontext():
        sys.exit(attach.run(guest, command, stdin=stdin, terminal=tty, env=env, cwd=workdir))


@click.command("list")
@click.option("--state", type=click.Choice(["running", "paused"]), help="Only those.")
@click.option("--template", shell_complete=templates.complete, help="Only those made from it.")
@options.pairs("-m", "--metadata", help="Only those with this label.")
@options.output
@click.pass_obj
def list_all(api: Api, state: str | None, template: str | None, metadata: dict[str, str], form: display.Form) -> None:
    """List running and paused sandboxes (ls)."""
    labels = "&".join("=".join(quote(quote(part, safe="")) for part in pair) for pair in metadata.items())
    display.show(form, api.pages("/v2/sandboxes", {"state": state, "template": template, "metadata": labels}), COLUMNS)


@click.command()
@options.sandbox
@click.pass_obj
def inspect(api: Api, sandbox: str) -> None:
    """Print a sandbox's settings and state as JSON."""
    described = api.get(f"/sandboxes/{sandbox}")
    display.show_json({name: value for name, value in described.items() if not name.endswith("AccessToken")})


@click.command()
@options.sandbox
@click.option("-n", "--count", type=click.IntRange(min=1), default=1, metavar="COUNT", help="How many.")
@click.option("--timeout", type=options.SECONDS, metavar="SECONDS", help="By default as long as its parent was given.")
@click.option("--step", type=int, help="Copy it as it was at this checkpoint.")
@click.option("--clock", metavar="TIME", help="Set their clocks, as in 2030-01-01T00:00:00Z.")
@click.option("--seed", type=int, help="Seed their kernels' random numbers with it.")
@click.pass_obj
def fork(api: Api, /, sandbox: str, count: int, **others: int | str | None) -> None:
    """Start copies of a running sandbox, and print their ids."""
    children = api.post(f"/sandboxes/{sandbox}/fork", {"count": count, **others}, patient=True)
    for child in children:
        if "sandbox" in child:
            display.say(child["sandbox"]["sandboxID"])
    if errors := [child["error"]["message"] for child in children if "error" in child]:
        raise Failure(f"{len(errors)} of {count} forks failed: {'; '.join(dict.fromkeys(errors))}")


@click.command()
@options.sandboxes
@click.option("--no-memory", is_flag=True, help="Keep only the disk, so that a resume boots.")
@click.pass_obj
def pause(api: Api, sandboxes: tuple[str, ...], no_memory: bool) -> None:
    """Save sandboxes to disk, and stop them."""

    def act(sandbox: str) -> str:
        api.post(f"/sandboxes/{sandbox}/pause", {"memory": not no_memory}, patient=True)
        return f"Paused {sandbox}"

    options.for_each(sandboxes, lambda prefix: act(api.sandbox_id(prefix)))


@click.command()
@options.sandboxes
@options.timeout
@click.pass_obj
def resume(api: Api, sandboxes: tuple[str, ...], timeout: int) -> None:
    """Let paused sandboxes carry on."""
    options.for_each(sandboxes, lambda prefix: f"Resumed {_resumed(api, api.sandbox_id(prefix), timeout)['sandboxID']}")


def _resumed(api: Api, sandbox: str, timeout: int) -> Json:
    return api.post(f"/sandboxes/{sandbox}/connect", {"timeout": timeout}, patient=True)


@click.command("timeout")
@options.sandbox
@click.argument("seconds", type=options.SECONDS)
@click.pass_obj
def set_timeout(api: Api, sandbox: str, seconds: int) -> None:
    """Set a sandbox's deadline, in seconds from now."""
    api.post(f"/sandboxes/{sandbox}/timeout", {"timeout": seconds})
    display.say(f"Timeout for {sandbox} set to {seconds}s")


@click.command()
@options.sandboxes
@click.pass_obj
def delete(api: Api, sandboxes: tuple[str, ...]) -> None:
    """End sandboxes for good (rm)."""

    def act(sandbox: str) -> str:
        api.call("DELETE", f"/sandboxes/{sandbox}")
        return f"Deleted sandbox {sandbox}"

    options.for_each(sandboxes, lambda prefix: act(api.sandbox_id(prefix)))


COMMANDS = [start, connect, execute, list_all, inspect, fork, pause, resume, set_timeout, delete]
