"""The same operations through each interface. One that an interface does not offer is missing from its class.

A sandbox or a volume is passed as the SDK's object, which holds its id and its token. A new one comes back as its id.
"""

import base64
import json
import re
import time
from contextlib import contextmanager

import httpx
from e2b import PtySize, Sandbox, Template, Volume

from agentenv.trajectories import Trajectory
from tests import building
from tests.aenv import Aenv
from tests.envd_client import Envd, output

LIFE_SECONDS = 3600
INPUT_PIECE_BYTES = 256 << 10
POLL_SECONDS = 0.02
_RAW = {"Content-Type": "application/octet-stream"}


def _pieces(data):
    return (data[start : start + INPUT_PIECE_BYTES] for start in range(0, len(data), INPUT_PIECE_BYTES))


def _dockerfile(image, commands):
    return "\n".join([f"FROM {image}", *(f"RUN {each}" for each in commands)])


class Sdk:
    """E2B's Python clients, which the environment points at the server."""

    name = "SDK"

    def create(self):
        return Sandbox.create(timeout=LIFE_SECONDS).sandbox_id

    def kill(self, sandbox_id):
        assert Sandbox.kill(sandbox_id)

    def list(self):
        return Sandbox.list().next_items()

    def pause(self, sandbox):
        assert sandbox.pause()

    def resume(self, sandbox):
        sandbox.connect(timeout=LIFE_SECONDS)

    def fork(self, sandbox, count):
        return [child.sandbox_id for child in sandbox.fork(count=count)]

    def snapshot(self, sandbox, name):
        sandbox.create_snapshot(name)

    def run(self, sandbox, script):
        return sandbox.commands.run(script).stdout.strip()

    def pipe(self, sandbox, script, data):
        command = sandbox.commands.run(script, background=True, stdin=True)
        for piece in _pieces(data):
            command.send_stdin(piece)
        command.close_stdin()
        return command.wait().stdout.strip()

    def type_in_shell(self, sandbox, line):
        shell, screen = sandbox.pty.create(PtySize(rows=30, cols=100)), []
        sandbox.pty.send_stdin(shell.pid, line.encode())
        shell.wait(on_pty=screen.append)
        return b"".join(screen)

    def upload(self, sandbox, local, remote):
        with local.open("rb") as file:
            sandbox.files.write(remote, file)

    def download(self, sandbox, remote, local):
        local.write_bytes(sandbox.files.read(remote, format="bytes"))

    def upload_directory(self, sandbox, local, remote):
        sandbox.files.write_files([{"path": f"{remote}/{p.name}", "data": p.read_bytes()} for p in local.iterdir()])

    def list_directory(self, sandbox, remote):
        return [entry.name for entry in sandbox.files.list(remote)]

    def deny(self, sandbox, addresses):
        sandbox.update_network({"deny_out": addresses})

    def create_volume(self, name):
        Volume.create(name)

    def write_volume(self, volume, path, data):
        volume.write_file(path, data)

    def read_volume(self, volume, path):
        return volume.read_file(path, format="bytes")

    def build(self, name, image, commands):
        template = Template().from_image(image)
        for command in commands:
            template = template.run_cmd(command)
        Template.build(template, name)

    def checkpoint(self, sandbox):
        return Trajectory(sandbox).checkpoint().number

    def diff(self, sandbox, before, path):
        return Trajectory(sandbox).diff(before, path=path).changes

    def rollback(self, sandbox, step):
        Trajectory(sandbox).rollback(step)

    def grade(self, sandbox, script):
        return Trajectory(sandbox).grade(script).stdout

    def run_code(self, sandbox, code):
        return sandbox.run_code(code).text


