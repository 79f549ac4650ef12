"""The real `aenv`, against a real server."""

import os
import random
import re
import signal
import socket
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import click
import pytest

from tests.aenv import Aenv, local_home
from tests.registry import busybox_image, running_registry
from tests.running_server import eventually

HOSTILE = "\x1b]0;owned\x07\x1b[2J\x9b1m\u202e\rover\nnext"
ESCAPED = r"\x1b]0;owned\x07\x1b[2J\x9b1m\u202e\rover\nnext"
PROMPT = r"user@\w+:\S+\$ "


@pytest.fixture
def aenv(server, tmp_path):
    return Aenv(tmp_path, server)


@pytest.fixture(scope="module")
def box(server):
    """One sandbox for the tests that leave it as it is."""
    made = server.http.post("/sandboxes", json={"timeout": 3600}).json()["sandboxID"]
    yield made
    server.http.delete(f"/sandboxes/{made}")


@pytest.fixture(autouse=True)
def no_sandbox_is_left(server, box):
    def listed():
        return {each["sandboxID"] for each in server.http.get("/v2/sandboxes").json()}

    before = listed()
    yield
    for each in listed() - before:
        server.http.delete(f"/sandboxes/{each}")


@pytest.fixture(scope="module")
def image():
    with running_registry() as registry:
        yield registry.push(busybox_image(), "tools/busy.box:1")


def runs(aenv, box, pattern):
    return aenv.run("exec", box, "pgrep", "-f", pattern).returncode == 0


# Finding the server


def test_auth_saves_a_checked_key_that_only_its_owner_can_read(server, tmp_path):
    aenv, saved = Aenv(tmp_path), tmp_path / ".config/aenv/credentials"
    assert "aenv auth" in aenv.fails("ls")
    assert "HTTP 401" in aenv.fails("auth", "--url", server.url, input=b"e2b_wrong\n")
    assert not saved.exists()
    with aenv.terminal("auth") as terminal:
        terminal.expect("Server")
        terminal.type(f"{server.url}/\r")
        terminal.expect("API key")
        terminal.type(f"{server.api_key}\r")
        assert terminal.wait() == 0
        assert b"Credentials saved." in terminal.unread and server.api_key.encode() not in terminal.unread
    assert stat.S_IMODE(saved.stat().st_mode) == 0o600
    assert str(saved) in aenv("auth", "--status")
    assert aenv("auth", input=f"{server.url}\r\n{server.api_key}\r\n".encode()) == "Credentials saved."
    assert "no API key for" in Aenv(tmp_path, AENV_URL="http://127.0.0.1:1").fails("ls")  # It is for another server.


def test_on_the_servers_host_nothing_needs_setting(server, box, tmp_path):
    (tmp_path / "aenv.toml").write_text(f'home_path = "{local_home(server, tmp_path)}"')
    aenv = Aenv(tmp_path, AENV_HOME_PATH="", AENV_CONFIG_PATH="aenv.toml")
    assert box in aenv("ls", "-q")
    assert aenv("auth", "--export").split() == [server.url, server.api_key]
    assert f"export E2B_SANDBOX_URL={server.url}\n" in aenv("env")
    assert box in Aenv(tmp_path, **server.client_variables)("ls", "-q")


# Sandboxes


def test_a_sandboxs_life_by_the_start_of_its_id(aenv, tmp_path):
    (tmp_path / "env").write_bytes(b'\xef\xbb\xbfA="one two"\r\nexport B=file\r\n')
    made = aenv("start", "-d", "--secure", "--env-file", "env", "-e", "B=flag", "-m", "job=a&b=%41", "--timeout", 900)
    short = made[:8]
    assert aenv("exec", short, "sh", "-c", 'echo "$A/$B" > note') == ""
    assert aenv("ls", "-q", "-m", "job=a&b=%41") == made
    children = aenv("fork", short, "-n", 2).split()
    assert [aenv("exec", child, "cat", "note") for child in children] == ["one two/flag"] * 2

    assert aenv("pause", short) == f"Paused {made}"
    assert made in aenv("ls", "-q", "--state", "paused")
    assert f"aenv resume {made}" in aenv.fails("exec", short, "true")
    assert aenv("resume", short) == f"Resumed {made}"
    assert aenv("timeout", short, 7200) == f"Timeout for {made} set to 7200s"
    assert re.search(rf"{made} +base +running +1 +512 +8192 .* in 1h +job=", aenv.screen("ls"))
    assert "AccessToken" not in aenv("inspect", short)

    with aenv.started("logs", "-f", "-o", "table", short) as following:
        following.stdout.readline()
        assert "no sandbox matches '0'" in aenv.fails("rm", children[0], "0", children[1], short)
        assert b"reason=killed" in following.stdout.read()
    assert not {made, *children} & set(aenv("ls", "-q").split())
    assert aenv.json("logs", made)[-1]["fields"] == {"reason": "killed"}


