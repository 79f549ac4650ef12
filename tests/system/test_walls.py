"""What a hostile guest, or a VMM that its guest has taken over, can do to the host and to its neighbour."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest
from e2b import CommandExitException, Sandbox, SandboxException

from agentenv import linux
from agentenv.files import opened
from agentenv.guest import wire
from agentenv.net.slot import new_namespace
from agentenv.vmm import base_image, cgroups
from agentenv.vmm.console import CONSOLE_BYTES_MAX
from agentenv.vmm.jail import Jail
from tests.bare_vm import bare_vm
from tests.prepared import DEPS, ROOT
from tests.running_server import eventually

MIB = 1 << 20


@pytest.fixture(scope="module")
def pair(server):
    with Sandbox.create(timeout=900) as hostile, Sandbox.create(timeout=900) as neighbour:
        yield hostile, neighbour


@pytest.fixture
def hostile(pair):
    yield pair[0]
    assert as_root(pair[1], "head -c 1M /dev/zero > /tmp/file; sync /tmp/file; echo unharmed") == "unharmed\n"


def as_root(sandbox, command):
    return sandbox.commands.run(command, user="root", timeout=240).stdout


def probe(pid, paths=()):
    command = [sys.executable, "-m", "tests.jail_probe", str(pid), *map(str, paths)]
    return json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


def status_of(task):
    return {name: value.split() for name, _, value in (line.partition(":") for line in task.read_text().splitlines())}


# The jail


def test_a_vmm_has_a_user_and_namespaces_of_its_own_and_no_privilege(server, pair):
    pids = [server.vmm_of(each) for each in pair]
    for thread in Path(f"/proc/{pids[0]}/task").glob("*/status"):
        with suppress(FileNotFoundError, ProcessLookupError):  # An idle worker has ended.
            status = status_of(thread)
            assert (status["Seccomp"], status["NoNewPrivs"], status["Groups"]) == (["2"], ["1"], [])
            assert {int(status[f"Cap{kind}"][0], 16) for kind in ("Eff", "Prm", "Amb")} == {0}
            assert len({*status["Uid"], *status["Gid"]}) == 1
    assert Path(f"/proc/{pids[0]}/environ").read_bytes() == b""
    processes = [Path(f"/proc/{pid}") for pid in (*pids, server.process.pid)]
    assert len({status_of(each / "status")["Uid"][0] for each in processes}) == 3
    for namespace in ("net", "ipc"):
        assert len({(each / "ns" / namespace).readlink() for each in processes}) == 3


def test_a_vmm_reaches_no_other_disk_memory_socket_or_secret(server, pair):
    own, other = (server.vmm_of(each) for each in pair)
    home, theirs = server.home, Path(f"/proc/{other}")
    pair[1].commands.run("echo private > file; sync")  # So that it has a writable layer.
    files = [home / "records.db", *home.glob("secrets/**/*"), *home.glob("vms/*/*"), *home.rglob("*.data")]
    paths = [
        *files,
        *(f"/proc/{server.process.pid}/root{file}" for file in files),
        *(f"/proc/{server.process.pid}/{name}" for name in ("environ", "mem")),
        *(theirs / name for name in ("mem", "cmdline", "ns/net")),
        *(fd for fd in theirs.glob("fd/*") if not str(fd.readlink()).startswith("anon_inode")),
    ]
    by_root = probe(0, paths)["reachable"]  # A pooled VM's socket may have gone since.
    for kind in ("records.db", "/secrets/", "/monitor", "/agent", ".data", f"{other}/mem", f"{other}/fd/"):
        assert any(kind in path for path in by_root), kind
    jailed = probe(own, paths)
    assert jailed["reachable"] == []
    assert jailed["processes"] == [own]


def test_a_vmm_can_write_to_nothing_shared(server, pair):
    one, other = (probe(server.vmm_of(each)) for each in pair)
    assert set(one["writable"]) - {"/dev/kvm"} == {"/dev/null", "/dev/urandom"}
    assert not any(each["is_directory"] for each in one["descriptors"])
    theirs = {each["file"] for each in other["descriptors"]}
    # All event descriptors are one inode, and so are all taps and all handles on KVM; but each is a thing of its own.
    separate = ("anon_inode:", "/dev/net/tun", "/dev/kvm", "/dev/null")
    files = [each for each in one["descriptors"] if not each["target"].startswith(separate)]
    shared = [each for each in files if each["file"] in theirs]
    assert len(shared) >= 2  # The tools drive and the snapshot's memory.
    assert [each for each in shared if each["writable"]] == []
    on_host = [each["target"] for each in files if each["writable"] and str(server.home) in each["target"]]
    assert on_host == []
    mappings = Path(f"/proc/{server.vmm_of(pair[0])}/maps").read_text().splitlines()
    assert [line for line in mappings if " rw-s " in line and "[" not in line and "kvm-vcpu" not in line] == []


async def test_a_guests_memory_is_not_merged_or_dumped_and_has_huge_pages_unless_it_is_served(tmp_path):
    def flags_of(vm):
        mappings = Path(f"/proc/{vm.vmm.process.pid}/smaps").read_text()
        line = mappings.partition(f"\n{vm.vmm.ram_address:x}-")[2].partition("VmFlags:")[2].partition("\n")[0]
        return {"dd", "mg", "hg"} & set(line.split())

    async with bare_vm() as vm:
        assert flags_of(vm) == {"dd", "hg"}
        await vm.capture(tmp_path)
    async with bare_vm(tmp_path) as clone:  # Its memory starts where its file does, like a device of the daemon's.
        assert flags_of(clone) == {"dd"}


def test_a_jailed_program_does_not_inherit_the_servers_keyring(tmp_path):
    def search_from_the_jail():
        linux.libc.syscall(250, 1, None)  # keyctl: this thread gets a session keyring of its own.
        linux.checked(linux.libc.syscall(248, b"user", b"test", b"value", 5, -3), "add_key")
        search = "import ctypes; print(ctypes.CDLL(None).syscall(250, 10, -3, b'user', b'test', 0) > 0)"
        assert subprocess.check_output([sys.executable, "-c", search]) == b"True\n"
        with ExitStack() as stack:
            jail, net_fd = stack.enter_context(closing(Jail(base_image.base_tree(DEPS)))), new_namespace()
            stack.callback(os.close, net_fd)
            output = stack.enter_context(opened(tmp_path / "output", os.O_CREAT | os.O_WRONLY))
            os.waitpid(jail.spawn(["/usr/bin/python3", "-c", search], net_fd=net_fd, output_fd=output, fds=()), 0)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(search_from_the_jail).result()
    assert (tmp_path / "output").read_text() == "False\n"


# Limits


def cgroup_number(pid, controller, version_1, version_2):
    groups = dict(line.split(":", 2)[1:] for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines())
    for controllers, group in groups.items():
        if controller in controllers.split(","):
            return int(Path(f"/sys/fs/cgroup/{controller}{group}", version_1).read_text())
    return int(Path(f"/sys/fs/cgroup{groups['']}", version_2).read_text().split()[0])


def test_a_vmms_cgroup_limits_its_cpu_memory_and_threads(server, pair):
    pid = server.vmm_of(pair[0])
    assert cgroup_number(pid, "cpu", "cpu.cfs_quota_us", "cpu.max") == 200_000
    assert cgroup_number(pid, "memory", "memory.limit_in_bytes", "memory.max") == (520 + cgroups.VMM_MEMORY_MIB) * MIB
    assert cgroup_number(pid, "pids", "pids.max", "pids.max") == 1 + cgroups.VMM_THREADS


def test_a_fork_bomb_harms_only_its_own_sandbox(server, hostile):
    with Sandbox.create() as bombed:
        pid = server.vmm_of(bombed)
        bombed.commands.run("bomb() { bomb | bomb & }; bomb 2>/dev/null", user="root", background=True, timeout=0)
        eventually(lambda: int(bombed.files.read("/proc/loadavg").split()[3].split("/")[1]) > 200, 120)
        assert as_root(hostile, "echo answered") == "answered\n"
        assert cgroup_number(pid, "pids", "pids.current", "pids.current") <= cgroups.VMM_THREADS
    eventually(lambda: pid not in server.processes())


def test_a_memory_hog_is_killed_inside_its_guest(server, hostile):
    with pytest.raises(CommandExitException):
        as_root(hostile, "python3 -S -c 'import mmap; mmap.mmap(-1, 2 << 30, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)'")
    assert "Killed process" in as_root(hostile, "dmesg")
    assert cgroup_number(server.vmm_of(hostile), "memory", "memory.usage_in_bytes", "memory.current") > 400 * MIB


def test_a_disk_filler_fills_only_its_own_disk(server, hostile, pair):
    fill = "fallocate -l $(($(stat -f -c %a /) * 4096 - (20 << 20))) /most; head -c 1G /dev/zero 2>&1 > /rest; true"
    assert "No space left" in as_root(hostile, fill)
    assert int(as_root(pair[1], "stat -f -c %a /")) * 4096 > 4096 * MIB
    (disk,) = (fd for fd in Path(f"/proc/{server.vmm_of(hostile)}/fd").iterdir() if is_inherited_disk(fd))
    with opened(disk, os.O_WRONLY) as fd:  # Nor can its VMM make the disk grow.
        size = os.fstat(fd).st_size
        with pytest.raises(OSError, match=r"No space|Invalid|too large"):
            os.pwrite(fd, bytes(4096), size)
        with pytest.raises(PermissionError):
            os.ftruncate(fd, 2 * size)
    as_root(hostile, "rm /most /rest")


def is_inherited_disk(fd):
    flags = int(status_of(fd.parent.parent / "fdinfo" / fd.name)["flags"][0], 8)
    return fd.stat().st_size == 8192 * MIB and not flags & os.O_CLOEXEC


def test_the_console_is_bounded_and_a_full_one_stops_nothing(server, hostile):
    console = Path(f"/proc/{server.vmm_of(hostile)}/fd/1")
    as_root(hostile, f"head -c {CONSOLE_BYTES_MAX + 4096} /dev/zero | tr '\\0' x > /dev/ttyS0")
    eventually(lambda: console.read_bytes().endswith(b"xxxx"))
    assert console.stat().st_size == CONSOLE_BYTES_MAX
    assert as_root(hostile, "echo more > /dev/ttyS0; echo alive") == "alive\n"


# The channel

SPEAK_AS_THE_AGENT = """
import ctypes, os, select, sys
number = next(int(fd) for fd in os.listdir("/proc/1/fd") if "vport" in os.readlink(f"/proc/1/fd/{fd}"))
port = ctypes.CDLL(None).syscall(438, os.pidfd_open(1), number, 0)  # pidfd_getfd: a port opens only once.
data = bytes.fromhex(sys.argv[1])
os.write(port, data)
while "endlessly" in sys.argv:
    select.select([], [port], [])
    try:
        os.write(port, data * 1000)
    except BlockingIOError:
        pass
