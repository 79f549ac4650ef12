"""Trees made from Debian 13 packages. They are downloaded once and kept, so later starts need no network."""

import hashlib
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

import structlog

from agentenv.errors import AgentEnvError
from agentenv.files import creating

SUITE = "trixie"
log = structlog.get_logger()


def run(*command: str | Path, stdin: bytes = b"", cwd: Path | None = None) -> bytes:
    """Run a set-up tool, and say what it said if it fails."""
    env = os.environ | {"PATH": os.environ.get("PATH", "") + ":/usr/sbin:/sbin"}
    try:
        done = subprocess.run(command, input=stdin, capture_output=True, cwd=cwd, env=env, umask=0o022)
    except FileNotFoundError:
        raise AgentEnvError(f"{command[0]} is not installed; run `make setup`") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace")[-2000:]
        raise AgentEnvError(f"`{' '.join(map(str, command))[:200]}` ended with status {done.returncode}:\n{said}")
    return done.stdout


def unpacked(deps: Path, name: str, packages: Sequence[str]) -> Path:
    """The files of some packages and of all they depend on, with no installation script run."""
    tree = _bootstrapped(deps, name, ["--variant=extract", f"--include={','.join(packages)}"])
    for directory in ("bin", "sbin", "lib", "lib64"):
        if not (tree / directory).is_symlink():
            (tree / directory).symlink_to(f"usr/{directory}")
    return tree


def installed(deps: Path, name: str, packages: Sequence[str], script: str) -> Path:
    """A minimal system with these packages, in which `script` has then run as root."""
    no_manuals = [f"--dpkgopt=path-exclude=/usr/share/{kind}/*" for kind in ("man", "info", "locale")]
    hook = '--customize-hook=chroot "$1" sh -ec \'' + script.replace("'", "'\\''") + "'"
    return _bootstrapped(deps, name, ["--variant=minbase", f"--include={','.join(packages)}", *no_manuals, hook])


def _bootstrapped(deps: Path, name: str, options: list[str]) -> Path:
    tree = deps / f"{name}-{hashlib.sha256(repr((SUITE, options)).encode()).hexdigest()[:12]}"
    if not tree.exists():
        log.info("downloading Debian packages", into=tree.name)
        with creating(tree) as scratch:
            # In a mount namespace of its own, so that an interrupted run leaves nothing mounted.
            run("unshare", "--mount", "mmdebstrap", "--mode=root", "--format=directory", *options, SUITE, scratch)
            run("sync", "--file-system", scratch)
    return tree


def program(tree: Path, path: str) -> list[str]:
    """The command that runs a program of an unpacked tree on this host, with the tree's own libraries."""
    libraries = f"{tree}/usr/lib/x86_64-linux-gnu"
    return [f"{libraries}/ld-linux-x86-64.so.2", "--library-path", libraries, f"{tree}{path}"]
