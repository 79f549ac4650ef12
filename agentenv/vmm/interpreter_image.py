"""The code interpreter's template: the disk of `base` with Python's libraries for data, and our server running."""

import hashlib
from pathlib import Path

from agentenv import interpreter
from agentenv.guest import wire
from agentenv.vmm import base_image, debian
from agentenv.vmm.channel import Channel
from agentenv.vmm.commands import run_script

LABEL = "agentenv.code-interpreter"  # Its value is the recipe. Sandboxes, forks and snapshots inherit it.
MEMORY_MIB_MIN = 1024

_PACKAGES = [
    "python3-bs4", "python3-ipython", "python3-matplotlib", "python3-numpy", "python3-openpyxl", "python3-pandas",
    "python3-pil", "python3-requests", "python3-scipy", "python3-seaborn", "python3-sympy",
]  # fmt: skip
_ROOT = "/opt/agentenv"
_SOURCE = Path(interpreter.__file__).parent

# The restart returns once the default context is alive. It is not used, so that it is as new in every sandbox.
_FIRST_USE = f"""
set -e
post() {{ curl --silent --show-error --fail-with-body --data "$2" "http://127.0.0.1:{interpreter.PORT}$1"; }}
post /execute '{{"code": "!sleep 0\\n6 * 7"}}' | tee /dev/stderr | grep -q '"text": "42"'
post /contexts/default-python/restart ''
ls -l / | cat; sync
"""


def sources() -> list[Path]:
    return [Path(__file__), Path(base_image.__file__), *sorted(_SOURCE.glob("*.py"))]


def recipe() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources())).hexdigest()[:12]


def tree(deps: Path) -> Path:
    return debian.installed(deps, "interpreter", [*base_image.PACKAGES, *_PACKAGES], base_image.SCRIPT)


async def install(channel: Channel) -> None:
    """Copy the server into a guest that has booted the tree, and leave it ready to answer."""
    for path in _SOURCE.glob("*.py"):
        await _write(channel, f"{_ROOT}/agentenv/interpreter/{path.name}", path.read_bytes())
    await _write(channel, f"{_ROOT}/agentenv/__init__.py", b"")
    await run_script(channel, f"python3 -m compileall -q {_ROOT}", "root")
    # Python looks there only if it exists at the start.
    await run_script(channel, 'mkdir -p "$(python3 -m site --user-site)"')
    await start(channel)
    await run_script(channel, _FIRST_USE)


async def start(channel: Channel) -> None:
    """It does nothing if the server is running."""
    await run_script(channel, f"cd {_ROOT} && exec /usr/bin/python3 -m agentenv.interpreter", "root")


async def _write(channel: Channel, path: str, content: bytes) -> None:
    with channel.handle() as handle:
        await channel.call(wire.OpenWrite(handle, path, "root"), wire.Entry)
        await channel.call(wire.Write(handle, content), wire.Done)
