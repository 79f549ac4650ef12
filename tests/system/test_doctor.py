"""`aenv-server doctor`, on this host and on what is left of it after something has been taken away."""

import os
import re
import subprocess
import sys

from agentenv.doctor import CHECKS
from tests.prepared import ROOT

# Imported first, since the user that it becomes may not be able to read the checkout.
AS_NOBODY = "import os; from agentenv import server; os.setgid(65534); os.setuid(65534); server.main()"


def doctor(home, config="", *, prepare="true", program=("-m", "agentenv.server")):
    """`prepare` runs in a mount namespace of its own."""
    (home / "aenv.toml").write_text(config)
    command = [sys.executable, *program, *(["--config", home / "aenv.toml"] if config else []), "doctor"]
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-ec", f'{prepare}; exec "$@"', "sh", *command],
        cwd=ROOT,
        env=os.environ | {"AENV_HOME_PATH": str(home / "home")},
        capture_output=True,
        text=True,
    )
    lines = re.findall(r"^(ok|warn|fail|unknown) +(\S+) +(.*)(?:\n +fix: (.*))?", done.stdout, re.MULTILINE)
    assert [name for _, name, _, _ in lines] == list(CHECKS), done.stdout + done.stderr
    return done.returncode, {name: (grade, text, fix) for grade, name, text, fix in lines}


def graded(findings, wanted):
    return {name for name, (grade, _, _) in findings.items() if grade == wanted}


def test_it_says_what_the_server_uses_and_leaves_nothing(server, tmp_path):
    def network():
        return [subprocess.check_output(each.split()) for each in ("nft list tables", "ip -o link show type tun")]

    before = network()
    status, findings = doctor(tmp_path)
    assert (status, graded(findings, "fail"), graded(findings, "unknown")) == (0, set(), set())
    is_emulated = server.http.get("/overview").json()["accelerator"] == "tcg"
    assert ("emulates" in findings["accelerator"][1]) == is_emulated
    assert network() == before
    assert not (tmp_path / "home").exists()
    assert not [name for _, names, _ in os.walk("/sys/fs/cgroup") for name in names if name.startswith("aenv-doctor")]


def test_each_thing_that_is_missing_is_named_with_its_fix(tmp_path):
    status, findings = doctor(
        tmp_path,
        '[machine]\naccelerator = "kvm"\n[storage]\ntransport = "ublk"\n[snapshot]\nmin_free_mb = 999_999_999',
        prepare="mount -t tmpfs none /dev; mknod /dev/null c 1 3; mount -t tmpfs none /sys/fs/cgroup; ulimit -n 256",
    )
    assert status == 1
    assert graded(findings, "fail") == {"accelerator", "ublk", "FUSE", "cgroups", "nftables", "disk"}
    assert findings["descriptors"][0] == "warn"
    assert all(fix for grade, _, fix in findings.values() if grade != "ok")
    assert "/dev/fuse" in findings["FUSE"][1] and "/dev/net/tun" in findings["nftables"][1]


def test_a_home_that_cannot_run_programs_fails(tmp_path):
    (tmp_path / "home").mkdir()
    status, findings = doctor(tmp_path, prepare='mount -t tmpfs -o noexec none "$AENV_HOME_PATH"')
    assert (status, findings["disk"][0]) == (1, "fail") and "noexec" in findings["disk"][1]


def test_a_timeout_on_fuse_requests_is_warned_of(tmp_path):
    (made_up := tmp_path / "sysctls/fuse").mkdir(parents=True)
    (made_up / "default_request_timeout").write_text("0\n")
    (made_up / "max_request_timeout").write_text("30\n")
    _, findings = doctor(tmp_path, prepare=f"mount --bind {made_up.parent} /proc/sys/fs")
    assert findings["FUSE"][::2] == ("warn", "sysctl -w fs.fuse.max_request_timeout=0")


def test_without_root_it_checks_what_it_can(tmp_path):
    status, findings = doctor(tmp_path, program=("-c", AS_NOBODY))
    assert status == 3
    assert graded(findings, "unknown") >= {"ublk", "FUSE", "cgroups", "nftables"}
    assert findings["programs"][0] == "ok"
