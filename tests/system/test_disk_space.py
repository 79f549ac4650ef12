"""What a guest's writes cost the host."""

from agentenv.storage.dead_space import DEAD_BYTES_KEPT
from tests.running_server import eventually

MIB = 1 << 20
FILE_MIB = 32


def test_rewriting_a_file_stays_bounded_and_deleting_it_frees_the_space(server, sandbox):
    uppers = server.home / "devices"
    sandbox.commands.run("touch file && sync")
    before = {path: path.stat().st_blocks * 512 for path in uppers.glob("*.data")}

    def growth():
        return max(path.stat().st_blocks * 512 - before.get(path, 0) for path in uppers.glob("*.data"))

    rewrite = f"dd if=/dev/zero of=file bs=1M count={FILE_MIB} conv=notrunc,fsync status=none"
    sandbox.commands.run(f"for round in 1 2 3 4 5; do {rewrite}; done", timeout=240)
    eventually(lambda: FILE_MIB * MIB <= growth() < FILE_MIB * MIB + DEAD_BYTES_KEPT + 2 * MIB)
    sandbox.commands.run("rm file && sync")
    eventually(lambda: growth() < DEAD_BYTES_KEPT + 2 * MIB)
