"""Two ways into nftables. A script is one transaction in both, and both block."""

import ctypes
import functools
import subprocess
import threading

import trio

from agentenv.errors import AgentEnvError
from agentenv.net.slot import inside

ERROR_CHARACTERS_MAX = 300
_MISSING = "nftables is missing; install the package of that name"
_library_in_use = threading.Lock()  # Its parser has global state.


class FirewallError(AgentEnvError):
    """The script was refused, and changed nothing."""


def run(script: str) -> str:
    """Run `nft` and return what it lists. Listing others' rules loads iptables plug-ins: best kept out of process."""
    try:
        done = subprocess.run(["nft", "--handle", "--file", "-"], input=script, capture_output=True, text=True)
    except FileNotFoundError:
        raise FirewallError(_MISSING) from None
    if done.returncode:
        raise _refused(done.stderr)
    return done.stdout


def load(script: str, net_fd: int) -> None:
    """Change a slot's rules through the library, which spares a create the process and its wait."""
    library = _library()
    with _library_in_use, inside(net_fd):
        context = ctypes.c_void_p(library.nft_ctx_new(0))
        library.nft_ctx_buffer_error(context)
        failed = library.nft_run_cmd_from_buffer(context, script.encode())
        error = library.nft_ctx_get_error_buffer(context).decode(errors="replace")
    # Closing the context's socket waits out an RCU grace period, many times longer than the work itself.
    trio.lowlevel.start_thread_soon(lambda: library.nft_ctx_free(context), lambda _: None)
    if failed:
        raise _refused(error)


def _refused(error: str) -> FirewallError:
    return FirewallError(f"nftables refused our rules: {error[:ERROR_CHARACTERS_MAX]}")


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libnftables.so.1")
    except OSError:
        raise FirewallError(_MISSING) from None
    library.nft_ctx_new.restype = ctypes.c_void_p
    library.nft_ctx_get_error_buffer.restype = ctypes.c_char_p
    return library
