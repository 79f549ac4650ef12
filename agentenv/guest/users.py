"""Accounts, read straight from the image's files: libc would load the image's own libraries to do it."""

import os
from typing import NamedTuple

from agentenv.guest.failures import Refused, printable

_FILE_BYTES_MAX = 4 * 1024 * 1024
_ID_MAX = 2**32 - 2
_REMEMBERED_MAX = 256


class User(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str
    shell: str = ""

    def resolve(self, path: str) -> str:
        """Make a path absolute: `~` and relative paths start at home."""
        if path == "~" or path.startswith("~/"):
            path = "." + path[1:]
        return "/" + os.path.normpath(os.path.join(self.home, path)).lstrip("/")


class Accounts:
    """One version of /etc/passwd and /etc/group."""

    def __init__(self, passwd: str, group: str) -> None:
        self._users = [row for row in _rows(passwd, 6) if _is_id(row[3])] + [["root", "", "0", "0", "", "/root"]]
        self._groups = [*_rows(group, 4), ["root", "", "0", ""]]
        self._user_names = {int(row[2]): printable(row[0]) for row in reversed(self._users)}
        self._group_names = {int(row[2]): printable(row[0]) for row in reversed(self._groups)}
        self._found: dict[str, User] = {}

    def user_name(self, uid: int) -> str:
        return self._user_names.get(uid) or str(uid)

    def group_name(self, gid: int) -> str:
        return self._group_names.get(gid) or str(gid)

    def find(self, who: str) -> User:
        """`who` is `user` or `user:group`, each a name or a number.

        As in Docker, a number needs no account and then has group 0, and a group that is given is the only one.
        """
        if who not in self._found:
            if len(self._found) >= _REMEMBERED_MAX:
                self._found.clear()
            self._found[who] = self._look_up(who)
        return self._found[who]

    def _look_up(self, who: str) -> User:
        user, _, group = who.partition(":")
        name, _, uid, gid, _, home, *rest = _row(self._users, user, "user", [user, "", user, "0", "", "/"])
        if group:
            gid = _row(self._groups, group, "group", [group, "", group, ""])[2]
        memberships = {int(row[2]) for row in self._groups if not group and name in row[3].split(",")}
        return User(name, int(uid), int(gid), tuple(memberships | {int(gid)}), home or "/", ":".join(rest))


class Users:
    """Reads the files again only when they have changed."""

    def __init__(self, directory: str = "/etc") -> None:
        self._passwd, self._group = f"{directory}/passwd", f"{directory}/group"
        self._version: object = None
        self._accounts: Accounts

    def accounts(self) -> Accounts:
        version = (_version(self._passwd), _version(self._group))
        if version != self._version:
            self._accounts, self._version = Accounts(_read(self._passwd), _read(self._group)), version
        return self._accounts


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 10 and int(text) <= _ID_MAX


def _rows(text: str, fields: int) -> list[list[str]]:
    rows = (line.split(":") for line in text.split("\n"))
    return [row for row in rows if len(row) >= fields and _is_id(row[2])]


def _row(rows: list[list[str]], key: str, what: str, unlisted: list[str]) -> list[str]:
    for column in (0, 2):
        for row in rows:
            if row[column] == key:
                return row
    if not _is_id(key):
        raise Refused("unauthenticated", f"invalid {what}name: the sandbox has no {what} '{key}'")
    return unlisted


def _version(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def _read(path: str) -> str:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            return os.fsdecode(os.read(fd, min(os.fstat(fd).st_size, _FILE_BYTES_MAX)))
        finally:
            os.close(fd)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return ""
