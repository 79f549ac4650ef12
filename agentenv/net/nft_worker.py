"""Loads rules through libnftables, a JSON line in and one out, until its input ends.

It is a process of its own because the library waits with select(), and so aborts a process that has more than 1,024
descriptors, as a server with a hundred sandboxes does.
"""

import ctypes
import json
import sys
import threading
from contextlib import suppress

from agentenv import linux


def main() -> None:
    library = ctypes.CDLL("libnftables.so.1")
    library.nft_ctx_new.restype = ctypes.c_void_p
    library.nft_ctx_get_error_buffer.restype = ctypes.c_char_p
    with open("/proc/self/ns/net") as home:
        for line in sys.stdin:
            namespace, script = json.loads(line)
            with open(namespace) as target:
                linux.setns(target.fileno(), linux.CLONE_NEWNET)
            context = ctypes.c_void_p(library.nft_ctx_new(0))
            library.nft_ctx_buffer_error(context)
            failed = library.nft_run_cmd_from_buffer(context, script.encode())
            error = library.nft_ctx_get_error_buffer(context).decode(errors="replace")
            linux.setns(home.fileno(), linux.CLONE_NEWNET)
            print(json.dumps(error if failed else None), flush=True)
            # Closing the socket waits out an RCU grace period, many times longer than the work itself.
            threading.Thread(target=library.nft_ctx_free, args=[context], daemon=True).start()


if __name__ == "__main__":
    with suppress(FileNotFoundError, BrokenPipeError):  # The server has died in the middle of a request.
        main()
