"""Try eight patches at once, each in a fork of one running sandbox, and keep the one that passes.

It uses only the stock `e2b` package. Set E2B_API_URL, E2B_SANDBOX_URL and E2B_API_KEY, or run `make demo`.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from e2b import CommandExitException, Sandbox

# Two processes with a TCP connection between them. One counts its requests, in memory only.
COUNTER = """
import os, socket
listener = socket.create_server(("127.0.0.1", 7000))
if os.fork() == 0:
    echo = listener.accept()[0]
    while data := echo.recv(100):
        echo.sendall(data)
connection = socket.create_connection(("127.0.0.1", 7000))
os.mkfifo("ask")
print("ready", flush=True)
count = 0
while True:
    with open("ask", "w") as answer:
        count += 1
        connection.sendall(b"request %d" % count)
        echoed, port = connection.recv(100).decode(), connection.getsockname()[1]
        print(echoed, "in process", os.getpid(), "over port", port, file=answer)
        os.unlink("ask")
        os.mkfifo("ask")
"""
SOURCE = "def median(values):\n    ordered = sorted(values)\n    middle = len(values) // 2\n    return {}\n"
TEST = """from stats import median

assert median([3, 1, 2]) == 2
assert median([4, 1, 3, 2]) == 2.5
assert median([1, 1, 100]) == 1
"""
PATCHES = [
    "values[middle]",
    "ordered[middle - 1]",
    "sum(values) / len(values)",
    "(ordered[0] + ordered[-1]) / 2",
    "(ordered[middle] + ordered[middle - 1]) / 2",
    "(ordered[middle] + ordered[~middle]) / 2",
    "(ordered[middle] + ordered[~middle]) // 2",
    "max(ordered[:middle])",
]


@contextmanager
def step(title):
    began = time.perf_counter()
    yield
    print(f"{(time.perf_counter() - began) * 1000:7.0f} ms  {title}")


def say(text):
    print(" " * 14 + text)


def passes(sandbox):
    try:
        sandbox.commands.run("python3 -B test_stats.py", cwd="repo")
    except CommandExitException:
        return False
    return True


def try_patch(sandbox, patch):
    sandbox.files.write("repo/stats.py", SOURCE.format(patch))
    return passes(sandbox)


def main():
    with ExitStack() as sandboxes:
        with step("create a sandbox"):
            parent = sandboxes.enter_context(Sandbox.create())

        with step("start a process that holds state in memory and a TCP connection"):
            parent.files.write("counter.py", COUNTER)
            counter = parent.commands.run("exec python3 counter.py", background=True, timeout=0)
            next(iter(counter))
            counter.disconnect()
            before = parent.commands.run("cat ask").stdout.strip()
        say(before)

        with step("write a repository whose test fails"):
            parent.files.write("repo/stats.py", SOURCE.format("ordered[middle]"))
            parent.files.write("repo/test_stats.py", TEST)
            identity = "-c user.name=demo -c user.email=demo@localhost"
            parent.commands.run(f"git init -q && git add . && git {identity} commit -qm Start", cwd="repo")
            assert not passes(parent)

        with step(f"fork into {len(PATCHES)}"):
            children = [sandboxes.enter_context(child) for child in parent.fork(count=len(PATCHES), timeout=300)]

        with step("try a patch in each, and run the test"), ThreadPoolExecutor(len(children)) as threads:
            verdicts = list(threads.map(try_patch, children, PATCHES))
        for patch, passed in zip(PATCHES, verdicts, strict=True):
            say(f"{'PASS' if passed else 'fail'}  {patch}")

        winner = children[verdicts.index(True)]
        with step("pause the winner"):
            winner.pause()
        with step("resume it, and ask its process again"):
            after = winner.connect().commands.run("cat ask").stdout.strip()
        say(after)
        assert after == before.replace("request 1", "request 2"), "the process or its connection did not live on"
        assert parent.commands.run("git status --short", cwd="repo").stdout == "", "a fork changed its parent"

        with step("kill them all"):
            sandboxes.close()


if __name__ == "__main__":
    main()
