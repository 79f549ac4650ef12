"""The wheel and the one-file programs, away from the checkout, and the scripts that install them."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests import distribution
from tests.aenv import Aenv
from tests.prepared import ROOT
from tests.registry import busybox_image, running_registry
from tests.running_server import eventually, running_server

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def dist():
    with tempfile.TemporaryDirectory() as directory:
        yield distribution.build(Path(directory))


def script(name, root, *words):
    subprocess.run([ROOT / "deploy" / name, *words], env=os.environ | {"DESTDIR": str(root)}, check=True)


def main_job(aenv):
    """Returns a sandbox that has been forked, paused and resumed."""
    parent = aenv("start", "-d")
    aenv("exec", parent, "sh", "-c", "echo hello > note; sleep 9999 > /dev/null 2>&1 &")
    child, _ = aenv("fork", parent, "-n", 2).split()
    aenv("pause", child)
    aenv("resume", child)
    assert aenv("exec", child, "sh", "-c", "cat note; pgrep -c sleep") == "hello\n1"
    return child


def test_the_wheel_gives_the_cli_alone_and_with_its_extra_the_server(dist, tmp_path):
    (wheel,), programs = dist.glob("*.whl"), tmp_path / "venv/bin"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", programs.parent], check=True)
    install = [sys.executable, "-m", "pip", "--python", programs / "python", "install", "--quiet", "--no-compile"]
    distribution.offline(*install, wheel)
    installed = {path.name.partition("-")[0] for path in programs.parent.glob("lib/*/site-packages/*.dist-info")}
    assert installed == {"agentenv", "click", "e2b_dockerfile_utils", "python_dotenv"}
    assert "version" in Aenv(tmp_path, program=[programs / "aenv"])("--version")
    assert "[server]" in Aenv(tmp_path, program=[programs / "aenv-server"]).fails()

    distribution.offline(*install, f"{wheel}[server]")
    with running_server(program=[programs / "aenv-server"]) as server:
        main_job(Aenv(tmp_path, server, [programs / "aenv"]))
    shutil.rmtree(programs.parent)


def test_the_programs_install_run_the_main_job_upgrade_and_uninstall(dist, tmp_path, monkeypatch):
    root = tmp_path / "root"
    programs, unpacked, config = root / "usr/local/bin", root / "opt/aenv", root / "etc/aenv/aenv.toml"
    script("install.sh", root, dist)
    (first,) = unpacked.glob("aenv-server-*")
    assert files_of(ROOT / "agentenv") == files_of(first / "packages/agentenv")

    monkeypatch.setenv("AENV_UNPACK_PATH", str(unpacked))
    with running_server(program=[programs / "aenv-server"]) as server, running_registry() as registry:
        aenv = Aenv(tmp_path, server, [programs / "aenv"], AENV_UNPACK_PATH=str(unpacked), PYTHONHOME="/nowhere")
        sandbox = main_job(aenv)
        mapped = Path(f"/proc/{server.process.pid}/maps").read_text().splitlines()
        assert not [line for line in mapped if "python" in line and str(first) not in line]
        (daemon,) = daemons_of(server)

        config.write_text("# mine")
        (unpacked / "aenv-server-0123456789abcdef").mkdir()  # A release that nothing runs from.
        script("install.sh", root, next_release(dist, first.name, tmp_path / "next"))
        assert {path.name for path in unpacked.glob("aenv-server-*")} == {first.name, f"aenv-server-{'f' * 16}"}
        server.kill(signal.SIGTERM)
        server.start()
        assert daemons_of(server) == [daemon]
        os.kill(daemon, signal.SIGKILL)  # Its keeper starts it again from the earlier release.
        eventually(lambda: set(daemons_of(server)) - {daemon})
        assert aenv("exec", sandbox, "sh", "-c", "sync; cat note") == "hello"
        image = registry.push(busybox_image(), "busybox:1")  # Its conversion takes another helper.
        assert aenv("exec", aenv("start", "-d", "--cold", image), "echo", "booted") == "booted"

    script("uninstall.sh", root)
    assert (files_of(root), config.read_text()) == ({"etc/aenv/aenv.toml"}, "# mine")


def files_of(directory):
    found = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {str(path.relative_to(directory)) for path in found}


def daemons_of(server):
    return [pid for pid, command in server.processes().items() if "agentenv.storage.daemon" in command]


def next_release(dist, tree_name, directory):
    """The same programs, of which the server has another digest."""
    directory.mkdir()
    shutil.copy(dist / "aenv", directory)
    (directory / "aenv-server").write_bytes(
        (dist / "aenv-server").read_bytes().replace(tree_name[-16:].encode(), b"f" * 16, 1)
    )
    return directory


def test_a_program_is_unpacked_whole_or_not_at_all(dist, tmp_path):
    (tmp_path / "cut").write_bytes((dist / "aenv").read_bytes()[:1_000_000])
    unpacked = tmp_path / "with space"
    assert "is damaged" in Aenv(tmp_path, program=["sh", "cut"], AENV_UNPACK_PATH=str(unpacked)).fails()
    assert os.listdir(unpacked) == []
    with ThreadPoolExecutor() as threads:
        list(threads.map(Aenv(tmp_path, program=[dist / "aenv"], AENV_UNPACK_PATH=str(unpacked)), ["--version"] * 2))
    assert len(os.listdir(unpacked)) == 1
    shutil.rmtree(unpacked)


def test_a_program_runs_nothing_that_another_user_could_have_planted(tmp_path):
    def launch():
        environment = os.environ | {"AENV_UNPACK_PATH": str(shared)}
        done = subprocess.run(["sh", ROOT / "deploy/launcher.sh"], env=environment, capture_output=True, text=True)
        return done.stdout + done.stderr

    shared = tmp_path / "shared"
    tree = shared / "@NAME@-@DIGEST@"
    (tree / "bin").mkdir(parents=True)
    (tree / "bin/python3").symlink_to("/bin/echo")
    shared.chmod(0o1777)
    assert launch() == f"{tree}/bin/@NAME@\n"
    for theirs in (tree, shared):
        os.chown(theirs, 65534, -1)
        assert f"another user could change {theirs}" in launch()
        os.chown(theirs, 0, -1)
    shared.chmod(0o777)
    assert f"another user could change {shared}" in launch()
    shared.chmod(0o1777)
    tree.symlink_to(tree.rename(tmp_path / "elsewhere"))
    assert f"another user could change {tree}" in launch()


def test_the_unit_and_the_scripts_pass_their_checkers(tmp_path):
    unit = (ROOT / "deploy/aenv-server.service").read_text()
    assert "\nKillMode=process\n" in unit
    (tmp_path / "aenv-server.service").write_text(unit.replace("/usr/local/bin/aenv-server", "/bin/true"))
    for check in (
        ["systemd-analyze", "verify", "--recursive-errors=no", tmp_path / "aenv-server.service"],
        ["shellcheck", *(ROOT / "deploy").glob("*.sh")],
    ):
        assert subprocess.run(check, capture_output=True, text=True, check=True).stderr == ""
