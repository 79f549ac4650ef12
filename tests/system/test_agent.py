"""The agent in a real guest, driven over its channel."""

import hashlib
import random
import signal
import stat
import time
from contextlib import contextmanager

import pytest
import trio

from agentenv.guest import processes, wire
from agentenv.vmm.channel import GuestError
from tests.guest_driver import running_guest
from tests.running_server import eventually

MIB = 1024 * 1024


@pytest.fixture(scope="module")
def guest():
    with running_guest() as guest:
        yield guest
        assert "agent:" not in guest.vm.console()  # Where it reports its own bugs.


@contextmanager
def refused(code, words=None):
    with pytest.raises(GuestError, match=words) as caught:
        yield
    assert caught.value.reason == code


def text_of(output):
    return b"".join(data for _, data in output.chunks)


def numbers(count):
    """What `seq` prints."""
    return "".join(f"{number}\n" for number in range(1, count + 1)).encode()


def wait_until_ended(guest, pid):
    while pid in dict(guest.call(wire.ListProcesses(), wire.Processes).running):
        time.sleep(0.05)


def upload(guest, path, data, user=None, **options):
    handle, entry = guest.open(wire.OpenWrite, path, user, expected=wire.Entry, **options)
    try:
        for at in range(0, len(data), wire.CHUNK_BYTES_MAX):
            guest.call(wire.Write(handle, data[at : at + wire.CHUNK_BYTES_MAX]))
    finally:
        guest.call(wire.Close(handle))
    return entry


def read_to_end(guest, handle):
    data = b"".join(iter(lambda: guest.call(wire.Read(handle), wire.Data).data, b""))
    guest.call(wire.Close(handle))
    return data


def listing(guest, path, depth=1):
    handle, _ = guest.open(wire.OpenDir, path, None, depth)
    batches = list(iter(lambda: guest.call(wire.Read(handle), wire.Entries).entries, []))
    guest.call(wire.Close(handle))
    return [entry for batch in batches for entry in batch]


def watch(guest, path, *, recursive=False, entries=False, lasting=False):
    guest.call(wire.MakeDir(path, None), wire.Entry)
    handle = random.getrandbits(62)
    guest.call(wire.Watch(handle, path, None, recursive, entries, lasting))
    return handle


def events(guest, handle):
    return [(event.name, event.kind) for event in guest.call(wire.ReadEvents(handle, False), wire.FileEvents).events]


# The machine


def test_the_guest_is_an_ordinary_linux_machine(guest):
    assert guest.shell("sudo hostname; getent hosts bare; cat /etc/resolv.conf <(echo fd) >/dev/stdout").split() == [
        *("bare", "127.0.1.1", "bare", "nameserver", "169.254.0.22", "fd")
    ]
    assert "169.254.0.22 dev eth0 lladdr 02:00:00:00:00:01 PERMANENT" in guest.shell("touch /dev/shm/x; ip neighbour")


def test_a_command_inherits_nothing_of_the_agent(guest):
    assert guest.shell("ps -o ni=,cls= $$").split() == ["0", "TS"]
    assert guest.shell("ls /proc/self/fd").split() == ["0", "1", "2", "3"]
    masks = guest.shell("exec grep -E 'SigBlk|SigIgn|CapEff|CapPrm' /proc/self/status").split()[1::2]
    assert [int(mask, 16) & ~(0b11 << 31) for mask in masks] == [0] * 4  # glibc keeps two signals for itself.


def test_the_agent_loads_nothing_from_the_users_root_and_survives_signals(guest):
    script = "kill -INT 1; kill -TERM 1; kill -KILL 1; awk '$6 ~ /^\\// {print $6}' /proc/1/maps"
    mapped = guest.shell(script, user="root").split()
    assert mapped
    assert all(path.startswith("/run/agentenv/") for path in mapped)


def test_an_idle_agent_never_wakes(guest):
    guest.run("true", deadline_ms=700)  # Its timer would fire between the two samples.
    switches = "grep ^voluntary /proc/1/status"
    before, after = guest.shell(f"sleep 0.3; echo $({switches}; sleep 0.7; {switches})").split()[1::2]
    assert after == before


def test_usage_follows_the_guest(guest):
    before = guest.call(wire.Measure(), wire.Usage)
    guest.shell("fallocate -l 64M /tmp/large")
    after = guest.call(wire.Measure(), wire.Usage)
    guest.call(wire.Remove("/tmp/large", None))
    assert after.disk_used - before.disk_used >= 64 * MIB
    assert before.cpu_busy < after.cpu_busy <= after.cpu_total
    assert 0 < after.memory_used < after.memory_total < 512 * MIB


