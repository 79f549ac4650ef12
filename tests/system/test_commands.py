"""Commands and terminals, through the stock SDKs and raw HTTP."""

import asyncio
import base64
import hashlib
import random

import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    Sandbox,
    SandboxException,
    TimeoutException,
)

from tests.envd_client import STREAMING, Envd, bash, frame, messages, output


@pytest.fixture(scope="module")
def sandbox(server):
    with Sandbox.create(envs={"FROM_SANDBOX": "sandbox", "SHADOWED": "sandbox"}) as shared:
        yield shared


@pytest.fixture
def envd(server, sandbox):
    return Envd(server, sandbox)


def test_a_command_gives_its_output_and_exit_status(sandbox):
    assert sandbox.commands.run("echo héllo 🌍").stdout == "héllo 🌍\n"
    with pytest.raises(CommandExitException) as raised:
        sandbox.commands.run("echo out; echo err >&2; exit 3")
    failed = raised.value
    assert (failed.stdout, failed.stderr, failed.exit_code, failed.error) == ("out\n", "err\n", 3, "exit status 3")


def test_the_user_directory_and_environment_can_be_chosen(sandbox):
    run = sandbox.commands.run
    assert run("whoami; pwd").stdout == "user\n/home/user\n"
    assert run("whoami; pwd", user="root", cwd="/tmp").stdout == "root\n/tmp\n"
    assert run("whoami", user="0").stdout == "root\n"
    assert run("echo $FROM_SANDBOX $SHADOWED", envs={"SHADOWED": "call"}).stdout == "sandbox call\n"
    with pytest.raises(AuthenticationException, match="stranger"):
        run("true", user="stranger")
    with pytest.raises(InvalidArgumentException, match="/nowhere"):
        run("true", cwd="/nowhere")


def test_a_background_command_is_listed_until_it_is_killed(sandbox):
    handle = sandbox.commands.run("exec sleep 100", background=True, envs={"A": "b"}, cwd="/tmp")
    (listed,) = [process for process in sandbox.commands.list() if process.pid == handle.pid]
    assert (listed.args[-1], listed.envs, listed.cwd) == ("exec sleep 100", {"A": "b"}, "/tmp")
    assert handle.kill()
    with pytest.raises(CommandExitException) as raised:
        handle.wait()
    assert (raised.value.exit_code, raised.value.error) == (-1, "signal: killed")
    assert handle.pid not in [process.pid for process in sandbox.commands.list()]
    assert not handle.kill()
    with pytest.raises(NotFoundException):
        sandbox.commands.connect(999_999)


def test_stdin_larger_than_a_frame_arrives_whole(sandbox):
    data = random.Random(1).randbytes(3_000_000)
    handle = sandbox.commands.run("sha256sum", background=True, stdin=True)
    handle.send_stdin(data)
    handle.close_stdin()
    assert handle.wait().stdout.split()[0] == hashlib.sha256(data).hexdigest()


def test_stdin_is_closed_unless_asked_for(sandbox):
    assert sandbox.commands.run("cat").stdout == ""
    handle = sandbox.commands.run("exec sleep 100", background=True)
    with pytest.raises(SandboxException, match="stdin"):
        sandbox.commands.send_stdin(handle.pid, "x")
    handle.kill()


def test_streamed_input_is_acted_on_while_its_request_is_open(envd):
    with envd.stream("process.Process/Start", bash("head -n 1; head -n 1") | {"tag": "echoer"}) as events:
        next(events)

        def body():
            yield frame({"start": {"process": {"tag": "echoer"}}}) + frame({"keepalive": {}})
            for line in (b"one\n", b"two\n"):
                yield frame({"data": {"input": {"stdin": base64.b64encode(line).decode()}}})
                assert output([next(events)]) == line

        reply = envd.http.post("/process.Process/StreamInput", content=body(), headers=envd.headers | STREAMING)
        assert list(messages([reply.content])) == [{}, {"trailer": {}}]


