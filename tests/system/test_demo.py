import subprocess
import sys

from tests.prepared import ROOT


def test_the_demo_finds_the_one_right_patch_and_cleans_up(server):
    before = server.http.get("/v2/sandboxes").json()
    printed = subprocess.check_output([sys.executable, ROOT / "examples/best_of_eight.py"], text=True)
    assert [line.split(maxsplit=1)[1] for line in printed.splitlines() if "PASS" in line] == [
        "(ordered[middle] + ordered[~middle]) / 2"
    ]
    assert "request 2 in process" in printed
    assert len(server.http.get("/v2/sandboxes").json()) <= len(before)