def test_tables_cannot_drive_the_terminal(aenv, box):
    made = aenv("start", "-d", "-m", f"k={HOSTILE}")
    screen = aenv.screen("ls")
    assert ESCAPED in screen and all(line.isprintable() for line in screen.split("\n"))
    assert aenv.screen("ls", "--json").replace("\n", "").isprintable()
    assert {each["sandboxID"]: each["metadata"] for each in aenv.json("ls")}[made] == {"k": HOSTILE}
    assert "\x1b" not in aenv.fails("download", box, HOSTILE)


def test_exec_passes_on_bytes_and_the_exit_status(aenv, box):
    data = random.Random(1).randbytes(700_000)
    ended = aenv.run("exec", box, "sh", "-c", "cat; echo oops >&2; exit 42", input=data)
    assert (ended.returncode, ended.stdout == data, ended.stderr) == (42, True, b"oops\n")
    assert aenv("exec", box, "head", "-c", 2, input=b"no" + data) == "no"
    assert aenv("exec", "-n", box, "--", "wc", "-c", input=b"unread") == "0"
    assert aenv("exec", "-u", "root", "-w", "/etc", box, "sh", "-c", "echo $USER $PWD") == "root /etc"
    aenv.fails("exec", box, "sh", "-c", "kill -9 $$", status=137)
    assert "no-such" in aenv.fails("exec", box, "no-such", status=127)
    aenv.fails("exec", box, "/etc/passwd", status=126)


def test_input_in_bulk_arrives_whole_or_is_left_unread(aenv, box):
    data = random.Random(2).randbytes(17 << 20)  # More than one request takes.
    assert aenv("exec", box, "cksum", input=data) == subprocess.check_output("cksum", input=data).decode().strip()
    assert aenv("exec", box, "sh", "-c", "exec <&-; sleep 2; echo lived", input=data[: 1 << 20]) == "lived"


def test_a_command_ends_when_we_are_interrupted_or_unread(aenv, box):
    with aenv.terminal("exec", box, "sh", "-c", "echo up; exec sleep 987") as terminal:
        terminal.expect("up")
        terminal.type("\x03")
        assert terminal.wait() == 130
    with aenv.started("exec", box, "yes", "987") as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    eventually(lambda: not runs(aenv, box, "987"))


def test_the_shell_has_a_raw_terminal_that_follows_ours(aenv):
    with aenv.terminal("start") as terminal:
        made = terminal.expect(r"Started sandbox (\w+)")[1].decode()
        terminal.expect(PROMPT)
        assert terminal.is_raw
        terminal.type("stty size; while [ \"$(stty size)\" != '41 123' ]; do sleep 0.1; done; echo $((6*7))\r")
        terminal.expect("30 100")
        terminal.resize(41, 123)
        terminal.expect(r"42\r")
        terminal.type("sh -c 'echo $((7*7)); exec sleep 999'\r")
        terminal.expect(r"49\r")
        terminal.type("\x03")
        terminal.expect(PROMPT)
        terminal.type("exit 7\r")
        assert (terminal.wait(), terminal.is_as_before) == (7, True)

    with aenv.terminal("cn", made[:8]) as terminal:
        terminal.expect(PROMPT)
        aenv("pause", made)
        assert (terminal.wait(), terminal.is_as_before) == (130, True)
        assert b"was paused" in terminal.unread
    with aenv.terminal("connect", made) as terminal:
        terminal.expect(PROMPT)
        terminal.process.terminate()
        assert (terminal.wait(), terminal.is_as_before) == (143, True)
    assert aenv("connect", made, input=b"echo piped") == "piped"