class Http:
    def __init__(self, server, name="HTTP"):
        self._server, self.name = server, name

    def create(self):
        return self._call("POST", "/sandboxes", json={"templateID": "base", "timeout": LIFE_SECONDS})["sandboxID"]

    def kill(self, sandbox_id):
        self._call("DELETE", f"/sandboxes/{sandbox_id}")

    def list(self):
        return self._call("GET", "/v2/sandboxes")

    def pause(self, sandbox):
        self._post(sandbox, "pause")

    def resume(self, sandbox):
        self._post(sandbox, "connect", timeout=LIFE_SECONDS)

    def fork(self, sandbox, count):
        return [child["sandbox"]["sandboxID"] for child in self._post(sandbox, "fork", count=count)]

    def snapshot(self, sandbox, name):
        self._post(sandbox, "snapshots", name=name)

    def export_snapshot(self, name, local):
        self._save(local, f"/snapshots/{name}/export")

    def import_snapshot(self, name, local):
        with local.open("rb") as file:
            self._call("POST", "/snapshots/import", params={"name": name}, content=file)

    def run(self, sandbox, script):
        with self._started(sandbox, ["-c", script]) as (_, events):
            return output(events).decode().strip()

    def pipe(self, sandbox, script, data):
        with self._started(sandbox, ["-c", script], stdin=True) as (tell, events):
            for piece in _pieces(data):
                tell("SendInput", input={"stdin": base64.b64encode(piece).decode()})
            tell("CloseStdin")
            return output(events).decode().strip()

    def type_in_shell(self, sandbox, line):
        with self._started(sandbox, ["-i"], pty={"size": {"rows": 30, "cols": 100}}) as (tell, events):
            tell("SendInput", input={"pty": base64.b64encode(line.encode()).decode()})
            return output(events, "pty")

    def upload(self, sandbox, local, remote):
        with local.open("rb") as file:
            Envd(self._server, sandbox).files("POST", remote, _RAW, content=file).raise_for_status()

    def download(self, sandbox, remote, local):
        self._save(local, "/files", params={"path": remote}, headers=Envd(self._server, sandbox).headers)

    def upload_directory(self, sandbox, local, remote):
        parts = [("file", (f"{remote}/{path.name}", path.read_bytes())) for path in local.iterdir()]
        Envd(self._server, sandbox).files("POST", files=parts).raise_for_status()

    def list_directory(self, sandbox, remote):
        listed = Envd(self._server, sandbox).call("filesystem.Filesystem/ListDir", {"path": remote})
        return [entry["name"] for entry in listed.json()["entries"]]

    def fetch(self, sandbox, port, path):
        headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(port)}
        return self._server.http.get(path, headers=headers).content

    def deny(self, sandbox, addresses):
        self._call("PUT", f"/sandboxes/{sandbox.sandbox_id}/network", json={"denyOut": addresses})

    def create_volume(self, name):
        self._call("POST", "/volumes", json={"name": name})

    def write_volume(self, volume, path, data):
        self._volume_file("PUT", volume, path, content=data)

    def read_volume(self, volume, path):
        return self._volume_file("GET", volume, path).content

    def import_image(self, name, archive):
        with archive.open("rb") as file:
            self._call("POST", "/images/imports", params={"name": name}, content=file)

    def build(self, name, image, commands):
        build, request = building.register(self._server, name), {"dockerfile": _dockerfile(image, commands)}
        self._call("POST", "/templates/{}/builds/{}/dockerfile".format(*build), json=request)
        while (state := building.status(self._server, build, limit=1))["status"] != "ready":
            assert state["status"] != "error", state["reason"]
            time.sleep(POLL_SECONDS)

    def checkpoint(self, sandbox):
        return self._post(sandbox, "steps")["step"]

    def diff(self, sandbox, before, path):
        query = {"before": before, "path": path}
        return self._call("GET", f"/sandboxes/{sandbox.sandbox_id}/diff", params=query)["changes"]

    def rollback(self, sandbox, step):
        self._post(sandbox, "rollback", step=step)

    def grade(self, sandbox, script):
        return self._post(sandbox, "grade", command=script)["stdout"]

    def run_code(self, sandbox, code):
        headers = Envd(self._server, sandbox).headers | {"E2b-Sandbox-Port": "49999"}
        lines = self._server.http.post("/execute", json={"code": code}, headers=headers).iter_lines()
        return next(event["text"] for event in map(json.loads, lines) if event["type"] == "result")

    def _call(self, method, path, **request):
        reply = self._server.http.request(method, path, **request)
        assert reply.is_success, reply.text
        return reply.json() if reply.content else None

    def _post(self, sandbox, route, **body):
        return self._call("POST", f"/sandboxes/{sandbox.sandbox_id}/{route}", json=body)

    def _save(self, local, path, **request):
        with self._server.http.stream("GET", path, **request) as reply, local.open("wb") as file:
            file.writelines(reply.raise_for_status().iter_raw())

    def _volume_file(self, method, volume, path, **request):
        request |= {"params": {"path": path}, "headers": {"Authorization": f"Bearer {volume.token}"}}
        reply = self._server.http.request(method, f"/volumecontent/{volume.volume_id}/file", **request)
        return reply.raise_for_status()

    @contextmanager
    def _started(self, sandbox, arguments, **more):
        """A login shell, as the SDK starts. Gives a function that calls a method on it, and its events."""

        def tell(method, **request):
            envd.call(f"process.Process/{method}", {"process": {"pid": pid}, **request}).raise_for_status()

        envd, process = Envd(self._server, sandbox), {"cmd": "/bin/bash", "args": ["-l", *arguments]}
        with envd.stream("process.Process/Start", {"process": process, "stdin": False, **more}) as events:
            pid = next(events)["event"]["start"]["pid"]
            yield tell, events


