"""Commands that build, list and delete templates."""

import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from agentenv.cli import display, options, streams
from agentenv.cli.api import Api, Json, only_match, segment
from agentenv.cli.envd import BUSYBOX
from agentenv.cli.failures import INTERRUPTED, Failure, Refused
from agentenv.cli.text_files import read_text

POLL_SECONDS = 0.2
PREFIX_LENGTH_MIN = 4  # A shorter word is more likely a mistaken name.

COLUMNS: display.Columns = {
    "TEMPLATE ID": lambda each: each["templateID"],
    "NAME": lambda each: ",".join(each["names"]),
    "STATUS": lambda each: each["buildStatus"],
    "CPU": lambda each: each["cpuCount"],
    "MEM (MiB)": lambda each: each["memoryMB"],
    "DISK (MiB)": lambda each: each["diskSizeMB"],
    "UPDATED": lambda each: display.when(each["updatedAt"]),
}

_FIRST_BASE = re.compile(r"^([ \t]*FROM[ \t]+(?:--\S+[ \t]+)*)[^\s\\]+", re.IGNORECASE | re.MULTILINE)
_READS_CONTEXT = re.compile(r"^\s*(COPY|ADD)\b", re.IGNORECASE | re.MULTILINE)


def _templates(api: Api) -> list[Json]:
    return [*api.pages("/v2/templates"), *api.get("/default-templates")]


def _snapshot_names(api: Api) -> list[str]:
    return [each["snapshotID"].removesuffix(":default") for each in api.pages("/snapshots")]


complete = options.completing(
    lambda api: [*(name for each in _templates(api) for name in each["names"]), *_snapshot_names(api)]
)


def with_reference(api: Api, reference: str, use: Callable[[str], Json]) -> Json:
    """Call `use` with a template's name or id. Only if there is none such is it taken for the start of an id."""
    try:
        return use(reference)
    except Refused as refusal:
        if refusal.status != 404:
            raise
        ids = [each["templateID"] for each in _templates(api)]
        ids += [each["snapshotID"].partition(":")[0] for each in api.pages("/snapshots") if not each["names"]]
        if len(reference) < PREFIX_LENGTH_MIN or not any(each.startswith(reference) for each in ids):
            raise Failure(f"{refusal}; see `aenv template ls`, or for an image `aenv pull`") from None
    return use(only_match(reference, ids, "template", "aenv template ls"))


_build_options = options.together(
    options.cpu,
    options.memory,
    options.login,
    click.option("--start-cmd", metavar="COMMAND", help="What is running in each new sandbox."),
    click.option("--ready-cmd", metavar="COMMAND", help="Succeeds once the start command is ready."),
    click.option("--probe", type=click.IntRange(1, 65535), metavar="PORT", help="Ready once this port listens."),
    click.option("--no-cache", is_flag=True, help="Run every step again."),
    click.option("-d", "--detach", is_flag=True, help="Do not wait for the build."),
    click.option("--timeout", type=options.SECONDS, metavar="SECONDS", help="Wait only so long. The build goes on."),
)


@click.command()
@click.argument("image")
@click.option("--name", help="By default the last part of the image's name.")
@_build_options
@click.pass_obj
def pull(api: Api, /, image: str, name: str | None, **settings: Json) -> None:
    """Make a template of an OCI image.

    The image's own entry point is not started.
    """
    name = name or re.sub(r"[^\w-]", "-", re.split("[:@]", image.rpartition("/")[2])[0])
    text = f"FROM {_one_word(image)}\n"
    with _building(api, name, **settings) as (_, request):
        request["dockerfile"] = text


@click.command()
@click.argument("path", default=".", type=click.Path(exists=True, path_type=Path))
@click.option("-t", "--name", "--tag", required=True, help="The template's name, or NAME:TAG.")
@click.option("-f", "--file", type=options.FILE, help="The Dockerfile, if PATH is a directory without it.")
@click.option("--image", "--user-image", help="Use it in place of the image of the first FROM.")
@options.pairs("--build-arg", "arguments", from_environment=True, help="Set an ARG.")
@click.option("--target", metavar="STAGE", help="Stop after this stage.")
@_build_options
@click.pass_obj
def build(
    api: Api,
    /,
    path: Path,
    name: str,
    file: Path | None,
    image: str | None,
    arguments: dict[str, str],
    target: str | None,
    **settings: Json,
) -> None:
    """Build a template from a Dockerfile.

    PATH is the Dockerfile or its directory. That directory is the context, less what .dockerignore names.
    """
    context = path if path.is_dir() else path.parent
    file = file or (_dockerfile_in(path) if path.is_dir() else path)
    text = read_text(file)
    if image:
        text, found = _FIRST_BASE.subn(lambda match: match[1] + _one_word(image), text, 1)
        if not found:
            raise Failure(f"--image needs a line with FROM and its image, and {file} has none")
    with _building(api, name, **settings) as (template_id, request):
        request |= {"dockerfile": text, "dockerfilePath": file.name, "buildArgs": arguments, "target": target}
        if _READS_CONTEXT.search(text):
            request["contextHash"] = _upload_context(api, template_id, context, file)


