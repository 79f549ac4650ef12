"""E2B's clients run every command in a login shell, where the /etc/profile of Debian or Alpine discards PATH."""

import os
import re
from pathlib import Path

KEPT_PATH = "AGENTENV_PATH"

_PROFILE = Path("/etc/profile")
# It sorts first, so that what the other scripts and the user's own profile add to PATH stays.
_SCRIPT = Path("/etc/profile.d/00-agentenv-path.sh")
_TEXT = f"""\
# Written by AgentENV. It gives back the PATH that /etc/profile has replaced.
PATH=${{{KEPT_PATH}:-$PATH}}
""".encode()
_REPLACES_PATH = re.compile(rb"^[^#\n]*\bPATH=(?!.*\$\{?PATH\b)", re.MULTILINE)


def guard_path() -> None:
    """An image whose profile leaves PATH alone is spared the script. One with no profile may yet get one."""
    if _PROFILE.is_file() and not _REPLACES_PATH.search(_PROFILE.read_bytes()):
        return
    if not is_path_guarded():
        _SCRIPT.parent.mkdir(parents=True, exist_ok=True)
        _SCRIPT.write_bytes(_TEXT)


def is_path_guarded() -> bool:
    return os.path.lexists(_SCRIPT)
