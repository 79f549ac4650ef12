"""nftables through its library, which spares each change a process and a wait."""

import ctypes
import functools
import threading

import trio

from agentenv.errors import AgentEnvError
from agentenv.net.slot import inside

ERROR_CHARACTERS_MAX = 300
_OUTPUT_HANDLES = 1 << 3
_library_in_use = threading.Lock()  # Its parser has global state.
_links_cached = threading.Lock()  # So has its listing of links, which freeing any context clears. Only the host lists.


class FirewallError(AgentEnvError):
    """The kernel refused a script, and changed nothing."""


def run(script: str, net_fd: int | None = None) -> str:
    """Run a script as one transaction, here or in another namespace, and return what it lists. Blocks."""
    library = _library()
    with _links_cached if net_fd is None else inside(net_fd), _library_in_use:
        context = ctypes.c_void_p(library.nft_ctx_new(0))
        library.nft_ctx_output_set_flags(context, _OUTPUT_HANDLES)
        library.nft_ctx_buffer_output(context)
        library.nft_ctx_buffer_error(context)
        failed = library.nft_run_cmd_from_buffer(context, script.encode())
        output: str = library.nft_ctx_get_output_buffer(context).decode(errors="replace")
        error: str = library.nft_ctx_get_error_buffer(context).decode(errors="replace")
    # Closing the context's socket waits out an RCU grace period, many times longer than the work itself.
    trio.lowlevel.start_thread_soon(lambda: _free(context), lambda _: None)
    if failed:
        raise FirewallError(f"nftables refused our rules: {error[:ERROR_CHARACTERS_MAX]}")
    return output


def _free(context: ctypes.c_void_p) -> None:
    with _links_cached:
        _library().nft_ctx_free(context)


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libnftables.so.1")
    except OSError:
        raise FirewallError("libnftables is missing; install the package libnftables1") from None
    library.nft_ctx_new.restype = ctypes.c_void_p
    library.nft_ctx_get_output_buffer.restype = ctypes.c_char_p
    library.nft_ctx_get_error_buffer.restype = ctypes.c_char_p
    return library
