"""A command cannot be lost: not to a slow or dropped client, a pause, a fork, or a server that is killed."""

import hashlib
import time

import httpx
import pytest
from e2b import CommandExitException, Sandbox, TimeoutException

from tests.envd_client import Envd, output
from tests.internet import ECHO_PORT, GOOD, open_internet
from tests.running_server import eventually

TWO_STEPS = "echo before; read; echo after; exit 7"


def pid_of(events):
    return next(events)["event"]["start"]["pid"]


def has_ended(sandbox, pid):
    return pid not in [process.pid for process in sandbox.commands.list()]


def restart_actor(server, sandbox):
    server.http.delete(f"/admin/actors/sandboxes/{sandbox.sandbox_id}").raise_for_status()


def answer(sandbox, handle, line):
    """What a command says next, on the stream that `handle` has open, when it is given that line."""
    sandbox.commands.send_stdin(handle.pid, f"{line}\n")
    said = ""
    for stdout, _, _ in handle:
        if (said := said + stdout).endswith("\n"):
            break
    return said.strip()


def assert_goes_on_with_the_second_step(sandbox, pid):
    handle = sandbox.commands.connect(pid)
    sandbox.commands.send_stdin(pid, "\n")
    with pytest.raises(CommandExitException) as raised:
        handle.wait()
    assert (raised.value.stdout, raised.value.exit_code) == ("after\n", 7)


def test_output_is_exact_for_a_reader_slower_than_every_buffer(server, sandbox):
    command = "head -c 30000000 /dev/urandom | tee /tmp/copy; sha256sum < /tmp/copy >&2"
    with Envd(server, sandbox).start(command) as stream:
        pid = pid_of(stream)
        sizes = [-1]

        def writer_waits():
            time.sleep(0.5)
            sizes.append(int(sandbox.commands.run("cat /tmp/copy 2>/dev/null | wc -c").stdout))
            return sizes[-1] == sizes[-2] > 0

        eventually(writer_waits)
        assert not has_ended(sandbox, pid)
        events = list(stream)
    assert hashlib.sha256(output(events)).hexdigest().encode() == output(events, "stderr").split()[0]


def test_output_and_exit_status_wait_for_a_client_that_left(server, sandbox):
    with Envd(server, sandbox).start(TWO_STEPS) as events:
        pid = pid_of(events)
        assert output([next(events)]) == b"before\n"
    sandbox.commands.send_stdin(pid, "\n")
    eventually(lambda: has_ended(sandbox, pid))
    with pytest.raises(CommandExitException) as raised:
        sandbox.commands.connect(pid).wait()
    assert (raised.value.stdout, raised.value.exit_code) == ("after\n", 7)


def test_the_offset_header_makes_reconnecting_exact(server, sandbox):
    envd = Envd(server, sandbox)
    with envd.start("seq 400000") as stream:
        pid = pid_of(stream)
        events = [next(stream)]
    while "end" not in events[-1]["event"]:  # Hang up after each event, with more in flight.
        with envd.connect(pid, events[-1]["offset"]) as stream:
            assert next(stream)["offset"] == events[-1]["offset"]
            events.append(next(stream))
    assert output(events) == b"".join(b"%d\n" % number for number in range(1, 400001))
    with envd.connect(pid, 10**9) as stream:
        assert next(stream)["trailer"]["error"]["code"] == "invalid_argument"


def test_output_that_nobody_read_loses_only_its_oldest_part_and_says_so(server, sandbox):
    envd, size = Envd(server, sandbox), 12_000_000
    with envd.start(f"read; head -c {size - 4} /dev/zero; echo end") as events:
        pid = pid_of(events)
    sandbox.commands.send_stdin(pid, "\n")
    eventually(lambda: has_ended(sandbox, pid))
    result = sandbox.commands.connect(pid).wait()
    lost = size - len(result.stdout)
    assert result.stdout.endswith("end\n")
    assert result.stderr == f"[agentenv: {lost} bytes of output were dropped while no client was reading]\n"


def test_a_command_outlives_a_pause_which_does_not_count_against_its_deadline(server, sandbox):
    with Envd(server, sandbox).start(TWO_STEPS, {"Connect-Timeout-Ms": "3000"}) as events:
        pid = pid_of(events)
        assert output([next(events)]) == b"before\n"
        sandbox.pause()
        assert next(events)["trailer"]["error"]["code"] == "unavailable"
    time.sleep(3)
    assert_goes_on_with_the_second_step(sandbox.connect(), pid)


