"""The operator's hooks, against a small extension."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.running_server import running_server


class Extension(BaseHTTPRequestHandler):
    """Does as the sandbox's parameters, or the patch, say."""

    def do_POST(self):
        hook = self.path.removeprefix("/mine/sandbox-hook/")
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if path := body.get("networkNamespacePath"):
            body["namespace"] = os.stat(path).st_ino
        self.server.heard.append((hook, body))
        orders = body.get("customExtensionParams") or body.get("patch") or {}
        if orders.get("hang"):
            self.rfile.read()
            return
        reply = orders.get("reply", json.dumps({"customExtensionParams": {"patched": body.get("patch")}})).encode()
        self.send_response(500 if hook == "stop" else orders.get("status", 200))
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def extended(server):
    with ThreadingHTTPServer(("127.0.0.1", 0), Extension) as extension:
        extension.heard = []
        threading.Thread(target=extension.serve_forever).start()
        config = f'[custom_extension]\nurl = "http://127.0.0.1:{extension.server_port}/mine/"\ntimeout_ms = 3000'
        try:
            with running_server(config) as own:
                yield own.http, extension.heard
        finally:
            extension.shutdown()


def test_the_extension_hears_of_each_start_and_stop_and_owns_the_parameters(extended):
    api, heard = extended
    heard.clear()
    sandbox_id = api.post("/v2/sandboxes", json={"customExtensionParams": {"vlan": 7}}).json()["sandboxID"]
    path, patched = f"/sandboxes/{sandbox_id}", {"patched": {"vlan": 8}}
    assert api.patch(f"{path}/custom-extension-params", json={"vlan": 8}).json() == patched
    for refused in {"status": 403}, {"reply": "not json"}:
        assert api.patch(f"{path}/custom-extension-params", json=refused).status_code == 400
    assert api.get(f"{path}/custom-extension-params").json() == patched
    for step, body in ("pause", {}), ("connect", {}), ("pause", {"memory": False}), ("connect", {}):
        api.post(f"{path}/{step}", json=body).raise_for_status()  # Although each `stop` fails.
    api.delete(path).raise_for_status()

    hooks, bodies = zip(*(each for each in heard if each[0] != "patch-params"), strict=True)
    assert hooks == ("start-resume", "stop", "start-resume", "stop", "start-fresh", "stop")
    assert {body["sandboxId"] for body in bodies} == {sandbox_id}
    instances = [body["sandboxInstanceId"] for body in bodies]
    assert (instances[::2], len(set(instances))) == (instances[1::2], 3)
    assert [body["customExtensionParams"] for body in bodies[::2]] == [{"vlan": 7}, patched, patched]
    assert bodies[0]["namespace"] != os.stat("/proc/thread-self/ns/net").st_ino


def test_a_snapshot_keeps_the_parameters(extended):
    api, heard = extended
    sandbox_id = api.post("/v2/sandboxes", json={"customExtensionParams": {"vlan": 7}}).json()["sandboxID"]
    snapshot_id = api.post(f"/sandboxes/{sandbox_id}/snapshots").json()["snapshotID"]
    api.post("/v2/sandboxes", json={"templateID": snapshot_id}).raise_for_status()
    assert heard[-1][1]["customExtensionParams"] == {"vlan": 7}


@pytest.mark.parametrize(
    ("orders", "cause"), [({"status": 403, "reply": "no vlan left"}, "403: no vlan left"), ({"hang": True}, "3000 ms")]
)
def test_a_start_that_the_extension_does_not_allow_leaves_no_sandbox(extended, orders, cause):
    api, heard = extended
    assert cause in api.post("/v2/sandboxes", json={"customExtensionParams": orders}).json()["message"]
    assert api.get(f"/sandboxes/{heard[-1][1]['sandboxId']}").status_code == 404