# Commands


def test_a_command_has_its_streams_environment_and_exit_code(guest):
    guest.wake(wire.Identity("bare", {"A": "sandbox", "B": "sandbox"}, "user", "/var"))
    result = guest.run("echo $A $B $HOME $PWD; echo é >&2; cat; exit 3", env={"B": "call"})
    guest.wake()
    assert result == (b"sandbox call /home/user /var\n", "é\n".encode(), b"", wire.Exit(3))


@pytest.mark.parametrize(
    ("user", "expected"),
    [
        (None, "1000 1000 27 /home/user"),
        ("0", "0 0 /root"),
        ("nobody:sudo", "65534 27 /"),
        ("4321:8765", "4321 8765 /"),
    ],
)
def test_a_user_is_a_name_or_a_number(guest, user, expected):
    assert guest.shell("echo $(id -u) $(id -G) $PWD", user=user) == expected


def test_a_command_that_cannot_start_says_why(guest):
    with refused("unauthenticated", "nemo"):
        guest.run("true", user="nemo")
    with refused("invalid_argument", "/nowhere"):
        guest.run("true", cwd="/nowhere")
    with refused("permission_denied", "/root"):
        guest.run("true", cwd="/root")
    with refused("invalid_argument", "zero byte"):
        guest.run("echo \0")
    with refused("invalid_argument", "too long"):
        guest.run("#" * 200_000)
    with refused("not_found", "no-such-program"):
        guest.open(wire.Start, wire.Command("no-such-program", [], {}), None, expected=wire.Following)


def test_an_image_without_bash_gets_sh(guest):
    guest.call(wire.Move("/bin/bash", None, "/bin/bash.away"), wire.Entry)
    try:
        guest.call(wire.WarmUp())
        assert guest.shell("echo $0") == "/bin/sh"
    finally:
        guest.call(wire.Move("/bin/bash.away", None, "/bin/bash"), wire.Entry)