def _one_word(image: str) -> str:
    if not re.fullmatch(r"[\w\[][\w./:@\[\]-]*", image):
        raise Failure(f"{image!r} is no image; one looks like python:3.13")
    return image


def _dockerfile_in(directory: Path) -> Path:
    for name in ("Dockerfile", "dockerfile"):
        if (directory / name).is_file():
            return directory / name
    raise Failure(f"{directory.resolve()} has no Dockerfile; name one with --file")


def _upload_context(api: Api, template_id: str, context: Path, dockerfile: Path) -> str:
    import hashlib

    from agentenv.cli import archives

    own = dockerfile.with_name(f"{dockerfile.name}.dockerignore")
    rules = own if own.is_file() else context / ".dockerignore"
    ignored = read_text(rules).splitlines() if rules.is_file() else []
    # The server applies the rules again, and must find the same ones.
    with archives.packed(context, ignored, {own.name: own.resolve()} if rules == own else {}) as archive:
        digest = hashlib.file_digest(archive, "sha256").hexdigest()
        link = api.get(f"/templates/{template_id}/files/{digest}")
        if not link["present"]:
            archive.seek(0)
            permit = link["url"].partition("?")[2]  # Its host is the one that the server saw, which a proxy may change.
            with api.open("PUT", f"/template-files/{digest}?{permit}", streams.reading(archive, "Context")):
                pass
    return digest


@contextmanager
def _building(
    api: Api,
    name: str,
    *,
    cpu: int | None,
    memory: int | None,
    login: dict[str, str] | None,
    start_cmd: str | None,
    ready_cmd: str | None,
    probe: int | None,
    no_cache: bool,
    detach: bool,
    timeout: int | None,
) -> Iterator[tuple[str, dict[str, Json]]]:
    """Gives the template's id, and the request for the block to fill in. Then the build starts."""
    if probe and ready_cmd:
        raise click.UsageError("give --probe or --ready-cmd, not both")
    if detach and timeout is not None:
        raise click.UsageError("give --detach or --timeout, not both")
    if probe:
        ready_cmd = f"{BUSYBOX} grep -qs ':{probe:04X} [0:]* 0A' /proc/net/tcp /proc/net/tcp6"
    registered = api.post("/v3/templates", {"name": name, "cpuCount": cpu, "memoryMB": memory})
    template_id, build_id = registered["templateID"], registered["buildID"]
    registry = login and {"type": "registry", **login}
    request = {"startCmd": start_cmd, "readyCmd": ready_cmd, "force": no_cache, "fromImageRegistry": registry}
    yield template_id, request
    api.post(f"/templates/{template_id}/builds/{build_id}/dockerfile", request, patient=True)
    display.say(f"Created template {template_id} (build {build_id})")
    if not detach:
        _watch(api, template_id, build_id, timeout)


def _watch(api: Api, template_id: str, build_id: str, timeout: int | None) -> None:
    give_up_at, shown = time.monotonic() + (math.inf if timeout is None else timeout), 0
    going_on = f"the build goes on; follow it with `aenv template watch {template_id}`"
    try:
        while True:
            progress = api.get(f"/templates/{template_id}/builds/{build_id}/status", {"logsOffset": shown})
            for entry in progress["logEntries"]:
                display.say(entry["message"], aside=True)
                shown += 1
            if progress["status"] in ("ready", "error") and not progress["logEntries"]:
                break
            if progress["status"] not in ("ready", "error") and time.monotonic() > give_up_at:
                raise Failure(f"after {timeout} s {going_on}")
            if not progress["logEntries"]:
                time.sleep(POLL_SECONDS)
    except KeyboardInterrupt:
        raise Failure(going_on, INTERRUPTED) from None
    if progress["status"] == "error":
        raise Failure(f"the build failed: {progress['reason']['message']}")
    display.say(f"Build succeeded: template {template_id} is ready.")


@click.group(cls=options.Group)
def template() -> None:
    """List, watch and delete templates."""


@template.command("list")
@options.output
@click.pass_obj
def list_all(api: Api, form: display.Form) -> None:
    """List your templates, and the stock ones (ls)."""
    display.show(form, _templates(api), COLUMNS)


@template.command()
@click.argument("reference", metavar="TEMPLATE", shell_complete=complete)
@click.option("--timeout", type=options.SECONDS, metavar="SECONDS", help="Wait only so long.")
@click.pass_obj
def watch(api: Api, reference: str, timeout: int | None) -> None:
    """Follow a template's latest build to its end."""
    found = with_reference(api, reference, lambda name: api.get(f"/templates/{segment(name)}", {"limit": 1}))
    _watch(api, found["templateID"], found["builds"][0]["buildID"], timeout)


@template.command()
@click.argument("references", metavar="NAME...", nargs=-1, required=True, shell_complete=complete)
@click.pass_obj
def delete(api: Api, references: tuple[str, ...]) -> None:
    """Delete templates or snapshots, or with NAME:TAG one tag (rm)."""

    def act(reference: str) -> str:
        api.call("DELETE", f"/templates/{segment(reference)}")
        return f"Deleted template {reference}"

    options.for_each(references, lambda reference: with_reference(api, reference, act))


COMMANDS = [pull, build, template]
