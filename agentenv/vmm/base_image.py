"""The disk of the `base` template: Debian 13 with what E2B's clients expect, made without a container registry."""

from pathlib import Path

from agentenv.vmm import debian

USER = "user"
# As in images. Each sync moves on in the journal, so in time a sandbox's disk holds all of it, and its memory too.
JOURNAL_MIB = 32

PACKAGES = [
    "adduser", "ca-certificates", "curl", "git", "iproute2", "less", "ncurses-base", "ncurses-bin", "ncurses-term",
    "netbase", "procps", "python-is-python3", "python3", "python3-pip", "python3-venv", "sudo",
]  # fmt: skip

# Every command runs in a login shell. Debian's profile starts two programs and resets PATH; this one does neither.
_PROFILE = """\
if [ "${PS1-}" ] && [ "${BASH-}" ]; then . /etc/bash.bashrc; fi
for script in /etc/profile.d/*.sh; do if [ -r "$script" ]; then . "$script"; fi; done
unset script
"""
_USER_PROFILE = """\
if [ "${PS1-}" ] && [ "${BASH-}" ] && [ -f ~/.bashrc ]; then . ~/.bashrc; fi
PATH="$HOME/.local/bin:$PATH"
"""
SCRIPT = f"""
cat > /etc/profile <<'END'
{_PROFILE}END
tee /etc/skel/.profile /root/.profile <<'END'
{_USER_PROFILE}END
rm -f /etc/skel/.bash_logout /usr/lib/python3*/EXTERNALLY-MANAGED /etc/resolv.conf /etc/hostname
useradd --create-home --shell /bin/bash --groups sudo {USER}
echo '{USER} ALL=(ALL:ALL) NOPASSWD: ALL' > /etc/sudoers.d/{USER}
chmod 440 /etc/sudoers.d/{USER}
"""


def base_tree(deps: Path) -> Path:
    return debian.installed(deps, "base", PACKAGES, SCRIPT)


def make_disk(tree: Path, image: Path, size_mib: int) -> None:
    """Write a tree into a new, sparse ext4 image."""
    # The image starts as zeros, so the guest need not spend its first minutes clearing inode tables.
    debian.run(
        "mke2fs", "-q", "-t", "ext4", "-b", "4096", "-I", "256", "-m", "0", "-E", "assume_storage_prezeroed=1",
        "-J", f"size={JOURNAL_MIB}", "-d", tree, image, f"{size_mib}m",
    )  # fmt: skip