def test_output_is_exact_across_a_restart_and_a_drain_pauses(own_server, tmp_path):
    aenv = Aenv(tmp_path, own_server)
    made = aenv("start", "-d")
    script = "i=0; until [ -e stop ]; do echo $((i+=1)); sleep 0.05; done; exit $(cat)"
    with aenv.started("exec", made, "sh", "-c", script) as process:
        first = process.stdout.readline()
        own_server.kill()
        assert "no answer from" in aenv.fails("ls")
        process.stdin.write(b"3")
        process.stdin.close()
        own_server.start()
        aenv("exec", made, "touch", "stop")
        numbers = list(map(int, (first + process.stdout.read()).split()))
        assert (process.wait(), numbers) == (3, list(range(1, len(numbers) + 1)))
    assert f"Paused {made}" in aenv("drain")
    assert "HTTP 503" in aenv.fails("start", "-d")
    aenv("drain", "--cancel")
    aenv("exec", made, "rm", "stop")


def test_files_and_directories_go_both_ways(aenv, box, tmp_path):
    data = random.Random(2).randbytes(1_500_000)
    (tmp_path / "src/empty").mkdir(parents=True)
    (tmp_path / "src/é #1.sh").write_text("#!/bin/sh\necho ran")
    (tmp_path / "src/é #1.sh").chmod(0o755)
    (tmp_path / "src/link").symlink_to("é #1.sh")
    (tmp_path / "data").write_bytes(data)
    assert aenv("upload", box, "src", "/tmp") == "Uploaded src to /tmp/src"
    assert "100%" in aenv.screen("upload", box, "data", "/tmp/src/new/")
    aenv("upload", box, "src/link", "/tmp/one")
    assert aenv("exec", box, "sh", "-c", "/tmp/src/link; /tmp/one; stat -c %U /tmp/src/empty") == "ran\nran\nuser"
    aenv("upload", "-u", "root", box, "src", "/opt")
    assert "tar: " in aenv.fails("upload", box, "src", "/opt")

    aenv("exec", box, "sh", "-c", "cd /tmp/src; ln -s /etc/passwd out; mkfifo pipe")
    ended = aenv.run("download", box, "/tmp/src", "copy")
    assert (ended.returncode, ended.stderr.count(b"Left out")) == (0, 2)
    assert sorted(os.listdir(tmp_path / "copy")) == ["empty", "link", "new", "é #1.sh"]
    assert (tmp_path / "copy/new/data").read_bytes() == data
    assert subprocess.check_output(tmp_path / "copy/link") == b"ran\n"

    (tmp_path / "one").write_text("mine")
    assert "--force" in aenv.fails("download", box, "/tmp/one")
    assert (tmp_path / "one").read_text() == "mine"
    aenv("download", "--force", box, "/tmp/one")
    assert "ran" in (tmp_path / "one").read_text()


def test_port_forward_carries_any_tcp(aenv, box):
    echo = (
        "import socketserver as s\n"
        "class H(s.StreamRequestHandler):\n def handle(self): self.wfile.write(self.rfile.read()[::-1])\n"
        "server = s.ThreadingTCPServer(('127.0.0.1', 7000), H); print('up', flush=True); server.serve_forever()"
    )

    def exchange(port, data):
        with socket.create_connection(("127.0.0.1", port), 120) as connection:
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            return connection.makefile("rb").read()

    with aenv.started("exec", box, "python3", "-c", echo) as serving:
        serving.stdout.readline()
        with aenv.started("port-forward", box, ":7000", ":7001") as forwarding:
            opened, closed = (int(re.search(rb":(\d+)", forwarding.stdout.readline())[1]) for _ in range(2))
            assert exchange(closed, b"") == b""
            assert b"port 7001: " in forwarding.stderr.readline()
            messages = [random.Random(size).randbytes(size) for size in (1, 1000, 400_000)]
            with ThreadPoolExecutor() as threads:
                assert list(threads.map(exchange, [opened] * 3, messages)) == [each[::-1] for each in messages]
            assert "choose another" in aenv.fails("port-forward", box, f"{opened}:7000")
            forwarding.send_signal(signal.SIGTERM)
            assert forwarding.wait() == 143
        serving.terminate()
        serving.wait()


