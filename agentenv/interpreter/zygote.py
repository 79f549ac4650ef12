"""Does the slow imports once, then forks a kernel for each context. The server asks on stdin, which is a socket."""

import gc
import json
import os
import re
import site
import socket
import sys
from contextlib import suppress
from typing import NoReturn

from agentenv.interpreter.kernel import Kernel
from agentenv.interpreter.languages import ZYGOTE_MESSAGE_BYTES_MAX


def main() -> None:
    server = socket.socket(fileno=0)
    packages = _installed()
    kernel = Kernel()
    kernel.rehearse()
    gc.collect()
    gc.freeze()  # A collection writes to every object, which would unshare those pages in each fork.
    while True:
        message, fds, _, _ = socket.recv_fds(server, ZYGOTE_MESSAGE_BYTES_MAX, 3)
        if not message:
            return
        request, answer = json.loads(message), None
        with suppress(OSError):
            if "reap" in request:
                answer = os.waitstatus_to_exitcode(os.waitpid(request["reap"], 0)[1])
            elif (answer := os.fork()) == 0:
                server.detach()
                _become_kernel(kernel, request["fork"], fds, _installed() ^ packages)
        for fd in fds:
            os.close(fd)
        server.send(str(answer).encode())


def _become_kernel(kernel: Kernel, cwd: str, fds: list[int], changed_packages: set[str]) -> NoReturn:
    try:
        os.setsid()
        for target, fd in enumerate(fds):
            os.dup2(fd, target)
            os.close(fd)
        if any(re.split(r"[-.]", name)[0] in sys.modules for name in changed_packages):
            # pip has replaced something that is imported here, and the two versions would be mixed.
            os.execv(sys.executable, [sys.executable, "-m", "agentenv.interpreter.kernel", cwd])
        kernel.serve(cwd)
    finally:
        os._exit(1)


def _installed() -> set[str]:
    names: set[str] = set()
    for directory in (site.getusersitepackages(), site.getsitepackages()[0]):
        with suppress(OSError):
            names.update(os.listdir(directory))
    return names


main()