def test_a_pause_in_a_flood_neither_repeats_nor_skips_a_byte(server, sandbox):
    envd = Envd(server, sandbox)
    with envd.start("seq 1100000; read") as stream:
        pid = pid_of(stream)
        events = [next(stream)]
        eventually(lambda: sandbox.commands.run("pgrep -cx seq || true").stdout == "0\n")
        sandbox.pause()
        events += stream
    sandbox.connect().commands.send_stdin(pid, "\n")
    with envd.connect(pid) as stream:
        events += stream
    assert output(events) == b"".join(b"%d\n" % number for number in range(1, 1100001))


def test_an_open_stream_carries_on_through_a_fork_and_the_child_has_the_command_too(server, sandbox):
    with Envd(server, sandbox).start(TWO_STEPS) as events:
        pid = pid_of(events)
        assert output([next(events)]) == b"before\n"
        (child,) = sandbox.fork()
        with child:
            assert_goes_on_with_the_second_step(child, pid)
        sandbox.commands.send_stdin(pid, "\n")
        rest = list(events)
    assert (output(rest), rest[-2]["event"]["end"]["exitCode"]) == (b"after\n", 7)


def test_a_stock_stream_carries_on_through_a_snapshot_and_actor_restarts_and_is_picked_up_after_a_pause(
    server, sandbox
):
    lines = 600_000
    flood = sandbox.commands.run(f"seq {lines}; read; echo last", background=True, stdin=True, timeout=0)
    expected = "".join(f"{number}\n" for number in range(1, lines + 1))
    upsets = [lambda: Sandbox.delete_snapshot(sandbox.create_snapshot().snapshot_id)]
    upsets += [lambda: restart_actor(server, sandbox)] * 2
    pieces, received = iter(flood), ""
    while len(received) < len(expected):
        received += next(pieces)[0]
        if upsets:
            upsets.pop()()
            sandbox.commands.list()  # Waits for the new actor.
    assert (received, upsets) == (expected, [])
    sandbox.pause()
    with pytest.raises(TimeoutException):
        next(pieces)
    sandbox.connect().commands.send_stdin(flood.pid, "\n")
    assert sandbox.commands.connect(flood.pid).wait().stdout == "last\n"


def test_an_outside_connection_stays_with_the_vm_that_made_it_and_is_reset_in_any_other(server, sandbox, tmp_path):
    relay = f"exec 3<>/dev/tcp/{GOOD}/{ECHO_PORT} 2>&1; while read line; do echo $line >&3; head -n 1 <&3; done"
    with open_internet(tmp_path):
        handle = sandbox.commands.run(relay, background=True, stdin=True, timeout=120)
        assert answer(sandbox, handle, "connected") == "connected"
        (child,) = sandbox.fork()
        with child:
            assert "Connection reset" in answer(child, child.commands.connect(handle.pid), "child")
        assert answer(sandbox, handle, "parent") == "parent"
        sandbox.pause()
        assert answer(sandbox, sandbox.connect().commands.connect(handle.pid), "thawed") == "thawed"
        sandbox.pause()
        restart_actor(server, sandbox)  # Drops the frozen VM, as a long pause does.
        eventually(lambda: not server.record(sandbox).vm)
        assert "Connection reset" in answer(sandbox, sandbox.connect().commands.connect(handle.pid), "restored")


def test_a_command_outlives_the_server(own_server):
    with Sandbox.create() as sandbox:
        with Envd(own_server, sandbox).start(TWO_STEPS) as events:
            pid = pid_of(events)
            assert output([next(events)]) == b"before\n"
            sandbox.commands.list()  # By its answer, the guest has heard that the line was sent.
            own_server.kill()
            with pytest.raises(httpx.TransportError):
                next(events)
        own_server.start()
        assert_goes_on_with_the_second_step(sandbox, pid)


def test_running_out_of_memory_fails_the_command_with_that_reason(sandbox):
    with pytest.raises(CommandExitException, match="the sandbox ran out of memory") as raised:
        sandbox.commands.run(
            "exec dd if=/dev/zero of=/dev/null count=1 bs=$(awk '/MemTotal/{print $2}' /proc/meminfo)K"
        )
    assert raised.value.error == "signal: killed (the sandbox ran out of memory)"
    assert sandbox.commands.run("echo alive").stdout == "alive\n"