def test_a_change_of_the_network_keeps_the_rest_of_the_policy(aenv):
    made = aenv("start", "-d", "--no-internet", "--allow", "a.test")
    policy = aenv.json("network", made, "--allow", "b.test")
    assert (policy["allowInternetAccess"], policy["allowOut"]) == (False, ["a.test", "b.test"])
    assert aenv.screen("network", made, "--remove", "a.test").split()[2:] == ["b.test", "allow", "all", "else", "deny"]
    assert "not an address" in aenv.fails("network", made, "--deny", "not one")
    policy = aenv.json("network", made, "--reset")
    assert (policy["allowInternetAccess"], policy["allowOut"]) == (True, [])


def test_top_shows_running_sandboxes(aenv, box):
    eventually(lambda: box in [each["sandboxID"] for each in aenv.json("top")])
    with aenv.terminal("top", "--interval", 1) as terminal:
        for _ in range(2):
            terminal.expect(rf"{box} +base +\d+% of 1 +[\d.]+ MiB / ")


def test_steps_are_listed_compared_and_returned_to(aenv):
    def step_of(word):
        steps = aenv.json("tree", made)["steps"]
        return next((each["step"] for each in steps if word in str(each["commands"])), False)

    made = aenv("start", "-d", "--checkpoints")
    aenv("exec", made, "sh", "-c", "echo one > note")
    first = eventually(lambda: step_of("echo one"))
    aenv.fails("exec", made, "sh", "-c", 'echo "$0" > note; touch "$0"; exit 3', HOSTILE, status=3)
    second = eventually(lambda: step_of("exit 3"))
    screen = aenv.screen("diff", made, first, second, "--path", "/home/user", "-p")
    assert f"A /home/user/{ESCAPED}\n" in screen and "M /home/user/note\n" in screen and "-one" in screen
    assert all(line.isprintable() for line in click.unstyle(screen).split("\n"))

    child = aenv("fork", made, "--step", second, "--clock", "2030-01-01T00:00:00Z", "--seed", 7)
    assert aenv("exec", child, "date", "+%Y") == "2030"
    assert aenv("rollback", made, first) == f"Rolled {made} back to step {first}"
    assert aenv("exec", made, "cat", "note") == "one"
    eventually(lambda: step_of("cat note"))
    screen = aenv.screen("tree", made)
    assert re.search(rf"├─ {second} +.*exit 3.* 3 ", screen) and all(map(str.isprintable, screen.split("\n")))


# Templates, snapshots and volumes


def test_pull_and_a_cold_start(aenv, image):
    listening = "nc -ll -p 8080 -e echo hi"
    assert "Created template" in aenv("pull", image, "-d", "--mem", 256, "--start-cmd", listening, "--probe", 8080)
    assert "Build succeeded" in aenv("template", "watch", "busy-box")
    (listed,) = (each for each in aenv.json("templates", "ls") if each["names"] == ["busy-box"])
    made = aenv("start", "-d", listed["templateID"][:8])
    assert aenv("exec", made, "sh", "-c", "id -u; nc 127.0.0.1 8080") == "0\nhi"
    assert aenv("template", "rm", "busy-box") == "Deleted template busy-box"
    assert "aenv template ls" in aenv.fails("start", "busy-box")

    made = aenv("start", "--cold", image, "-d", "--memory-mb", 256, "--disk-mb", 2048)
    assert [aenv.json("inspect", made)[each] for each in ("memoryMB", "diskSizeMB")] == [256, 2048]


