"""Ways to drive template builds, for tests and benchmarks. A build is a pair: its template's id and its own."""

import gzip
import hashlib

import httpx
from e2b import Sandbox, Template

from tests.running_server import eventually


def on_base(context=None):
    return Template(file_context_path=context).from_base_image()


def write_tree(root, contents):
    for name, text in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def ran(lines):
    """Which steps really ran, if each says so with `echo ran X`."""
    return [line.removeprefix("ran ") for line in lines if line.startswith("ran ")]


def executed(template, name, **options):
    lines = []
    Template.build(template, name, on_build_logs=lambda entry: lines.append(entry.message), **options)
    return ran(lines)


def run_in(template, command):
    with Sandbox.create(template) as sandbox:
        return sandbox.commands.run(command).stdout.strip()


def register(server, name):
    reply = server.http.post("/v3/templates", json={"name": name}).raise_for_status().json()
    return reply["templateID"], reply["buildID"]


def started(server, name, command):
    build = Template.build_in_background(on_base().run_cmd(command), name, api_url=server.url)
    return build.template_id, build.build_id


def upload(server, archive, *, compress=False):
    """Its hash, and the server's reply."""
    name = hashlib.sha256(archive).hexdigest()
    url = server.http.get(f"/templates/base/files/{name}").json()["url"]
    return name, httpx.put(url, content=gzip.compress(archive) if compress else archive, timeout=120)


def status(server, build, **query):
    return server.http.get("/templates/{}/builds/{}/status".format(*build), params=query).raise_for_status().json()


def says(server, build, words, **query):
    return any(
        entry["message"].startswith(words) or entry["message"].endswith(words) for entry in _log(server, build, query)
    )


def ended(server, build):
    eventually(lambda: status(server, build)["status"] in ("ready", "error"), 280)
    return status(server, build)


def _log(server, build, query):
    return status(server, build, **query)["logEntries"]
