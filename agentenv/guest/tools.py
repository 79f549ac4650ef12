"""Where things are on the tools drive. The kit puts them there."""

import os

TOOLS = "/run/agentenv"  # Where the drive is once the user's disk is the root.

BUSYBOX = "/usr/bin/busybox"
SHELL = "/usr/libexec/agentenv/sh"
MODPROBE = "/usr/libexec/agentenv/modprobe"


def busybox(command: str) -> None:
    """Only for as long as the tools drive is the root."""
    if os.waitpid(os.posix_spawn(BUSYBOX, command.split(), {}), 0)[1]:
        raise OSError(f"`{command}` failed")
