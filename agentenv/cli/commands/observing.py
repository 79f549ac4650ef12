"""Commands that watch sandboxes. None resumes one."""

import json
import shutil
import sys
import time
from datetime import datetime

import click

from agentenv.cli import display, options
from agentenv.cli.api import Api, Json

FOLLOW_SECONDS = 0.5
METRICS_AT_ONCE = 100

_LOAD: display.Columns = {
    "SANDBOX ID": lambda each: each["sandboxID"],
    "TEMPLATE": lambda each: each["template"],
    "CPU": lambda each: f"{each['cpuUsedPct']:.0f}% of {each['cpuCount']}",
    "MEMORY": lambda each: f"{display.size(each['memUsed'])} / {display.size(each['memTotal'])}",
    "DISK": lambda each: f"{display.size(each['diskUsed'])} / {display.size(each['diskTotal'])}",
}


@click.command()
@options.sandbox
@click.option("-f", "--follow", is_flag=True, help="Go on until it ends. JSON is then one object a line.")
@options.output
@click.pass_obj
def logs(api: Api, sandbox: str, follow: bool, form: display.Form) -> None:
    """Show what has happened to a sandbox: starts, pauses and its end.

    One that has ended needs its whole id.
    """
    shown: list[Json] = []
    while True:
        entries = api.get(f"/v2/sandboxes/{sandbox}/logs")["logs"]
        if form == "json" and not follow:
            display.show_json(entries)
            return
        for entry in (each for each in entries if each not in shown):
            at = datetime.fromisoformat(entry["timestamp"]).astimezone()
            line = f"{at:%Y-%m-%d %H:%M:%S}  {entry['message']}  {display.pairs(entry['fields'])}".rstrip()
            click.echo(json.dumps(entry) if form == "json" else display.printable(line))
        if not follow or any("reason" in each["fields"] for each in entries):
            return
        shown = entries
        time.sleep(FOLLOW_SECONDS)


@click.command()
@click.option("--once", "--no-stream", is_flag=True, help="Print one table and exit, as it does without a terminal.")
@click.option("--interval", type=click.FloatRange(min=1), default=2, metavar="SECONDS", help="Between two tables.")
@options.output
@click.pass_obj
def top(api: Api, once: bool, interval: float, form: display.Form) -> None:
    """Show the CPU, memory and disk that running sandboxes use, busiest first."""
    if once or form != "table" or not sys.stdout.isatty():
        display.show(form, _loads(api), _LOAD)
        return
    while True:
        lines = display.table(_loads(api), _LOAD)[: shutil.get_terminal_size().lines - 1]
        click.clear()
        click.echo("\n".join(lines))
        time.sleep(interval)


def _loads(api: Api) -> list[Json]:
    templates = {each["sandboxID"]: each.get("alias") or each["templateID"] for each in api.get("/sandboxes")}
    ids, loads = list(templates), []
    for start in range(0, len(ids), METRICS_AT_ONCE):
        latest = api.get("/sandboxes/metrics", {"sandbox_ids": ",".join(ids[start : start + METRICS_AT_ONCE])})
        loads += [{"sandboxID": its, "template": templates[its], **each} for its, each in latest["sandboxes"].items()]
    return sorted(loads, key=lambda each: (-each["cpuUsedPct"] * each["cpuCount"], each["sandboxID"]))


COMMANDS = [logs, top]
