"""The lab's first process. It makes the disk the root, with the outside's programs in it, and runs commands."""

import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from agentenv import linux
from tests.lab.messages import CHECKOUT_TAG, OUTSIDE, PORTS

ROOT = Path(__file__).parent.parent.parent
FIRST_COMMAND_SECONDS_MAX = 120
INTERRUPT_SECONDS_MAX = 20
_MODULES = ("kvm_amd", "ublk_drv", "tun")  # The kernel asks for others when they are needed.
_POWER_OFF = 0x4321FEDC


def make_root(shares):
    linux.mount("dev", "/dev", "devtmpfs")
    linux.mount("/dev/nvme0n1", "/mnt", "ext4", linux.MS_NOATIME, "discard")
    root = Path("/mnt")
    subprocess.run(["rm", "-rf", root / "tmp", *root.glob("cache/home-*"), *root.glob("cache/tmp*")], check=True)

    def place(path):
        (target := root / str(path)[1:]).mkdir(parents=True, exist_ok=True)
        return str(target)

    for name in ("/tmp", "/var/tmp"):
        os.chmod(place(name), 0o1777)
    for link in Path("/").iterdir():
        if link.is_symlink() and not (root / link.name).is_symlink():
            (root / link.name).symlink_to(link.readlink())
    linux.mount("/", place(OUTSIDE), flags=linux.MS_BIND)
    linux.mount(CHECKOUT_TAG, place(ROOT), "virtiofs")
    linux.mount(place("/cache"), place(ROOT / ".cache"), flags=linux.MS_BIND)
    for share in shares:
        if not Path(share).is_relative_to(ROOT / ".cache") and share != str(ROOT):
            linux.mount(share, place(share), flags=linux.MS_BIND)
    for kind, target in (
        ("devtmpfs", "/dev"), ("devpts", "/dev/pts"), ("tmpfs", "/dev/shm"), ("tmpfs", "/run"), ("proc", "/proc"),
        ("sysfs", "/sys"), ("cgroup2", "/sys/fs/cgroup"),
    ):  # fmt: skip
        linux.mount(kind, place(target), kind)
    os.chdir(root)
    linux.pivot_root(".", ".")
    linux.detach_mount(".")
    os.chdir("/")
    os.symlink("/proc/self/fd", "/dev/fd")
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.symlink(f"/proc/self/fd/{number}", f"/dev/{name}")


def start_drivers():
    Path("/proc/sys/kernel/modprobe").write_text(f"{OUTSIDE}/modprobe")
    subprocess.run([OUTSIDE / "modprobe", "--all", *_MODULES], check=True)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def link_cache(links):
    """Show in the lab's `.cache` what was made outside."""
    for name, target in links.items():
        link = ROOT / ".cache" / name
        if not os.path.lexists(link):
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(f"{OUTSIDE}{target}")


class Commands:
    def __init__(self):
        self.running = set()
        self.power_off_at = time.monotonic() + FIRST_COMMAND_SECONDS_MAX

    def serve(self, path):
        with open(path, "r+b", buffering=0) as port:
            while True:
                # A write waits for the outside to connect; until then a read would only find the end.
                with suppress(ValueError):
                    _send(port, ready=True)
                    request = json.loads(_read_line(port))
                    self.running.add(path)
                    try:
                        link_cache(request["links"])
                        _run(port, request["command"], request["env"])
                    finally:
                        self.power_off_at = time.monotonic() + request["linger_secs"]
                        self.running.discard(path)
                    _read_line(port)  # Until the outside hangs up.

    def wait_until_idle(self):
        while self.running or time.monotonic() < self.power_off_at:
            time.sleep(0.2)


def _read_line(port):
    line = b""
    while not line.endswith(b"\n") and (more := port.read(65536)):
        line += more
    return line


def _send(port, **message):
    data = json.dumps(message).encode() + b"\n"
    while data:
        data = data[port.write(data) :]


def _run(port, command, env):
    child = subprocess.Popen(
        ["sh", "-c", 'exec "$@"', "lab", *command],
        cwd=ROOT, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, process_group=0,
    )  # fmt: skip
    with child:
        streams = {child.stdout.fileno(): 1, child.stderr.fileno(): 2}
        while True:
            ended = child.poll() is not None  # What it leaves running may keep the pipes open.
            ready = select.select([port, *streams], [], [], 0 if ended else 0.2)[0]
            if port in ready:
                return _interrupt(child)
            for fd in ready:
                if data := os.read(fd, 16384):
                    _send(port, stream=streams[fd], data=data.decode("latin-1"))
                else:
                    del streams[fd]
            if ended and not ready:
                return _send(port, status=child.returncode)


def _interrupt(child):
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=INTERRUPT_SECONDS_MAX)
        os.killpg(child.pid, signal.SIGKILL)


def main():
    os.environ["PATH"] = "/usr/sbin:/usr/bin:/sbin:/bin"
    make_root(sys.argv[1:])
    start_drivers()
    if server := os.fork():  # The first process only reaps orphans, or it would take the commands' statuses too.
        while os.wait()[0] != server:
            pass
        os.sync()
        linux.libc.reboot(_POWER_OFF)
    commands = Commands()
    for number in range(1, PORTS + 1):
        (path,) = Path("/dev").glob(f"vport*p{number}")
        threading.Thread(target=commands.serve, args=[path], daemon=True).start()
    commands.wait_until_idle()
    os._exit(0)


if __name__ == "__main__":
    main()
