"""Arguments and options that several commands share."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from pathlib import Path
from typing import Any, ClassVar

import click

from agentenv.cli import display
from agentenv.cli.api import Api
from agentenv.cli.failures import Failure, Unreachable
from agentenv.cli.text_files import read_variables

TIMEOUT_SECONDS = 300

Function = Callable[..., Any]
Decorator = Callable[[Function], Function]
Completer = Callable[[click.Context, click.Parameter, str], list[str]]

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
SECONDS = click.IntRange(min=0)


class Group(click.Group):
    """Knows the short names of its commands."""

    ALIASES: ClassVar = {
        "ls": "list",
        "ps": "list",
        "rm": "delete",
        "kill": "delete",
        "revoke": "delete",
        "cn": "connect",
        "snap": "snapshot",
        "snapshots": "snapshot",
        "templates": "template",
        "volumes": "volume",
    }

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return self.commands.get(cmd_name) or self.commands.get(self.ALIASES.get(cmd_name, ""))


def together(*decorators: Decorator) -> Decorator:
    def decorate(function: Function) -> Function:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def completing(words: Callable[[Api], Iterable[str]]) -> Completer:
    def complete(context: click.Context, parameter: click.Parameter, prefix: str) -> list[str]:
        try:
            return [each for each in words(Api()) if each.startswith(prefix) and each.isprintable()]
        except (Failure, OSError):
            return []

    return complete


_sandbox_ids = completing(lambda api: (each["sandboxID"] for each in api.pages("/v2/sandboxes")))

sandbox = click.argument(
    "sandbox",
    shell_complete=_sandbox_ids,
    callback=lambda context, _, prefix: prefix if context.resilient_parsing else context.obj.sandbox_id(prefix),
)
sandboxes = click.argument("sandboxes", metavar="SANDBOX...", nargs=-1, required=True, shell_complete=_sandbox_ids)
user = click.option("-u", "--user", help="As this user of the sandbox, not its default one.")
cpu = click.option("--cpu", "--cpu-count", type=click.IntRange(min=1), metavar="COUNT", help="Virtual CPUs.")
memory = click.option("--memory", "--mem", "--memory-mb", type=click.IntRange(min=1), metavar="MIB", help="Memory.")
timeout = click.option(
    "--timeout", type=SECONDS, metavar="SECONDS", default=TIMEOUT_SECONDS, show_default=True, help="Until its deadline."
)


def pairs(*names: str, help: str, from_environment: bool = False) -> Decorator:
    """A repeatable KEY=VALUE, which the command gets as a dict."""

    def parse(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
        found = {}
        for key, equals, value in (each.partition("=") for each in given):
            if not key or not (equals or from_environment):
                raise click.BadParameter(f"{key + equals + value!r} is not KEY=VALUE")
            if equals or key in os.environ:
                found[key] = value if equals else os.environ[key]
        return found

    return click.option(*names, multiple=True, metavar="KEY=VALUE", callback=parse, help=help)


def environment(command: Function) -> Function:
    """The command gets `env`."""

    @pairs("-e", "--env", from_environment=True, help="Set a variable. KEY alone passes on yours.")
    @click.option("--env-file", multiple=True, type=FILE, help="Read variables from a .env file.")
    @wraps(command)
    def merged(*arguments: Any, env: Mapping[str, str], env_file: Iterable[Path], **others: Any) -> Any:
        from_files = {name: value for path in env_file for name, value in read_variables(path).items()}
        return command(*arguments, env={**from_files, **env}, **others)

    return merged


def _login(context: click.Context, parameter: click.Parameter, username: str | None) -> dict[str, str] | None:
    if username is None or context.resilient_parsing:
        return None
    if sys.stdin.isatty():
        return {"username": username, "password": click.prompt("Registry password", hide_input=True, err=True)}
    return {"username": username, "password": sys.stdin.read().rstrip("\r\n")}


login = click.option(
    "--registry-user", "login", metavar="NAME", callback=_login, help="Its password is asked for, or piped in."
)


def output(command: Function) -> Function:
    """The command gets `form`."""

    @click.option("-o", "--output", type=click.Choice(["table", "json"]), help="By default a table only on a terminal.")
    @click.option("--json", "as_json", is_flag=True, help="The same as --output json.")
    @click.option("-q", "--quiet", is_flag=True, help="Only the first column, without its heading.")
    @wraps(command)
    def chosen(*arguments: Any, output: str | None, as_json: bool, quiet: bool, **others: Any) -> Any:
        usual = "table" if sys.stdout.isatty() else "json"
        return command(*arguments, form="ids" if quiet else "json" if as_json else output or usual, **others)

    return chosen


def for_each(words: Iterable[str], act: Callable[[str], str]) -> None:
    """Print what `act` returns for each. One that fails does not stop the others."""
    has_failed = False
    for word in words:
        try:
            display.say(act(word))
        except Unreachable:
            raise
        except Failure as failure:
            display.complain(failure)
            has_failed = True
    if has_failed:
        sys.exit(1)