def test_build_sends_only_the_wanted_context_and_shows_its_log(aenv, server, tmp_path):
    (tmp_path / "app").mkdir()
    lines = ["FROM elsewhere", "ARG WORD", "COPY . /app", r"RUN printf '\033]0;x\007said\n'; echo $WORD > /app/word"]
    (tmp_path / "app/Dockerfile").write_text("\r\n".join(lines), encoding="utf-16")
    (tmp_path / "app/.dockerignore").write_text("secret\n.*\nDockerfile\n")
    (tmp_path / "app/secret").write_text("stays-on-the-laptop")
    (tmp_path / "app/kept").write_text("goes-to-the-server")
    screen = aenv.screen("build", "app", "--name", "cli-app", "--image", "e2bdev/base", "--build-arg", "WORD=hi")
    assert "\n\\x1b]0;x\\x07said\n" in screen and "Build succeeded" in screen
    assert aenv("exec", aenv("start", "-d", "cli-app"), "sh", "-c", "ls -A /app; cat /app/word") == "kept\nword\nhi"
    uploaded = b"".join(path.read_bytes() for path in (server.home / "builds").rglob("*") if path.is_file())
    assert b"goes-to-the-server" in uploaded and b"stays-on-the-laptop" not in uploaded

    (tmp_path / "Failing").write_text("FROM e2bdev/base\nRUN exit 9\n")
    assert re.search("the build failed: .*9", aenv.fails("build", "Failing", "-t", "cli-app"))
    aenv("template", "delete", "cli-app")


def test_snapshots_start_and_travel(aenv, image, tmp_path):
    made = aenv("start", "--cold", image, "-d", "--memory-mb", 256, "--disk-mb", 2048)
    aenv("exec", made, "sh", "-c", "echo kept > /note")
    assert aenv("snapshot", "create", made[:8], "--name", "cli-snap") == "Created snapshot cli-snap:default"
    assert aenv("snap", "ls", "-q", "--sandbox-id", made[:8]) == "cli-snap:default"
    aenv("snapshot", "export", "cli-snap", "file")
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == 0o600
    aenv("snapshot", "import", "file", "--name", "cli-copy", "--with-memory")
    assert aenv("exec", aenv("start", "-d", "cli-copy"), "cat", "/note") == "kept"
    pushed = f"{image}-snapshot"
    assert "sha256:" in aenv("snapshot", "push", "cli-snap", pushed, "--registry-user", "me", input=b"password\n")
    aenv("snapshot", "pull", pushed, "--name", "cli-pulled", "--with-memory")
    assert aenv("exec", aenv("start", "-d", "cli-pulled"), "cat", "/note") == "kept"
    aenv("snapshot", "rm", "cli-snap", "cli-copy", "cli-pulled")
    assert "usage" in aenv.json("gc") and "WOULD FREE" in aenv.screen("gc", "--dry-run")


def test_volumes_are_shared(aenv):
    aenv("volume", "create", "cli-data")
    first, second = (aenv("start", "-d", "-v", "cli-data:/data") for _ in range(2))
    aenv("exec", first, "sh", "-c", "echo shared > /data/note")
    assert aenv("exec", second, "cat", "/data/note") == "shared"
    aenv("rm", first, second)
    aenv("volume", "rm", "cli-data")
    assert "cli-data" not in aenv("volume", "ls", "-q")


def test_a_key_sees_its_team_until_it_is_revoked(aenv, server, tmp_path):
    other = Aenv(tmp_path, server, AENV_API_KEY=aenv("keys", "create", "--team", "cli-team", "--name", "laptop"))
    assert other.json("ls") == []
    assert "HTTP 403" in other.fails("keys", "ls")
    aenv("keys", "revoke", aenv("keys", "ls", "--team", "cli-team", "-q")[:8])
    assert "the key is from AENV_API_KEY" in other.fails("ls")


def test_bash_completes_commands_and_ids(aenv, box, tmp_path):
    script = f"""
        source <(aenv completion bash)
        offer() {{ COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); COMPREPLY=(); _aenv_completion aenv; echo $COMPREPLY; }}
        offer aenv port-; offer aenv exec {box[:8]}; offer aenv start bas
    """
    assert aenv.shell(script).split() == ["port-forward", box, "base"]