class Cli:
    """Each time runs from the program's start."""

    name = "CLI"

    def __init__(self, server, directory):
        self._aenv = Aenv(directory, server)
        self._browser = httpx.HTTPTransport()

    def create(self):
        return self._aenv("start", "-d", "--timeout", LIFE_SECONDS)

    def kill(self, sandbox_id):
        self._aenv("rm", sandbox_id)

    def list(self):
        return self._aenv.json("ls")

    def pause(self, sandbox):
        self._aenv("pause", sandbox.sandbox_id)

    def resume(self, sandbox):
        self._aenv("resume", sandbox.sandbox_id, "--timeout", LIFE_SECONDS)

    def fork(self, sandbox, count):
        return self._aenv("fork", sandbox.sandbox_id, "-n", count).split()

    def snapshot(self, sandbox, name):
        self._aenv("snapshot", "create", sandbox.sandbox_id, "--name", name)

    def export_snapshot(self, name, local):
        self._aenv("snapshot", "export", "--force", name, local)

    def import_snapshot(self, name, local):
        self._aenv("snapshot", "import", local, "--name", name)

    def run(self, sandbox, script):
        return self._aenv("exec", "-n", sandbox.sandbox_id, "/bin/bash", "-l", "-c", script)

    def pipe(self, sandbox, script, data):
        return self._aenv("exec", sandbox.sandbox_id, "/bin/bash", "-l", "-c", script, input=data)

    def type_in_shell(self, sandbox, line):
        with self._aenv.terminal("connect", sandbox.sandbox_id) as terminal:
            terminal.expect(r"\$ ")
            terminal.type(line)
            terminal.wait()
            return terminal.unread

    def upload(self, sandbox, local, remote):
        self._aenv("upload", sandbox.sandbox_id, local, remote)

    upload_directory = upload

    def download(self, sandbox, remote, local):
        self._aenv("download", "--force", sandbox.sandbox_id, remote, local)

    def fetch(self, sandbox, port, path):
        with self._aenv.started("port-forward", sandbox.sandbox_id, f":{port}") as forwarder:
            address = re.search(r"127\.0\.0\.1:\d+", forwarder.stdout.readline().decode())[0]
            return httpx.Client(transport=self._browser).get(f"http://{address}{path}", timeout=60).content

    def deny(self, sandbox, addresses):
        self._aenv("network", sandbox.sandbox_id, "--reset", *(f"--deny={each}" for each in addresses))

    def create_volume(self, name):
        self._aenv("volume", "create", name)

    def build(self, name, image, commands):
        (self._aenv.directory / "Dockerfile").write_text(_dockerfile(image, commands))
        self._aenv("build", "--name", name)

    def checkpoint(self, sandbox):
        return int(self._aenv("checkpoint", sandbox.sandbox_id))

    def diff(self, sandbox, before, path):
        return self._aenv.json("diff", sandbox.sandbox_id, before, "--path", path)

    def rollback(self, sandbox, step):
        self._aenv("rollback", sandbox.sandbox_id, step)
