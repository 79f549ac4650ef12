"""A walk through the synchronous Python SDK that suits old and current releases. The environment names the server."""

import io
import os
import uuid

import httpx
from e2b import CommandExitException, NotFoundException, PtySize, Sandbox, SandboxQuery, TimeoutException

NAME = "a b%20+é😀漢.bin"


def raised(kind, call):
    try:
        call()
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


def commands(sandbox):
    assert sandbox.commands.run("echo $A$B $USER $PWD", envs={"B": "2"}, cwd="/tmp").stdout == "12 user /tmp\n"
    failure = raised(CommandExitException, lambda: sandbox.commands.run("id -u >&2; exit 3", user="root"))
    assert (failure.exit_code, failure.stderr) == (3, "0\n")
    raised(TimeoutException, lambda: sandbox.commands.run("sleep 600", timeout=1))
    terminal, shown = sandbox.pty.create(PtySize(rows=24, cols=80)), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    terminal.wait(on_pty=shown.append)
    assert b"30 100" in b"".join(shown)


def files(sandbox):
    content = os.urandom(1 << 20)
    sandbox.files.make_dir("d")
    watch = sandbox.files.watch_dir("d")
    sandbox.files.write(f"d/{NAME}", io.BytesIO(content))
    assert NAME in {event.name for event in watch.get_new_events()}
    watch.stop()
    assert [entry.name for entry in sandbox.files.list("d")] == [NAME]
    assert b"".join(sandbox.files.read(f"d/{NAME}", format="stream")) == content
    assert httpx.get(sandbox.download_url(f"d/{NAME}"), timeout=60).content == content
    raised(NotFoundException, lambda: sandbox.files.read("missing"))


def life(sandbox, metadata):
    waiting = sandbox.commands.run("read line; echo $line", background=True, stdin=True, timeout=0)
    waiting.disconnect()
    sandbox.set_timeout(900)
    sandbox.pause()
    (listed,) = Sandbox.list(SandboxQuery(metadata=metadata)).next_items()
    assert (listed.sandbox_id, listed.state, listed.metadata) == (sandbox.sandbox_id, "paused", metadata)
    assert not sandbox.is_running()
    again = Sandbox.connect(sandbox.sandbox_id)
    again.commands.send_stdin(waiting.pid, "still here\n")
    assert again.commands.connect(waiting.pid).wait().stdout == "still here\n"
    assert again.get_info().state == "running"
    assert again.get_metrics()[-1].mem_total > 0
    snapshot = again.create_snapshot()
    assert [each.snapshot_id for each in again.list_snapshots().next_items()] == [snapshot.snapshot_id]
    assert Sandbox.delete_snapshot(snapshot.snapshot_id)


def main():
    metadata = {"tour &=%+é": f"{uuid.uuid4()} &=%41+😀"}
    with Sandbox.create(timeout=600, metadata=metadata, envs={"A": "1"}) as sandbox:
        commands(sandbox)
        files(sandbox)
        life(sandbox, metadata)
    assert not Sandbox.kill(sandbox.sandbox_id)
    print("toured")


main()
