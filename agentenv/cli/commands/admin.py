"""Commands that need an admin's key."""

import click

from agentenv.cli import display, options
from agentenv.cli.api import Api, only_match
from agentenv.cli.failures import Failure

_KEYS: display.Columns = {
    "KEY ID": lambda each: each["keyID"],
    "TEAM": lambda each: each["team"],
    "NAME": lambda each: each["name"],
    "ADMIN": lambda each: "yes" if each["admin"] else "no",
    "CREATED": lambda each: display.when(each["createdAt"]),
}


@click.group(cls=options.Group)
def keys() -> None:
    """Make, list and revoke API keys."""


@keys.command()
@click.option("--team", required=True, help="Whose sandboxes it sees. A team exists once a key names it.")
@click.option("--name", default="", help="To tell it from others.")
@click.option("--admin", is_flag=True, help="Let it do what the operator's can.")
@click.pass_obj
def create(api: Api, team: str, name: str, admin: bool) -> None:
    """Make a key, and print it."""
    made = api.post("/admin/keys", {"team": team, "name": name, "admin": admin})
    display.say(f"Created key {made['keyID']} for team {team}. It is shown only this once.", aside=True)
    display.say(made["key"])


@keys.command("list")
@click.option("--team", help="Only that team's.")
@options.output
@click.pass_obj
def list_all(api: Api, team: str | None, form: display.Form) -> None:
    """List keys, but for the operator's own (ls)."""
    display.show(form, api.pages("/admin/keys", {"team": team}), _KEYS)


@keys.command()
@click.argument("prefixes", metavar="KEY_ID...", nargs=-1, required=True)
@click.pass_obj
def delete(api: Api, prefixes: tuple[str, ...]) -> None:
    """Make keys stop working (revoke, rm)."""
    ids = [each["keyID"] for each in api.pages("/admin/keys")]

    def act(prefix: str) -> str:
        key_id = only_match(prefix, ids, "key", "aenv keys ls")
        api.call("DELETE", f"/admin/keys/{key_id}")
        return f"Revoked key {key_id}"

    options.for_each(prefixes, act)


@click.command()
@click.option("--dry-run", is_flag=True, help="Only show what would go.")
@options.output
@click.pass_obj
def gc(api: Api, dry_run: bool, form: display.Form) -> None:
    """Delete from the repository what nothing needs."""
    report = api.post("/admin/repository/gc", {"dryRun": dry_run}, patient=True)
    if form == "json":
        display.show_json(report)
        return
    usage, garbage = report["usage"], report["garbage"]
    columns: display.Columns = {
        "FOLDER": str,
        "OBJECTS": lambda folder: usage[folder]["objects"],
        "SIZE": lambda folder: display.size(usage[folder]["bytes"]),
        "WOULD FREE" if dry_run else "FREED": lambda folder: display.size(garbage.get(folder, {}).get("bytes", 0)),
    }
    display.show(form, sorted(usage), columns)


@click.command()
@click.option("--cancel", is_flag=True, help="Let it take sandboxes again.")
@click.pass_obj
def drain(api: Api, cancel: bool) -> None:
    """Pause every sandbox and start no more, as before maintenance."""
    if cancel:
        api.call("DELETE", "/admin/drain")
        display.say("The node takes sandboxes again.")
        return
    drained = api.post("/admin/drain", patient=True)
    for sandbox in drained["paused"]:
        display.say(f"Paused {sandbox}")
    for sandbox in drained["kept"]:
        display.say(f"{sandbox} can resume only on this node, which has its volumes")
    if failed := [f"{sandbox}: {cause}" for sandbox, cause in drained["failed"].items()]:
        raise Failure("\n".join(["the node takes no new sandboxes, but these are not saved; drain it again", *failed]))
    display.say("Drained. `aenv drain --cancel` or a restart opens the node again.")


COMMANDS = [keys, gc, drain]
