"""Each feature, described once.

A case prepares what it needs and then loops over `turns`. Each is an interface, a size, and `timed`, which puts the
time of a block in the row that it names. A case checks every result, outside those blocks.
"""

import os
import shutil
import tarfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import e2b_code_interpreter
from e2b import Sandbox, Volume

from agentenv.model import new_id
from benches.features.interfaces import LIFE_SECONDS, Http
from benches.network import policy_of
from benches.workload import COMMAND, RESULT
from tests import registry
from tests.building import write_tree
from tests.running_server import Server

LARGER = 10
AT_ONCE = "at once"  # Each is a call of its own, and so for the CLI a program.
PORT = 8080


class Stage(NamedTuple):
    server: Server  # Or a fleet.
    sandbox: Sandbox  # For the cases that leave it as it was. Every other one is killed after its case.
    directory: Path


class Case(NamedTuple):
    play: Callable
    sizes: tuple[int, int]
    unit: str
    needs: str  # An operation, without which an interface gets no turn.
    rehearsals: int  # How many of the sizes begin with a turn that does not count, since a first one is slower.


CASES = {}


def case(small, unit, needs="run", *, rehearsals=2):
    def register(play):
        CASES[play.__name__] = Case(play, (small, small * LARGER), unit, needs, rehearsals)

    return register


def at_once(operation, *arguments):
    with ThreadPoolExecutor(len(arguments[0])) as threads:
        return list(threads.map(operation, *arguments))


def change_memory(sandbox, mib):
    sandbox.commands.run(f"yes {new_id()} | dd of=/dev/shm/data bs=1M count={mib} iflag=fullblock conv=notrunc")


@case(1, AT_ONCE, rehearsals=1)
def lifetimes(stage, turns):
    for via, count, timed in turns:
        with timed("create, with a pool of 2"):
            made = at_once(type(via).create, [via] * count)
        with timed("kill"):
            at_once(via.kill, made)


@case(2, "sandboxes")
def listing(stage, turns):
    running = 1
    for via, count, timed in turns:
        if running < count:
            running += len(stage.sandbox.fork(count=count - running))
        with timed("list"):
            listed = via.list()
        assert len(listed) == count


@case(4, "MiB changed")
def captures(stage, turns):
    sandbox = Sandbox.create(timeout=LIFE_SECONDS)
    for via, mib, timed in turns:
        change_memory(sandbox, mib)
        with timed("pause"):
            via.pause(sandbox)
        with timed("resume, still frozen"):
            via.resume(sandbox)
        change_memory(sandbox, mib)
        with timed("snapshot"):
            via.snapshot(sandbox, new_id())


@case(1, "children", rehearsals=1)
def forks(stage, turns):
    parent = Sandbox.create(timeout=LIFE_SECONDS)
    for via, count, timed in turns:
        with timed("fork"):
            children = via.fork(parent, count)
        assert at_once(Sandbox.kill, children) == [True] * count


@case(1, AT_ONCE)
def commands(stage, turns):
    for via, count, timed in turns:
        with timed("command"):
            results = at_once(via.run, [stage.sandbox] * count, [COMMAND] * count)
        assert results == [RESULT.strip()] * count


@case(1, "MiB")
def streams(stage, turns):
    for via, mib, timed in turns:
        stage.sandbox.files.write("/dev/shm/text", (b"x" * 63 + b"\n") * (mib << 14))
        with timed("a command's output"):
            printed = via.run(stage.sandbox, "cat /dev/shm/text")
        with timed("a command's input"):
            counted = via.pipe(stage.sandbox, "wc -c", bytes(mib << 20))
        assert len(printed) + 1 == int(counted) == mib << 20


@case(200, "lines")
def terminals(stage, turns):
    for via, lines, timed in turns:
        with timed("a shell on a PTY"):
            screen = via.type_in_shell(stage.sandbox, f"seq -f 'line %g' {lines}; exit\n")
        assert f"line {lines}\r\n".encode() in screen


@case(2, "MiB")
def files(stage, turns):
    local, copy = stage.directory / "file", stage.directory / "copy"
    for via, mib, timed in turns:
        local.write_bytes(data := os.urandom(mib << 20))
        with timed("upload a file"):
            via.upload(stage.sandbox, local, "/home/user/file")
        with timed("download a file"):
            via.download(stage.sandbox, "/home/user/file", copy)
        assert copy.read_bytes() == data
        stage.sandbox.files.remove("/home/user/file")


