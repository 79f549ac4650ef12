"""A file system that is mounted nowhere. No path leads into it or out of it, and it ends with its last descriptor."""

from collections.abc import Mapping

from agentenv.files import closing_fd
from agentenv.linux import checked, libc

_SYS_FSOPEN, _SYS_FSCONFIG, _SYS_FSMOUNT = 430, 431, 432
_SET_FLAG, _SET_STRING, _CREATE = 0, 1, 6
_CLOSE_ON_EXEC = 1
NOSUID, NODEV, NOEXEC, NOATIME = 2, 4, 8, 16


def mount_detached(kind: str, options: Mapping[str, object], attributes: int = NOSUID | NODEV | NOEXEC) -> int:
    """Returns a descriptor of its root. An option that takes no value is given as None."""
    opening = libc.syscall(_SYS_FSOPEN, kind.encode(), _CLOSE_ON_EXEC)
    with closing_fd(checked(opening, f"find the file system {kind}")) as context:
        for key, value in options.items():
            command, text = (_SET_FLAG, None) if value is None else (_SET_STRING, str(value).encode())
            checked(libc.syscall(_SYS_FSCONFIG, context, command, key.encode(), text, 0), f"set {key} of a {kind}")
        checked(libc.syscall(_SYS_FSCONFIG, context, _CREATE, None, None, 0), f"make a {kind}")
        return checked(libc.syscall(_SYS_FSMOUNT, context, _CLOSE_ON_EXEC, attributes), f"mount a {kind}")