@pytest.mark.parametrize("size", [1, 100_000])
def test_streamed_input_that_nothing_takes_is_an_error(envd, size):
    data = frame({"data": {"input": {"stdin": base64.b64encode(bytes(size)).decode()}}})
    body = frame({"start": {"process": {"tag": "absent"}}}) + data
    reply = envd.http.post("/process.Process/StreamInput", content=body, headers=envd.headers | STREAMING)
    assert [each["trailer"]["error"]["code"] for each in messages([reply.content])] == ["not_found"]


def test_a_terminal_takes_input_and_a_new_size(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80))
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=111))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    shown = []
    assert terminal.wait(on_pty=shown.append).exit_code == 0
    assert b"30 111" in b"".join(shown)


def test_a_deadline_keeps_the_output_so_far_and_ends_the_whole_tree(sandbox, envd):
    with envd.start("sleep 4242 & echo partial; wait", {"Connect-Timeout-Ms": "1500"}) as stream:
        events = list(stream)
    assert output(events) == b"partial\n"
    assert events[-1]["trailer"]["error"]["code"] == "deadline_exceeded"
    assert sandbox.commands.run("pgrep -cx sleep || true").stdout == "0\n"
    with envd.connect(events[0]["event"]["start"]["pid"]) as stream:
        assert "deadline" in list(stream)[-2]["event"]["end"]["error"]
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 100", timeout=0.3)


def test_a_deadline_on_connect_ends_only_that_stream(sandbox, envd):
    handle = sandbox.commands.run("exec sleep 100", background=True)
    with envd.stream("process.Process/Connect", {"process": {"pid": handle.pid}}, {"Connect-Timeout-Ms": "200"}) as got:
        assert list(got)[-1]["trailer"]["error"]["code"] == "deadline_exceeded"
    assert handle.kill()


def test_an_idle_stream_is_kept_alive_and_sigterm_ends_it(envd):
    with envd.start("exec sleep 100", {"Keepalive-Ping-Interval": "1"}) as events:
        process = {"pid": next(events)["event"]["start"]["pid"]}
        assert next(events) == {"event": {"keepalive": {}}}
        assert envd.call("process.Process/SendSignal", {"process": process, "signal": "SIGNAL_HUP"}).status_code == 501
        assert envd.call("process.Process/SendSignal", {"process": process, "signal": "SIGNAL_SIGTERM"}).json() == {}
        *_, end, trailer = events
    assert end["event"]["end"]["status"] == "signal: terminated"
    assert trailer == {"trailer": {}}


def test_the_async_sdk_runs_commands_side_by_side(sandbox):
    async def run_many():
        connected = await AsyncSandbox.connect(sandbox.sandbox_id)
        return await asyncio.gather(*(connected.commands.run(f"echo {number}") for number in range(20)))

    assert [result.stdout for result in asyncio.run(run_many())] == [f"{number}\n" for number in range(20)]


def test_every_call_but_health_needs_this_sandboxes_token(server, envd):
    with Sandbox.create() as other:
        wrong_tokens = [{}, {"X-Access-Token": ""}, {"X-Access-Token": other._envd_access_token}]
    for token in wrong_tokens:
        for path in ("/process.Process/List", "/process.Process/Start", "/filesystem.Filesystem/Stat", "/files"):
            assert server.http.post(path, json={}, headers=envd.routing | token).status_code == 401
    assert server.http.get("/health", headers=envd.routing).status_code == 204


def test_a_sandbox_that_ends_under_a_stream_is_not_taken_for_an_exit(server):
    doomed = Sandbox.create()
    handle = doomed.commands.run("sleep 100", background=True)
    doomed.kill()
    with pytest.raises(TimeoutException, match="killed or reached its end of life"):
        handle.wait()
    assert not doomed.is_running()
    gone = Envd(server, doomed).call("process.Process/List", {})
    assert (gone.status_code, gone.json()["sandboxId"]) == (502, doomed.sandbox_id)
    assert "was not found" in gone.json()["message"]


def test_only_traffic_with_the_token_wakes_a_paused_sandbox(server):
    with Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True}) as sleeper:
        sleeper.pause()
        assert Envd(server, sleeper).call("process.Process/List", {}, {"X-Access-Token": "wrong"}).status_code == 401
        assert not sleeper.is_running()
        assert sleeper.commands.run("echo awake").stdout == "awake\n"
        assert sleeper.is_running()
