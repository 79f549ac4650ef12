"""The program: its commands, and how it ends."""

import io
import signal
import sys

import click

from agentenv.cli import display
from agentenv.cli.api import Api
from agentenv.cli.commands import admin, files, network, observing, sandboxes, setup, snapshots, steps, templates
from agentenv.cli.failures import INTERRUPTED, Failure
from agentenv.cli.options import Group

TOPICS: dict[str, list[click.Command]] = {
    "Sandboxes": [*sandboxes.COMMANDS, *files.COMMANDS, *network.COMMANDS, *observing.COMMANDS],
    "Checkpoints": steps.COMMANDS,
    "Templates and snapshots": [*templates.COMMANDS, *snapshots.COMMANDS],
    "For admins": admin.COMMANDS,
    "Setting up": setup.COMMANDS,
}


class Program(Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for topic, commands in TOPICS.items():
            with formatter.section(topic):
                formatter.write_dl([(f"{each.name:<12}", each.get_short_help_str(120)) for each in commands])

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # Which click turns into a silent exit.
        except (Failure, OSError) as error:
            display.complain(error)
            sys.exit(error.exit_code if isinstance(error, Failure) else 1)
        except KeyboardInterrupt:
            sys.exit(INTERRUPTED)


@click.group(
    cls=Program,
    commands=[each for commands in TOPICS.values() for each in commands],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="agentenv")
def aenv() -> None:
    """Start, fork, pause and resume microVM sandboxes. Wherever an id is wanted, its first letters will do."""


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):  # So that the terminal is restored, and a command is not left.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    if isinstance(sys.stdout, io.TextIOWrapper):  # A locale may lack a guest's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    aenv(prog_name="aenv", obj=Api())