"""
UNASKED = wire.frame(1 << 40, wire.Done())


def speak_as_the_agent(sandbox, data, how=""):
    """Starts once the command's own start has been answered, which it would otherwise cut into."""
    sandbox.files.write("/tmp/speak.py", SPEAK_AS_THE_AGENT)
    script = f"read go; sleep 0.1; python3 -S /tmp/speak.py {data.hex()} {how}"
    command = sandbox.commands.run(script, user="root", stdin=True, background=True, timeout=120)
    with suppress(SandboxException):  # On a busy host the breach may overtake this answer.
        sandbox.commands.send_stdin(command.pid, "\n")
    return command


def breaches(server, sandbox):
    return [line for line in server.log.splitlines() if "broke the protocol" in line and sandbox.sandbox_id in line]


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"\xa5\xff\xff\xff\xff", "over the limit"), (b"\xa5\x01\0\0\0\xc1\x5a", "malformed"), (UNASKED, "unasked")],
    ids=["oversized", "malformed", "unasked"],
)
def test_root_speaking_as_the_agent_ends_that_channel_and_a_new_one_carries_on(server, hostile, data, cause):
    assert speak_as_the_agent(hostile, data).wait().exit_code == 0
    assert cause in breaches(server, hostile)[-1]
    assert as_root(hostile, "echo again") == "again\n"


def test_endless_frames_disturb_no_neighbour_and_do_not_save_their_sandbox(server, pair):
    bystander = pair[1].commands.run("read line; echo $line", stdin=True, background=True, timeout=120)
    with Sandbox.create() as flooder:
        pid, flood = server.vmm_of(flooder), speak_as_the_agent(flooder, UNASKED, "endlessly")
        eventually(lambda: len(breaches(server, flooder)) >= 1, 120)
        pair[1].commands.send_stdin(bystander.pid, "still here\n")
        assert bystander.wait().stdout == "still here\n"
        flood.disconnect()
    eventually(lambda: pid not in server.processes())
    assert breaches(server, pair[1]) == []