def test_input_arrives_whole_and_in_order(guest):
    data = random.Random(1).randbytes(MIB)
    handle, pid = guest.start("sleep 0.1; md5sum", stdin=True, tag="digest")
    writes = [guest.ask(wire.Input("digest", data[at : at + MIB // 4], False)) for at in range(0, MIB, MIB // 4)]
    with refused("internal", "no terminal"):
        guest.call(wire.Input(pid, b"", True))
    guest.call(wire.CloseInput(pid))
    assert [guest.wait(write) for write in writes] == [wire.Done()] * 4
    assert guest.finish(handle).stdout.split()[0].decode() == hashlib.md5(data).hexdigest()


@pytest.mark.parametrize("terminal", [None, (80, 24)])
def test_input_that_is_never_read_fails_when_the_command_ends(guest, terminal):
    handle, pid = guest.start("sleep 0.2", stdin=True, terminal=terminal)
    with pytest.raises(GuestError):
        guest.call(wire.Input(pid, b"line\n" * 100_000, bool(terminal)))
    assert guest.finish(handle).exit == wire.Exit(0)


def test_a_terminal_can_be_resized_and_interrupted(guest):
    handle, pid = guest.start("stty size; read; stty size </dev/tty; exec sleep 60", terminal=(80, 24))

    def expect(text):
        seen = b""
        while text not in seen:
            seen += text_of(guest.next_output(handle))

    expect(b"24 80")
    guest.call(wire.Resize(pid, (100, 30)))
    guest.call(wire.Input(pid, b"\n", True))
    expect(b"30 100")
    time.sleep(0.1)
    guest.call(wire.Input(pid, b"\x03", True))
    assert guest.finish(handle).exit == wire.Exit(-signal.SIGINT)


def test_the_end_waits_for_a_child_that_holds_the_output(guest):
    assert guest.shell("(sleep 0.2; echo late) & echo early") == "early\nlate"


def test_a_signal_cuts_that_wait_short(guest):
    handle, pid = guest.start("sleep 5 & echo started; wait")
    guest.next_output(handle)
    guest.call(wire.Signal(pid, signal.SIGKILL))
    assert guest.wait(guest.ask(wire.ReadOutput(handle), wire.Output), 3).exit == wire.Exit(-signal.SIGKILL)
    assert guest.run(f"kill -0 {pid}").exit.code == 1
    with refused("not_found"):
        guest.call(wire.Signal(pid, signal.SIGKILL))


def test_a_deadline_ends_the_whole_tree_and_keeps_the_output(guest):
    started = time.monotonic()
    result = guest.run("setsid sleep 987 & echo partial; sleep 987", deadline_ms=700)
    assert 0.7 <= time.monotonic() - started < 3
    assert (result.stdout, result.exit) == (b"partial\n", wire.Exit(-signal.SIGKILL, "deadline"))
    assert guest.run("pgrep -xf 'sleep 987'").exit == wire.Exit(1)


def test_a_daemon_outlives_its_command_and_is_reaped(guest):
    pid = guest.shell("sleep 986 >/dev/null 2>&1 & echo $!", deadline_ms=500)
    guest.run("sleep 9", deadline_ms=600)  # It must not have been given the daemon's cgroup.
    guest.shell(f"kill {pid}; while [ -e /proc/{pid} ]; do sleep 0.02; done", deadline_ms=5000)


def test_running_out_of_memory_fails_only_that_command(guest):
    assert guest.run("dd if=/dev/zero of=/dev/null bs=600M count=1").exit.cause == "out_of_memory"
    assert guest.run("exit 1").exit == wire.Exit(1)


def test_a_cgroup_that_a_command_has_divided_is_not_reused(guest):
    enter = "cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)"
    guest.shell(f"{enter}; mkdir in; echo $$ >in/cgroup.procs; echo +memory >cgroup.subtree_control", user="root")
    assert guest.shell("echo fine") == "fine"


def test_a_command_at_its_process_limit_leaves_room_for_the_next(guest):
    limits = "cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup); cat pids.max ../pids.max /proc/sys/kernel/threads-max"
    command, everyone, kernel = map(int, guest.shell(limits).split())
    assert command + 100 < everyone < kernel - 100


# Output


def test_a_slow_follower_makes_the_writer_wait_and_misses_nothing(guest):
    handle, pid = guest.start("seq 1800000")
    time.sleep(1.5)
    assert pid in dict(guest.call(wire.ListProcesses(), wire.Processes).running)
    assert guest.finish(handle).stdout == numbers(1_800_000)


def test_without_a_follower_only_the_oldest_output_is_lost(guest):
    handle, pid = guest.start("seq 1800000")
    guest.call(wire.Close(handle))
    wait_until_ended(guest, pid)
    handle, following = guest.open(wire.Follow, pid, expected=wire.Following)
    first = guest.next_output(handle)
    kept = text_of(first) + guest.finish(handle).stdout
    assert following.offset == 0 < first.offset
    assert kept == numbers(1_800_000)[first.offset :]
    assert processes.OUTPUT_BYTES_MAX - MIB < len(kept) <= processes.OUTPUT_BYTES_MAX


def test_floods_do_not_cost_another_command_its_output(guest):
    pids = []
    for text in ["echo precious", *["dd if=/dev/zero bs=1M count=8 status=none"] * 6]:
        handle, pid = guest.start(text)
        guest.call(wire.Close(handle))
        wait_until_ended(guest, pid)
        pids.append(pid)
    kept = [guest.finish(guest.open(wire.Follow, pid, expected=wire.Following)[0]).stdout for pid in pids]
    assert kept[0] == b"precious\n"
    assert processes.ALL_OUTPUT_BYTES_MAX / 2 < sum(map(len, kept)) <= processes.ALL_OUTPUT_BYTES_MAX


def test_following_goes_on_from_the_first_unconfirmed_byte(guest):
    handle, pid = guest.start("echo one; read; echo two; exit 7", stdin=True)
    assert text_of(guest.next_output(handle)) == b"one\n"
    guest.call(wire.Input(pid, b"\n", False))
    assert text_of(guest.next_output(handle)) == b"two\n"
    guest.call(wire.Close(handle))

    handle, following = guest.open(wire.Follow, pid, expected=wire.Following)
    assert (following.offset, text_of(guest.next_output(handle))) == (4, b"two\n")
    guest.call(wire.Close(handle, 6))
    for offset, rest in [(None, b"o\n"), (1, b"ne\ntwo\n")]:
        result = guest.finish(guest.open(wire.Follow, pid, offset, expected=wire.Following)[0])
        assert (result.stdout, result.exit) == (rest, wire.Exit(7))
    with refused("invalid_argument", "offset 9"):
        guest.open(wire.Follow, pid, 9, expected=wire.Following)


def test_closing_a_handle_answers_what_waits_on_it(guest):
    handle, pid = guest.start("exec sleep 60")
    waiting = guest.ask(wire.ReadOutput(handle), wire.Output)
    guest.call(wire.Close(handle))
    with refused("unavailable"):
        guest.wait(waiting)
    with refused("not_found"):
        guest.next_output(handle)
    guest.call(wire.Signal(pid, signal.SIGKILL))


# Files


def test_a_file_makes_the_round_trip(guest):
    data, name = random.Random(2).randbytes(3 * MIB + 1), "new dir/100% + 漢字 🎉"
    upload(guest, name, b"earlier", metadata={"stale": "yes"})
    upload(guest, f"~/{name}", data, metadata={"kind": "test"})
    guest.call(wire.Move(name, None, "/tmp/made/link target"), wire.Entry)
    guest.shell("ln -s '/tmp/made/link target' /tmp/link")
    handle, entry = guest.open(wire.OpenRead, "/tmp/link", None, expected=wire.Entry)
    guest.call(wire.Seek(handle, 5))
    assert read_to_end(guest, handle) == data[5:]
    assert (entry.kind, entry.size, entry.mode) == ("file", len(data), stat.S_IFLNK | 0o644)
    assert (entry.link_target, entry.metadata) == ("/tmp/made/link target", {"kind": "test"})
    assert guest.shell("stat -c '%U %G %a' /tmp/made /tmp/made/*") == "user user 755\nuser user 644"


def test_file_requests_say_what_is_in_the_way(guest):
    guest.shell("mkfifo /tmp/fifo")
    for path in ("/tmp/fifo", "/dev/zero", "/tmp"):
        for kind in (wire.OpenRead, wire.OpenWrite):
            with refused("invalid_argument", path):
                guest.open(kind, path, None, expected=wire.Entry)
    for code, request in [
        ("not_found", wire.Stat("/missing", None)),
        ("not_found", wire.Stat("/etc/passwd/below", None)),
        ("not_found", wire.Move("/missing", None, "/tmp/never/made")),
        ("not_found", wire.Stat("/tmp/never", None)),
        ("already_exists", wire.MakeDir("/tmp", None)),
        ("invalid_argument", wire.MakeDir("/etc/passwd/below", None)),
        ("invalid_argument", wire.OpenDir(1, "/etc/passwd", None, 1)),
        ("invalid_argument", wire.Stat("a\0b", None)),
        ("invalid_argument", wire.Remove("", None)),
        ("unauthenticated", wire.Stat("/", "nemo")),
    ]:
        with refused(code):
            guest.call(request, wire.Entry)


def test_a_full_disk_is_no_space(guest):
    guest.shell("mkdir /small; mount -t tmpfs -o size=64k small /small", user="root")
    with refused("no_space"):
        upload(guest, "/small/file", bytes(MIB))


def test_a_listing_is_depth_first_and_bears_any_name(guest):
    guest.shell(r"mkdir -p /tmp/t/a/b/c /tmp/t/a-; cd /tmp/t; touch $'\xff'; ln -s a link; ln -s gone x")
    assert [(entry.path.removeprefix("/tmp/t/"), entry.kind) for entry in listing(guest, "/tmp/t", 2)] == [
        *[(name, "directory") for name in ("a", "a/b", "a-", "link")],
        ("x", "symlink"),
        ("\ufffd", "file"),
    ]


def test_large_listings_and_removals_let_other_requests_pass(guest):
    guest.shell("mkdir -p /tmp/many/kept; cd /tmp/many; touch {1..1200} kept/file; mv kept ..; ln -s ../kept link")
    assert len(listing(guest, "/tmp/many", 9)) == 1201
    removal = guest.ask(wire.Remove("/tmp/many", None))
    guest.call(wire.Stat("/tmp/many", None), wire.Entry)
    guest.wait(removal)
    guest.call(wire.Remove("/tmp/many", None))
    assert guest.shell("ls -d /tmp/many* /tmp/kept/* 2>/dev/null; true") == "/tmp/kept/file"


def test_an_upload_is_exactly_three_events(guest):
    handle = watch(guest, "/tmp/watched", entries=True)
    upload(guest, "/tmp/watched/file", b"text", metadata={"a": "1", "b": "2"})
    assert events(guest, handle) == [("file", "create"), ("file", "chmod"), ("file", "write")]
    waiting = guest.ask(wire.ReadEvents(handle, True), wire.FileEvents)
    guest.shell(r"mkdir /tmp/watched/$'\xff'")
    (event,) = guest.wait(waiting).events
    assert (event.name, event.entry.kind) == ("\ufffd", "directory")
    guest.call(wire.Close(handle))


def test_a_recursive_watch_covers_new_and_renamed_directories(guest):
    handle = watch(guest, "/tmp/deep", recursive=True)
    upload(guest, "/tmp/deep/a/b/file", b"text")
    assert {("a", "create"), ("a/b/file", "create"), ("a/b/file", "write")} <= set(events(guest, handle))
    guest.call(wire.Move("/tmp/deep/a", None, "/tmp/deep/z"), wire.Entry)
    guest.call(wire.Remove("/tmp/deep/z/b/file", None))
    assert events(guest, handle) == [("a", "rename"), ("z", "create"), ("z/b/file", "remove")]
    guest.call(wire.Close(handle))


# Ports

ECHO_SERVER = """exec python3 -S -c '
import _socket as s, os
for family, address in (s.AF_INET, "127.0.0.1"), (s.AF_INET6, "::1"), (s.AF_INET, "169.254.0.21"):
    server = s.socket(family); server.bind((address, 0)); server.listen()
    os.write(1, b"%d" % server.getsockname()[1])
    with open(server._accept()[0], "rb") as reader:
        os.write(reader.fileno(), reader.read(1 << 20))
'"""


def test_dial_finds_a_server_on_any_of_the_guests_addresses(guest):
    server, _ = guest.start(ECHO_SERVER)
    data = random.Random(3).randbytes(MIB)
    for _ in range(3):
        handle, _ = guest.open(wire.Dial, int(text_of(guest.next_output(server))))
        guest.ask(wire.Write(handle, data[: MIB // 2]))
        guest.ask(wire.Write(handle, data[MIB // 2 :]))
        assert read_to_end(guest, handle) == data
    assert guest.finish(server).exit == wire.Exit(0)
    with refused("unavailable", "port 9"):
        guest.open(wire.Dial, 9)


# Sessions, pauses and clones


def test_a_quiet_agent_sends_nothing_and_frozen_time_does_not_count(guest):
    handle, _ = guest.start("sleep 0.2; echo done", deadline_ms=900)
    removed = guest.ask(wire.ReadEvents(watcher := watch(guest, "/tmp/quiet"), True), wire.FileEvents)
    guest.call(wire.Quiesce(flush_disk=True))  # Behind the channel's back, so that it goes on sending.
    guest.ask(wire.Remove("/tmp/quiet", None))
    with pytest.raises(trio.TooSlowError):
        guest.wait(removed, 1.2)
    guest.wake()
    assert guest.wait(removed).events == [wire.FileEvent(".", "remove")]
    assert guest.finish(handle) == (b"done\n", b"", b"", wire.Exit(0))
    guest.call(wire.Close(watcher))


def test_a_process_that_moves_to_the_top_of_the_cgroups_is_still_frozen(guest):
    group = "/sys/fs/cgroup/runtime"
    handle, pid = guest.start(f"mkdir {group}; echo 0 >{group}/cgroup.procs; echo moved; exec sleep 600", user="root")
    guest.next_output(handle)
    guest.quiesce()
    guest.reconnect()  # The agent speaks again, but thaws nothing.

    def is_frozen():
        events, _ = guest.open(wire.OpenRead, f"{group}/cgroup.events", None, expected=wire.Entry)
        return b"populated 1\nfrozen 1" in read_to_end(guest, events)

    try:
        eventually(is_frozen)
    finally:
        guest.wake()
        guest.call(wire.Signal(pid, signal.SIGKILL))


def test_wake_sets_the_clock_and_the_name_and_keeps_the_users_hosts(guest):
    guest.shell("echo 127.0.0.9 mine >>/etc/hosts", user="root")
    guest.call(wire.Wake(2 * 10**18, bytes(32), wire.Identity("a-longer-name", {}, "root", None)))
    assert guest.shell("echo ${EPOCHSECONDS%??} $HOSTNAME $USER") == "20000000 a-longer-name root"
    guest.wake()
    hosts = guest.shell("cat /etc/hosts")
    assert ("mine" in hosts, "bare" in hosts, "longer" in hosts) == (True, True, False)


def test_a_new_host_finds_commands_and_lasting_watchers_after_any_cut(guest):
    lasting, passing = watch(guest, "/tmp/lasting", lasting=True), watch(guest, "/tmp/passing")
    _, pid = guest.start("echo before; until [ -e /tmp/lasting/go ]; do sleep 0.05; done; echo after")
    cut = wire.frame(1, wire.OpenWrite(1, "/tmp/cut", None))
    for size in (3, len(cut) - 1):
        guest.ask(wire.ReadEvents(lasting, True), wire.FileEvents)
        guest.reconnect(last_bytes=cut[:size])
    guest.shell("[ ! -e /tmp/cut ] && mkdir /tmp/lasting/go")
    assert guest.finish(guest.open(wire.Follow, pid, expected=wire.Following)[0]).stdout == b"before\nafter\n"
    assert events(guest, lasting) == [("go", "create")]
    with refused("not_found"):
        events(guest, passing)
    guest.call(wire.Close(lasting))


def test_an_agent_without_a_host_does_not_spin_even_with_answers_unsent(guest):
    upload(guest, "/tmp/bulk", bytes(12 * MIB))
    handle, _ = guest.open(wire.OpenRead, "/tmp/bulk", None, expected=wire.Entry)
    sample = "read -a s </proc/1/stat; t=$((s[13] + s[14] - t))"
    _, pid = guest.start(f"sleep 0.4; {sample}; sleep 0.5; {sample}; echo $t")
    guest.reconnect(last_bytes=wire.frame(1, wire.Read(handle)) * 24, away_seconds=1.2)
    assert int(guest.finish(guest.open(wire.Follow, pid, expected=wire.Following)[0]).stdout) < 15  # Of 50 ticks.


def test_many_commands_leave_nothing_behind_in_the_agent(guest):
    def held():
        return guest.shell("set -- /proc/1/fd/*; echo $#; set -- /sys/fs/cgroup/*/; echo $#", user="root").split()

    before = held()
    for number in range(24):
        guest.run("echo", stdin=number % 3 == 1, terminal=(80, 24) if number % 3 == 2 else None)
        with refused("permission_denied"):
            guest.run("true", cwd="/root", stdin=True)
    assert all(int(now) <= int(then) for now, then in zip(held(), before, strict=True))


def test_a_waiting_clone_is_primed_without_a_trace_and_a_working_one_is_left_alone(guest, tmp_path):
    guest.capture(tmp_path)
    with running_guest(tmp_path) as clone:

        def read(path):
            return read_to_end(clone, clone.open(wire.OpenRead, path, None, expected=wire.Entry)[0])

        clone.wake()
        upload(clone, "/tmp/count", b"#!/bin/sh\necho >> /tmp/runs\n")
        clone.shell("install -m 666 /dev/null /tmp/runs; install /tmp/count /bin/bash", user="root")
        clone.call(wire.Prime())
        assert read("/tmp/runs") == b""

        clone.reconnect()
        last_pid = read("/proc/sys/kernel/ns_last_pid")
        clone.call(wire.Prime())
        assert (read("/tmp/runs"), read("/proc/sys/kernel/ns_last_pid")) == (b"\n", last_pid)
        assert clone.call(wire.ListProcesses(), wire.Processes) == wire.Processes([])


def test_shell_is_exported_only_where_it_is_bash(guest):
    assert [guest.shell("printenv SHELL; :", user=user) for user in ("user", "nobody")] == ["/bin/bash", ""]


def test_a_warm_clone_equals_a_cold_one(guest, tmp_path):
    _, pid = guest.start("read; head -c 16 /dev/urandom", stdin=True)
    guest.capture(tmp_path)
    with running_guest(tmp_path) as clone:

        def state():
            handle, _ = clone.open(wire.OpenRead, "/proc/sys/kernel/ns_last_pid", None, expected=wire.Entry)
            files = [entry for path in ("/tmp", "/run", "/dev/shm") for entry in listing(clone, path)]
            return read_to_end(clone, handle), files, clone.call(wire.ListProcesses(), wire.Processes)

        upload(clone, "/etc/profile.d/trace.sh", b"touch /tmp/rehearsed\n")
        clone.call(wire.Input(pid, b"\n", False))
        cold = state()
        clone.call(wire.WarmUp())
        assert state() == cold  # The command is still frozen, though it has its input.
        with refused("unavailable", "frozen"):
            clone.run("true")
        clone.wake()
        guest.call(wire.Input(pid, b"\n", False))
        drawn = [one.finish(one.open(wire.Follow, pid, expected=wire.Following)[0]).stdout for one in (guest, clone)]
        assert len(set(drawn)) == 2
        assert abs(float(clone.run("echo $EPOCHREALTIME").stdout) - time.time()) < 1
