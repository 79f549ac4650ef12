"""Whether this host can run ublk devices, once its driver is loaded and set up. Every call blocks."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from agentenv.storage import ublk_kernel
from agentenv.storage.ublk_kernel import FEATURES, IDS

DEVICE_LIMIT = Path("/sys/module/ublk_drv/parameters/ublks_max")
PROGRAM_SECONDS_MAX = 60


def obstacle() -> str | None:
    """Why ublk cannot be used here, or None if it can. Loads the driver if the host has it."""
    # Before Linux 6.15 the driver's limit, 64 devices, may hold for root too. Before 6.7 it is fixed once loaded.
    is_limited = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (6, 15)
    control_path, option = ublk_kernel.CONTROL, f"ublks_max={len(IDS)}"
    if not os.path.exists(control_path):
        try_to_run("modprobe", "ublk_drv", *[option] * is_limited)
    if not os.path.exists(control_path):
        return f"there is no {control_path}; the kernel needs the module ublk_drv"
    if not os.access("/dev", os.W_OK):
        return "/dev is not writable"
    try:
        with ublk_kernel.controlling() as control:
            if control.features() & FEATURES != FEATURES:
                return "this kernel's ublk lacks recovery or user copy; Linux 6.5 has both"
    except OSError as error:
        return f"{control_path} needs root, Linux 6.5 and io_uring, which a container or a sysctl may forbid: {error}"
    if is_limited and (limit := _raise_device_limit()) < len(IDS):
        return f"the module ublk_drv allows only {limit} devices; load it with {option}"
    return None


def _raise_device_limit() -> int:
    """Returns the limit as it then is."""
    if not DEVICE_LIMIT.exists():
        return len(IDS)
    if int(DEVICE_LIMIT.read_text()) < len(IDS):
        with suppress(OSError):
            DEVICE_LIMIT.write_text(str(len(IDS)))
    return int(DEVICE_LIMIT.read_text())


def try_to_run(*command: str) -> None:
    """A program that the host may lack."""
    with suppress(OSError, subprocess.TimeoutExpired):
        environment = {"PATH": "/usr/sbin:/sbin:/usr/bin:/bin"}
        subprocess.run(command, capture_output=True, env=environment, timeout=PROGRAM_SECONDS_MAX)