@case(20, "files")
def directories(stage, turns):
    for via, count, timed in turns:
        local, remote = stage.directory / new_id(), f"/home/user/{new_id()}"
        write_tree(local, {f"{number}.py": "pass\n" * 200 for number in range(count)})
        with timed("upload a directory"):
            via.upload_directory(stage.sandbox, local, remote)
        if hasattr(via, "list_directory"):
            with timed("list a directory"):
                via.list_directory(stage.sandbox, remote)
        assert len(stage.sandbox.files.list(remote)) == count


@case(1, "MiB", "fetch")
def ports(stage, turns):
    script = f"truncate -s 1M 1; truncate -s 10M 10; exec python3 -um http.server -b 127.0.0.1 {PORT}"
    web_server = stage.sandbox.commands.run(script, background=True, timeout=0)
    next(iter(web_server))
    for via, mib, timed in turns:
        with timed("fetch from a guest's port"):
            content = via.fetch(stage.sandbox, PORT, f"/{mib}")
        assert len(content) == mib << 20
    web_server.kill()


@case(100, "rules")
def network(stage, turns):
    for via, count, timed in turns:
        with timed("update the network"):
            via.deny(stage.sandbox, list(policy_of(count).deny_out))
        assert len(stage.sandbox.get_info().network["deny_out"]) == count
        stage.sandbox.update_network({})


@case(1, AT_ONCE, rehearsals=1)
def new_volumes(stage, turns):
    for via, count, timed in turns:
        with timed("create a volume"):
            at_once(via.create_volume, [new_id() for _ in range(count)])
        assert [Volume.destroy(each.volume_id) for each in Volume.list()] == [True] * count


@case(1, "MiB")
def volumes(stage, turns):
    volume = Volume.create(new_id())
    sandbox = Sandbox.create(timeout=LIFE_SECONDS, volume_mounts={"/mnt/volume": volume})
    for via, mib, timed in turns:
        path, data = f"/{new_id()}", os.urandom(mib << 20)
        with timed("a command that writes to a volume"):
            via.run(sandbox, f"dd if=/dev/zero of=/mnt/volume{path} bs=1M count={mib} status=none")
        assert volume.get_info(path).size == len(data)
        if hasattr(via, "write_volume"):
            with timed("upload to a volume"):
                via.write_volume(volume, path, data)
            with timed("download from a volume"):
                content = via.read_volume(volume, path)
            assert content == data


@case(10, "files changed", rehearsals=1)
def steps(stage, turns):
    sandbox = Sandbox.create(timeout=LIFE_SECONDS)
    clean = Http(stage.server).checkpoint(sandbox)
    for via, count, timed in turns:
        sandbox.commands.run(f"for name in {{1..{count}}}; do echo changed > $name; done")
        with timed("checkpoint"):
            via.checkpoint(sandbox)
        with timed("diff"):
            changes = via.diff(sandbox, clean, "/home")
        assert len(changes) == count
        if hasattr(via, "grade"):
            with timed("grade"):
                printed = via.grade(sandbox, f"echo $(<{count})")
            assert printed == "changed\n"
        with timed("rollback"):
            via.rollback(sandbox, clean)
        assert not sandbox.files.exists("1")


@case(1, "steps", rehearsals=1)
def builds(stage, turns):
    for via, count, timed in turns:
        with timed("build a template"):
            via.build(new_id(), "e2bdev/base", [f"echo {new_id()} >> made" for _ in range(count)])


@case(4, "MiB in the image", rehearsals=0)
def images(stage, turns):
    archive, exported = stage.directory / "image.tar", stage.directory / "exported"
    for via, mib, timed in turns:
        layer = registry.tar_of({f"data/{number}": os.urandom(64 << 10) for number in range(mib * 16)})
        layout = registry.derived(registry.busybox_image(), stage.directory / (name := new_id()), [layer])
        with tarfile.open(archive, "w") as packed:
            packed.add(layout, ".")
        shutil.rmtree(layout)
        if hasattr(via, "import_image"):
            with timed("import an image"):
                via.import_image(name, archive)
        else:
            Http(stage.server).import_image(name, archive)
        with timed("make a template of it, with a boot"):
            via.build(name, name, [])
        if hasattr(via, "export_snapshot"):
            with timed("export that"):
                via.export_snapshot(name, exported)
            with timed("import the export"):
                via.import_snapshot(new_id(), exported)


@case(1, "cells in turn", "run_code")
def interpreter(stage, turns):
    sandbox = e2b_code_interpreter.Sandbox.create(timeout=LIFE_SECONDS)
    for via, count, timed in turns:
        with timed("run code"):
            results = [via.run_code(sandbox, f"{number} + 1") for number in range(count)]
        assert results[-1] == str(count)
