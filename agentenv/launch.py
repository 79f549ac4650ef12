"""The entry point of `aenv-server`. The package can be installed without the server's dependencies, for `aenv`."""

import sys


def main() -> None:
    if sys.platform != "linux":
        sys.exit("aenv-server: the server runs only on Linux; `aenv` can talk to one from here")
    try:
        from agentenv import server
    except ModuleNotFoundError as error:
        remedy = "install AgentENV with its extra `server`, as in `pip install '.[server]'`"
        sys.exit(f"aenv-server: the Python module {error.name} is missing; {remedy}")
    server.main()
