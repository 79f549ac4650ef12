"""Start the server in the background, unless it is running. Once this returns, the port takes connections."""

import asyncio
import errno
import os
import socket

from agentenv.interpreter import PORT, WORKDIR, api


def main() -> None:
    try:
        listener = socket.create_server(("127.0.0.1", PORT))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return
        raise
    os.environ["PYTHONUSERBASE"] = f"{WORKDIR}/.local"  # Where a command's `pip install` puts packages.
    os.environ["PATH"] += f":{WORKDIR}/.local/bin"
    os.environ["PYTHONUNBUFFERED"] = "1"  # So that what a child prints is streamed too.
    if os.fork() == 0:
        os.setsid()
        null = os.open(os.devnull, os.O_RDWR)
        for fd in (0, 1, 2):
            os.dup2(null, fd)
        asyncio.run(api.serve(listener))


main()
