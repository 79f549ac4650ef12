"""Commands for what outlasts a sandbox: snapshots and volumes."""

from pathlib import Path

import click

from agentenv.cli import display, options, streams
from agentenv.cli.api import Api, only_match, segment
from agentenv.cli.commands import templates
from agentenv.cli.failures import Failure

_arrival = options.together(
    click.option("--name", required=True, help="NAME or NAME:TAG."),
    click.option("--with-memory", is_flag=True, help="Keep its processes too, not only its disks. For admins."),
)


@click.group(cls=options.Group, commands=[templates.delete])
def snapshot() -> None:
    """Take, list and move snapshots (snap)."""


@snapshot.command()
@options.sandbox
@click.option("--name", help="NAME or NAME:TAG. One that is in use moves to the new snapshot.")
@click.option("--no-memory", is_flag=True, help="Keep only the disk.")
@click.pass_obj
def create(api: Api, sandbox: str, name: str | None, no_memory: bool) -> None:
    """Save a sandbox as a snapshot that `aenv start` takes. It runs on."""
    taken = api.post(f"/sandboxes/{sandbox}/snapshots", {"name": name, "memory": not no_memory}, patient=True)
    display.say(f"Created snapshot {taken['snapshotID']}")


@snapshot.command("list")
@click.option("--sandbox-id", "sandbox", help="Only those of this sandbox.")
@options.output
@click.pass_obj
def list_snapshots(api: Api, sandbox: str | None, form: display.Form) -> None:
    """List snapshots (ls)."""
    found = api.pages("/snapshots", {"sandboxID": None if sandbox is None else api.sandbox_id(sandbox)})
    display.show(
        form, found, {"SNAPSHOT ID": lambda each: each["snapshotID"], "NAMES": lambda each: ",".join(each["names"])}
    )


@snapshot.command()
@click.argument("reference", metavar="SNAPSHOT", shell_complete=templates.complete)
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
@click.pass_obj
def export(api: Api, reference: str, file: Path, force: bool) -> None:
    """Write a snapshot or a template to a file, with its memory and its variables."""
    if file.exists() and not (force and file.is_file()):
        raise Failure(f"{file} exists; --force replaces a file")

    def fetch(name: str) -> None:
        with (
            api.open("GET", f"/snapshots/{segment(name)}/export", patient=True) as reply,
            display.Progress(file.name, reply.length) as progress,
        ):
            streams.save(progress.counting(api.chunks(reply)), file, 0o600)

    templates.with_reference(api, reference, fetch)
    display.say(f"Exported {reference} to {file}")


@snapshot.command("import")
@click.argument("file", type=options.FILE)
@_arrival
@click.pass_obj
def import_file(api: Api, file: Path, name: str, with_memory: bool) -> None:
    """Make a snapshot of an exported file."""
    path = "/admin/snapshots/import" if with_memory else "/snapshots/import"
    with (
        file.open("rb") as content,
        api.open("POST", path, streams.reading(content, file.name), {"name": name}, patient=True) as reply,
    ):
        display.say(f"Created snapshot {api.decode(reply)['snapshotID']}")


@snapshot.command()
@click.argument("reference", metavar="SNAPSHOT", shell_complete=templates.complete)
@click.argument("image")
@options.login
@click.pass_obj
def push(api: Api, reference: str, image: str, login: dict[str, str] | None) -> None:
    """Send a snapshot or a template to a registry, with its memory and its variables."""
    request = {"image": image, "credentials": login}
    pushed = templates.with_reference(
        api, reference, lambda name: api.post(f"/snapshots/{segment(name)}/push", request, patient=True)
    )
    display.say(f"Pushed {pushed['image']} ({pushed['digest']})")


@snapshot.command()
@click.argument("image")
@_arrival
@options.login
@click.pass_obj
def pull(api: Api, image: str, name: str, with_memory: bool, login: dict[str, str] | None) -> None:
    """Make a snapshot of one that was pushed."""
    path = "/admin/snapshots/pull" if with_memory else "/snapshots/pull"
    pulled = api.post(path, {"image": image, "name": name, "credentials": login}, patient=True)
    display.say(f"Created snapshot {pulled['snapshotID']}")


@click.group(cls=options.Group)
def volume() -> None:
    """Make, list and delete the directories that sandboxes share."""


@volume.command("create")
@click.argument("name")
@click.pass_obj
def create_volume(api: Api, name: str) -> None:
    """Make an empty volume, for `aenv start --volume NAME:PATH`."""
    display.say(f"Created volume {api.post('/volumes', {'name': name})['name']}")


@volume.command("list")
@options.output
@click.pass_obj
def list_volumes(api: Api, form: display.Form) -> None:
    """List volumes (ls)."""
    columns: display.Columns = {"NAME": lambda each: each["name"], "VOLUME ID": lambda each: each["volumeID"]}
    display.show(form, api.get("/volumes"), columns)


@volume.command("delete")
@click.argument("names", metavar="VOLUME...", nargs=-1, required=True)
@click.pass_obj
def delete_volumes(api: Api, names: tuple[str, ...]) -> None:
    """Delete volumes with all that is in them (rm)."""
    ids = {each["name"]: each["volumeID"] for each in api.get("/volumes")}

    def act(name: str) -> str:
        api.call("DELETE", f"/volumes/{ids.get(name) or only_match(name, ids.values(), 'volume', 'aenv volume ls')}")
        return f"Deleted volume {name}"

    options.for_each(names, act)


COMMANDS: list[click.Command] = [snapshot, volume]
