"""Commands that prepare a user's machine."""

import shlex
import sys

import click

from agentenv.cli import credentials, display
from agentenv.cli.api import Api


@click.command()
@click.option("--url", help="The server. By default the one on this host.")
@click.option("--status", is_flag=True, help="Only say which server and key are in use, and check them.")
@click.option("--export", is_flag=True, help="Only print the address and the key, for another `aenv auth` to read.")
@click.pass_obj
def auth(api: Api, url: str | None, status: bool, export: bool) -> None:
    """Save a server's address and your key.

    It asks for both. From a pipe it reads the key, or the address and the key on a line each.
    """
    if export:
        click.echo(f"{api.credentials.url}\n{api.credentials.key}")
    elif status:
        _check(api)
        display.say(f"Using {api.credentials.url}, with the key from {api.credentials.source}")
    else:
        given = _asked(url)
        _check(Api(given))
        credentials.save(given)
        display.say("Credentials saved.")


def _asked(url: str | None) -> credentials.Credentials:
    if sys.stdin.isatty():
        url = url or click.prompt("Server", default=credentials.local_url())
        key = click.prompt("API key", hide_input=True)
    else:
        first, _, key = sys.stdin.buffer.read().decode("utf-8-sig", "replace").strip().rpartition("\n")
        url = url or first
    return credentials.checked(url or credentials.local_url(), key, "your input")


def _check(api: Api) -> None:
    api.get("/v2/sandboxes", {"limit": 1})


@click.command()
@click.pass_obj
def env(api: Api) -> None:
    """Print the variables that point E2B's clients at the server.

    Use it as: eval "$(aenv env)"
    """
    url, key, _ = api.credentials
    variables = dict.fromkeys(("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"), url) | {"E2B_API_KEY": key}
    for name, value in variables.items():
        click.echo(f"export {name}={shlex.quote(value)}")


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a script that completes commands, ids and names.

    Use it as: source <(aenv completion bash)
    """
    from click.shell_completion import shell_complete

    shell_complete(context.find_root().command, {}, "aenv", "_AENV_COMPLETE", f"{shell}_source")


COMMANDS = [auth, env, completion]
