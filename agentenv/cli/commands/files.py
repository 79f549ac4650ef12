"""Commands that copy files into and out of a sandbox."""

import os
import posixpath
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path, PurePosixPath

import click

from agentenv.cli import display, options, streams
from agentenv.cli.api import Api, Json
from agentenv.cli.envd import BUSYBOX, Guest, Process, may_pass
from agentenv.cli.failures import Failure, Refused

DEPTH_MAX = 4096
COMPLAINT_BYTES_MAX = 2000


@click.command()
@options.sandbox
@click.argument("local", type=click.Path(exists=True, path_type=Path))
@click.argument("remote", default=".")
@options.user
@click.pass_obj
def upload(api: Api, sandbox: str, local: Path, remote: str, user: str | None) -> None:
    """Copy a file or a directory into a sandbox.

    If REMOTE is a directory, or ends in /, the copy goes inside it. Files that exist are replaced.
    """
    guest = Guest.running(api, sandbox, user)
    existing = _described(guest, remote)
    if remote.endswith("/") or (existing and _is_directory(existing)):
        remote = posixpath.join(remote, os.path.basename(os.path.abspath(local)))
    remote = _upload_directory(guest, local, remote) if local.is_dir() else _upload_file(guest, local, remote)
    display.say(f"Uploaded {local} to {remote}")


def _upload_file(guest: Guest, local: Path, remote: str) -> str:
    query, headers = {"path": remote, "username": guest.user}, {"Content-Type": "application/octet-stream"}
    with (
        local.open("rb") as file,
        guest.envd.open("POST", "/files", streams.reading(file, local.name), query, headers) as reply,
    ):
        written: str = guest.envd.decode(reply)[0]["path"]
    if local.stat().st_mode & 0o100:
        _busybox(guest, ["chmod", "+x", written])
    return written


def _upload_directory(guest: Guest, local: Path, remote: str) -> str:
    from agentenv.cli import archives

    with archives.packed(local) as archive:
        made: str = (_described(guest, remote) or guest.files("MakeDir", path=remote)["entry"])["path"]
        _busybox(guest, ["tar", "-xo", "-C", made], streams.reading(archive, local.name))
    return made


def _busybox(guest: Guest, command: list[str], chunks: Iterable[bytes] = ()) -> None:
    with closing(Process(guest, [BUSYBOX, *command], stdin=bool(chunks))) as process:
        if chunks:
            try:
                process.send_all(iter(chunks))
                process.close_input()
            except Failure as failure:
                if may_pass(failure):  # Otherwise it has ended, and says why.
                    raise
        said = b""
        for _, data in process.output():
            said = (said + data)[-COMPLAINT_BYTES_MAX:]
    if process.exit_code:
        raise Failure(said.decode(errors="replace").strip() or f"{command[0]} ended with {process.exit_code}")


@click.command()
@options.sandbox
@click.argument("remote")
@click.argument("local", default=".")
@options.user
@click.option("--force", is_flag=True, help="Replace files that exist.")
@click.pass_obj
def download(api: Api, sandbox: str, remote: str, local: str, user: str | None, force: bool) -> None:
    """Copy a file or a directory out of a sandbox.

    If LOCAL is a directory, or ends in /, the copy goes inside it. Links that lead out of the copy are left out.
    """
    guest, target = Guest.running(api, sandbox, user), Path(local)
    top = guest.files("Stat", path=remote)["entry"]
    if local.endswith("/") or target.is_dir():
        # The name is the user's: a guest that could choose it could plant any file here.
        if (name := PurePosixPath(remote).name) not in ("", "..", "~"):
            target /= name
        elif not _is_directory(top) or target.exists():
            raise Failure(f"{remote!r} has no name of its own; give LOCAL as a directory that does not exist yet")
    copy = Copy(guest, top, target)
    if not force and (taken := next((path for path in copy.files | copy.links if os.path.lexists(path)), None)):
        raise Failure(f"{taken} exists; --force replaces it")
    copy.make()
    display.say(f"Downloaded {remote} to {target}")


class Copy:
    """A plan for a download. The guest is not trusted: whatever it lists, nothing is written outside the target."""

    def __init__(self, guest: Guest, top: Json, target: Path) -> None:
        self._guest, self._target = guest, target
        self._root = PurePosixPath(top.get("symlinkTarget") or top["path"])
        self.directories: dict[Path, Json] = {}
        self.files: dict[Path, Json] = {}
        self.links: dict[Path, str] = {}
        if target.exists() and not (target.is_dir() if _is_directory(top) else target.is_file()):
            raise Failure(f"{target} exists, and is not a {'directory' if _is_directory(top) else 'plain file'}")
        if _is_directory(top):
            self.directories[target] = top
            for entry in guest.files("ListDir", path=str(self._root), depth=DEPTH_MAX)["entries"]:
                self._add(entry)
        else:
            self.files[target] = top

    def make(self) -> None:
        self._target.parent.mkdir(parents=True, exist_ok=True)
        for path in sorted(self.directories):
            if path.is_symlink():
                raise Failure(f"{path} is a link, and nothing is written through one")
            path.mkdir(self.directories[path]["mode"] & 0o777 | 0o700, exist_ok=True)
        envd, total_bytes = self._guest.envd, sum(int(entry["size"]) for entry in self.files.values())
        with display.Progress(self._target.name, total_bytes) as progress:
            for path, entry in self.files.items():
                with envd.open("GET", "/files", query={"path": entry["path"], "username": self._guest.user}) as reply:
                    streams.save(progress.counting(envd.chunks(reply)), path, entry["mode"] & 0o777 | 0o600)
        for path, to in self.links.items():
            path.unlink(missing_ok=True)
            path.symlink_to(to)

    def _add(self, entry: Json) -> None:
        path, kind = self._inside(entry["path"]), entry["permissions"][:1]
        if path is None or path == self._target or path.parent not in self.directories:
            raise Failure(f"the sandbox listed {entry['path']!r}, which is not in {self._root}")
        if kind == "d":
            self.directories[path] = entry
        elif kind == "-":
            self.files[path] = entry
        elif kind == "l" and (to := self._inside(entry["symlinkTarget"])):
            self.links[path] = os.path.relpath(to, path.parent)
        else:
            what = "a link that leads outside" if kind == "l" else "neither a file nor a directory"
            display.say(f"Left out {display.printable(entry['path'])}, which is {what}", aside=True)

    def _inside(self, remote: str) -> Path | None:
        path = PurePosixPath(remote)
        is_inside = path.is_relative_to(self._root) and ".." not in path.parts and "\0" not in remote
        return self._target / path.relative_to(self._root) if is_inside else None


def _described(guest: Guest, path: str) -> Json:
    try:
        return guest.files("Stat", path=path)["entry"]
    except Refused as refusal:
        if refusal.status != 404:
            raise
        return None


def _is_directory(entry: Json) -> bool:
    return bool(entry["type"] == "FILE_TYPE_DIRECTORY")


COMMANDS = [upload, download]
