"""The examples of the README and the manual, run in order as a reader would type them."""

import re
import shlex
import sys

import click
import pytest

from agentenv.cli.main import aenv as program
from agentenv.http.control.app import ROUTES
from tests.aenv import Aenv, local_home
from tests.prepared import ROOT
from tests.registry import busybox_image, running_registry

# We are root already, and must neither install anything nor start a second server. `make` only finds its target.
PRELUDE = f"""
set -o pipefail
sudo() {{ "$@"; }}
make() {{ command make --dry-run -C {shlex.quote(str(ROOT))} "$@" > /dev/null; }}
"""


def script_of(page):
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```$", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    return "".join(
        code if language == "sh" else f"{shlex.join([sys.executable, '-c', code])}\n" for language, code in blocks
    )


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("README.md", "hello\n"),
        ("docs/quick-start.md", "42\n"),
        ("docs/concepts.md", ""),  # Its example asserts.
        ("docs/cli.md", "+oops\n"),
    ],
)
def test_a_pages_examples_run(page, printed, server, tmp_path):
    home = local_home(server, tmp_path)
    # Until a page sets them, E2B's variables lead nowhere. The concepts follow the quick start, which has.
    nowhere = dict.fromkeys(("E2B_API_URL", "E2B_SANDBOX_URL"), "http://127.0.0.1:1") | {"E2B_DOMAIN": "localhost"}
    variables = server.client_variables if page == "docs/concepts.md" else nowhere
    before = set(Aenv(tmp_path, server)("ls", "-q").split())
    with running_registry() as registry:
        script = script_of(page)
        for theirs, ours in {
            "127.0.0.1:8000": f"127.0.0.1:{server.port}",
            "/var/lib/aenv": str(home),
            ".venv/bin/aenv": "aenv",
            "alpine:3.21": registry.push(busybox_image(), "alpine:3.21"),
        }.items():
            script = script.replace(theirs, ours)
        try:
            assert printed in Aenv(tmp_path, AENV_HOME_PATH=str(home), **variables).shell(PRELUDE + script)
        finally:
            for sandbox in set(Aenv(tmp_path, server)("ls", "-q").split()) - before:
                server.http.delete(f"/sandboxes/{sandbox}")


def test_the_cli_page_names_every_command_and_no_flag_that_is_gone():
    page = (ROOT / "docs/cli.md").read_text()
    commands = [*program.commands.values()]
    assert [each.name for each in commands if f"`{each.name}" not in page and f"aenv {each.name} " not in page] == []
    commands += [each for group in commands if isinstance(group, click.Group) for each in group.commands.values()]
    flags = {flag for each in commands for option in each.params for flag in (*option.opts, *option.secondary_opts)}
    assert set(re.findall(r"(?<![-\w])--[a-z][a-z-]+", page)) - flags == {"--help"}


def test_the_api_page_lists_our_own_routes_and_none_that_is_gone():
    def plain(path):
        return re.sub(r"\{\w+\}", "{}", path)

    spans = re.findall(r"((?:`[A-Z]+`, )*`[A-Z]+) (/[^`?]*)", (ROOT / "docs/api.md").read_text())
    listed = {(method, plain(path)) for methods, path in spans for method in re.findall("[A-Z]+", methods)}
    areas = {(each.method, plain(each.template)): each.handler.__module__.rpartition(".")[2] for each in ROUTES}
    e2bs = {"listing", "sandboxes", "secrets", "snapshots", "template_builds", "templates", "volumes"}
    assert {route for route, area in areas.items() if area not in e2bs} - listed == set()
    assert listed - set(areas) == set()
