"""What `aenv` makes of users' files and of a guest's words, with no server."""

import codecs
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from agentenv.cli import credentials, display, envd
from agentenv.cli.api import only_match
from agentenv.cli.commands.files import Copy
from agentenv.cli.commands.steps import drawn
from agentenv.cli.failures import Failure
from agentenv.cli.text_files import read_variables
from tests.aenv import Aenv
from tests.prepared import ROOT

SAVED_AS = {
    "plain": str.encode,
    "CRLF and a BOM": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "no last line end": lambda text: text.rstrip().encode(),
}


@pytest.fixture(autouse=True)
def no_settings(monkeypatch, tmp_path):
    for name in ("AENV_URL", "AENV_API_KEY", "E2B_API_URL", "AENV_CONFIG_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("AENV_HOME_PATH", str(tmp_path))
    (tmp_path / "aenv").mkdir()


@pytest.mark.parametrize("encode", SAVED_AS.values(), ids=SAVED_AS)
def test_files_read_the_same_however_they_were_saved(encode, tmp_path, monkeypatch):
    monkeypatch.setenv("PASSED", "on")
    (tmp_path / "env").write_bytes(encode('# note\nA=é # why\n\nexport B = "x\ny"\nC=$A\nPASSED\nNOT_SET\nD=\n'))
    assert read_variables(tmp_path / "env") == {"A": "é", "B": "x\ny", "C": "$A", "PASSED": "on", "D": ""}
    credentials.file().write_bytes(encode('url = "HTTP://Host:1/"\napi_key = " k "\n'))  # As the original saves it.
    assert credentials.find()[:2] == ("http://host:1", "k")


@pytest.mark.parametrize("line", [b"B: secret", b'B="secret', b"B:secret", b"B=secr\xe9t"])
def test_a_bad_line_of_variables_is_named_but_not_quoted(line, tmp_path):
    (tmp_path / "env").write_bytes(b"A=1\n\n" + line)
    with pytest.raises(Failure, match="line 3 of") as caught:
        read_variables(tmp_path / "env")
    assert "secr" not in str(caught.value)


def test_a_key_for_e2bs_cloud_is_not_sent_to_the_saved_server(monkeypatch):
    credentials.save(credentials.checked("host:1", "ours", ""))
    monkeypatch.setenv("E2B_API_KEY", "theirs")
    assert credentials.find()[:2] == ("http://host:1", "ours")


def test_the_hosts_key_goes_only_to_the_address_that_its_server_noted(tmp_path):
    (tmp_path / "secrets").mkdir()
    (tmp_path / "secrets/api-key").write_text("key\n")
    with pytest.raises(Failure, match="first start"):
        credentials.find()
    (tmp_path / "server.json").write_text('{"version": 1, "api_addr": "[::]:9"}')
    assert credentials.find()[:2] == ("http://[::1]:9", "key")


def test_an_ambiguous_prefix_chooses_nothing():
    assert only_match("ab", ["abc", "b"], "sandbox", "ls") == "abc"
    for prefix, complaint in (("a", r"more than one sandbox \(abc, ax\)"), ("", "no sandbox")):
        with pytest.raises(Failure, match=complaint):
            only_match(prefix, ["abc", "ax"], "sandbox", "ls")


def entry(path, kind="-", **more):
    return {"path": path, "permissions": kind, "type": "FILE_TYPE_DIRECTORY" if kind == "d" else "", **more}


@pytest.mark.parametrize(
    "listing",
    [
        [entry("/top/../x")],
        [entry("/other/x")],
        [entry("/top", "l", symlinkTarget="/top/a")],
        [entry("/top/link", "l", symlinkTarget="/top"), entry("/top/link/x")],
    ],
)
def test_a_guests_listing_cannot_lead_out_of_a_download(listing, tmp_path):
    guest = SimpleNamespace(files=lambda *_, **__: {"entries": listing})
    with pytest.raises(Failure, match="which is not in /top"):
        Copy(guest, entry("/top", "d"), tmp_path / "copy")


def test_a_private_directory_stays_private_in_a_download(tmp_path):
    guest = SimpleNamespace(envd=None, files=lambda *_, **__: {"entries": [entry("/top/.ssh", "d", mode=0o2500)]})
    Copy(guest, entry("/top", "d", mode=0o700), tmp_path / "copy").make()
    assert [(tmp_path / each).stat().st_mode & 0o7777 for each in ("copy", "copy/.ssh")] == [0o700, 0o700]


def test_every_signal_that_ends_a_command_has_its_number():
    harmless = {
        getattr(signal, f"SIG{name}") for name in ["CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "WINCH"]
    }
    assert {signal.strsignal(each).lower(): each for each in signal.valid_signals() - harmless} == envd._SIGNALS


def test_columns_line_up_past_wide_characters():
    lines = display.table([("日本", 1), ("e\u0301", 2)], {"NAME": lambda row: row[0], "N": lambda row: row[1]})
    assert lines == ["NAME   N", "日本   1", "e\u0301      2"]


def test_a_tree_indents_only_where_it_branches():
    parents = {1: 0, 2: 1, 3: 2, 4: 2, 5: 3, 6: 4}
    nodes = [{"id": each, "up": parent} for each, parent in parents.items()]
    lines = [f"{margin}{node['id']}" for margin, node in drawn(nodes, "id", "up", flat_chains=True)]
    assert lines == ["1", "2", "├─ 3", "│  5", "└─ 4", "   6"]
    assert [margin for margin, _ in drawn(nodes[:2], "id", "up", flat_chains=False)] == ["", "└─ "]


def test_starting_imports_nothing_slow():
    script = "import sys, agentenv.cli.main; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split())
    assert not loaded & {"tarfile", "tomllib", "dotenv", "e2b_dockerfile_utils", "importlib.metadata", "asyncio"}


def test_usage_errors_come_before_any_request(tmp_path):
    aenv = Aenv(tmp_path, AENV_API_KEY="key")
    assert "needs --cold" in aenv.fails("start", "--disk-mb", 2048, status=2)
    assert "options go before it" in aenv.fails("exec", "a" * 20, "-t", "sh", status=2)
    assert "is no sandbox id" in aenv.fails("rm", "")
    assert "is no image" in aenv.fails("pull", "a\nRUN b", "--name", "x")
    assert "has no Dockerfile" in aenv.fails("build", "--name", "x")
