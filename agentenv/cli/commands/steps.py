"""Commands for a sandbox's checkpoints, which with those of its forks make a tree of steps."""

from collections import defaultdict
from collections.abc import Iterator

import click

from agentenv.cli import display, options
from agentenv.cli.api import Api, Json

_MARKS = {"added": "A", "removed": "D", "modified": "M"}
_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


@click.command()
@options.sandbox
@click.option("--label", help="To find it by in `aenv tree`.")
@click.pass_obj
def checkpoint(api: Api, sandbox: str, label: str | None) -> None:
    """Take a checkpoint now, and print its step."""
    display.say(str(api.post(f"/sandboxes/{sandbox}/steps", {"label": label}, patient=True)["step"]))


@click.command()
@options.sandbox
@click.argument("step", type=click.IntRange(min=0), required=False)
@click.pass_obj
def rollback(api: Api, sandbox: str, step: int | None) -> None:
    """Put a sandbox back to a step, by default its latest."""
    reached = api.post(f"/sandboxes/{sandbox}/rollback", {"step": step}, patient=True)
    display.say(f"Rolled {sandbox} back to step {reached['step']}")


@click.command()
@options.sandbox
@click.argument("before", type=click.IntRange(min=0), required=False)
@click.argument("after", type=click.IntRange(min=0), required=False)
@click.option("--path", help="Only what is below it.")
@click.option("-p", "--patch", is_flag=True, help="Show how text files differ.")
@options.output
@click.pass_obj
def diff(
    api: Api, sandbox: str, before: int | None, after: int | None, path: str | None, patch: bool, form: display.Form
) -> None:
    """List the files that differ between two steps.

    BEFORE is by default the latest step, and AFTER the sandbox as it is now.
    """
    query = {"before": before, "after": after, "path": path, "patch": "true" if patch else None}
    found = api.call("GET", f"/sandboxes/{sandbox}/diff", query=query, patient=True)
    if form == "table":
        for change in found["changes"]:
            click.echo(display.printable(f"{_MARKS[change['change']]} {change['path']}"))
            for line in change["patch"].removesuffix("\n").split("\n") if change.get("patch") else ():
                click.secho(display.printable(line.expandtabs()), fg=_COLOURS.get(line[:1]))
    else:
        display.show(form, found["changes"], {"PATH": lambda change: change["path"]})
    if found["truncated"]:
        display.say("There are more changes than these; narrow them with --path", aside=True)


@click.command()
@options.sandbox
@options.output
@click.pass_obj
def tree(api: Api, sandbox: str, form: display.Form) -> None:
    """Show the steps of a sandbox and its forks, with their commands."""
    found = api.get(f"/sandboxes/{sandbox}/steps")
    if form == "json":
        display.show_json(found)
    elif form == "ids":
        display.show(form, found["steps"], {"STEP": lambda step: step["step"]})
    elif found["steps"]:
        _show_steps(found["steps"], [each for each in found["sandboxes"] if each["state"] != "ended"])
    else:
        columns: display.Columns = {
            "SANDBOX ID": lambda row: row[0] + row[1]["sandboxID"],
            "STATE": lambda row: row[1]["state"],
            "CREATED": lambda row: display.when(row[1]["createdAt"]),
        }
        display.show(form, list(drawn(found["sandboxes"], "sandboxID", "parentID", flat_chains=False)), columns)


def _show_steps(steps: list[Json], live: list[Json]) -> None:
    def what(step: Json) -> str:
        commands = "; ".join(each["command"] for each in step["commands"])
        label = f" ({step['label']})" if step["label"] else ""
        return f"{commands or step['kind']}{label}{'' if step['restorable'] else ' [freed]'}"

    def exit_codes(step: Json) -> str:
        return ",".join("running" if each["exitCode"] is None else str(each["exitCode"]) for each in step["commands"])

    columns: display.Columns = {
        "STEP": lambda row: f"{row[0]}{row[1]['step']}",
        "COMMAND": lambda row: what(row[1]),
        "EXIT": lambda row: exit_codes(row[1]),
        "SIZE": lambda row: display.size(row[1]["sizeBytes"]),
        "TAKEN": lambda row: display.when(row[1]["createdAt"]),
        "HERE NOW": lambda row: ",".join(each["sandboxID"] for each in live if each["head"] == row[1]["step"]),
    }
    display.show("table", list(drawn(steps, "step", "parent", flat_chains=True)), columns)


def drawn(nodes: list[Json], name: str, parent: str, *, flat_chains: bool) -> Iterator[tuple[str, Json]]:
    """Each node with the lines that lead to it. With `flat_chains`, an only child stays in its parent's column."""
    known, children = {each[name] for each in nodes}, defaultdict(list)
    for each in nodes:
        children[each[parent] if each[parent] in known else None].append(each)

    def below(key: object, margin: str) -> list[tuple[str, str, Json]]:
        its = children[key]
        if len(its) < (2 if flat_chains or key is None else 1):
            return [(margin, margin, each) for each in its]
        others = [(f"{margin}├─ ", f"{margin}│  ", each) for each in reversed(its[:-1])]
        return [(f"{margin}└─ ", f"{margin}   ", its[-1]), *others]

    waiting = below(None, "")
    while waiting:
        lines, margin, node = waiting.pop()
        yield lines, node
        waiting += below(node[name], margin)


COMMANDS = [checkpoint, tree, rollback, diff]
