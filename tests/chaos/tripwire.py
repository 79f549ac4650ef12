"""The real server, run with a wire on which it stops at a chosen step. Nothing in `agentenv` knows of this.

A step is a place where an actor waits while it handles a message or an alarm, and is named by the calls that lead
there. Steps are found by watching trio's scheduler, so a new one is tested without being listed anywhere.
"""

import os
import queue
import sys
import threading
from contextlib import suppress
from pathlib import Path

import trio
import trio.lowlevel

from agentenv import server, supervisor, tasks
from agentenv.actors import capture, node, sandbox
from agentenv.actors.sandbox import actor as sandbox_actor
from agentenv.actors.storage import layer, leases, merger
from agentenv.errors import NotFound

CALLS_MAX = 4  # In a step's name. Ways that differ only further out count as one.

# These lead to no capture, publish or restore, or come at times of their own.
_UNWATCHED = {"OpenGuest", "Sweep", "Count", "Prime", "Refresh", "Follow", "Check", "Unleased"}
_ACTORS = str(Path(capture.__file__).parent)
_ANSWER, _KEEP = supervisor.Mailbox._answer.__code__, supervisor.Supervisor._keep.__code__
_ALARM = sandbox_actor._Actor._on_alarm.__code__

# So that small, short-lived sandboxes have their layers merged and their memory shared, as large and old ones do.
_LOWERED = [(merger, "MEMORY_DEPTH", 2), (merger, "DISK_DEPTH", 3), (capture, "PRIVATE_BYTES_MAX", 12 << 20)]


class _Wire(trio.abc.Instrument):
    def __init__(self, orders, reports):
        self._orders, self._reports = orders, reports
        self._verdicts = queue.SimpleQueue()
        self._seen = None  # While watching: the steps so far.
        self._armed = None  # A step, and whether to stop when its wait is over or when it has begun.
        self._leases, self._nodes = _instances(leases.Leases), _instances(node.Node)

    def before_run(self):
        self._token = trio.lowlevel.current_trio_token()

    def obey(self):
        while True:
            try:
                order, argument = self._orders.recv()
            except EOFError:  # The test has been killed.
                os._exit(1)
            answer = None
            match order:
                case "watch":
                    self._seen, self._armed = {}, argument
                case "rest":
                    answer, self._seen, self._armed = list(self._seen or ()), None, None
                case "go on":
                    self._verdicts.put(argument)
                case "leases":
                    answer = sorted(f"{each._kind}-{name}" for each in self._leases for name in each.held())
                case "spill":  # As when the node is out of memory.
                    self._token.run_sync_soon(self._spill, argument)
            self._orders.send(answer)

    def _spill(self, sandbox_id):
        self._nodes[0].sandbox(sandbox_id).tell(sandbox.Sink(even_if_busy=True))

    def before_task_step(self, task):
        self._look(task, "after")

    def after_task_step(self, task):
        self._look(task, "during")

    def _look(self, task, side):
        if (seen := self._seen) is None or not (step := _step_of(task)):
            return
        seen[step] = None
        if self._armed == (step, side):
            self._armed = None
            self._reports.send("/".join(_actors_above(task)[1:]))
            for path in self._verdicts.get():  # The whole event loop stands still meanwhile.
                with suppress(NotFound):
                    self._nodes[0].supervisor.kill(path)


def _instances(kind):
    """A list of all that are made from now on."""
    made, make = [], kind.__init__

    def make_known(self, *arguments, **options):
        make(self, *arguments, **options)
        made.append(self)

    kind.__init__ = make_known
    return made


def _frames(task):
    """Outermost first. Those of a job in `gather` follow those of the task that waits for it."""
    frames = [frame for frame, _ in task.iter_await_frames() if frame]
    if frames and frames[0].f_code.co_filename == tasks.__file__:
        return _frames(task.parent_nursery.parent_task) + frames
    return frames


def _step_of(task):
    frames = _frames(task)
    handling = next((index for index, frame in enumerate(frames) if frame.f_code in (_ANSWER, _ALARM)), None)
    if handling is None:
        return None
    message = (
        type(frames[handling].f_locals["letter"].message).__name__ if frames[handling].f_code is _ANSWER else "Alarm"
    )
    if message in _UNWATCHED:
        return None
    own = [frame for frame in frames[handling:] if frame.f_code.co_filename.startswith(_ACTORS)]
    calls = [f"{frame.f_code.co_name}+{frame.f_lineno - frame.f_code.co_firstlineno}" for frame in own]
    return f"{message}: {' '.join(calls[-CALLS_MAX:])}" if calls else None


def _actors_above(task):
    """Their names, from the root down."""
    found = []
    while task.parent_nursery:
        frame = getattr(task.coro, "cr_frame", None)
        if frame and frame.f_code is _KEEP:
            found.insert(0, frame.f_locals["child"].name)
        task = task.parent_nursery.parent_task
    return found


async def _do_nothing(*_):
    pass


def serve(config, variables, log, orders, reports, syncs):
    """What a new process does."""
    os.setsid()
    os.environ.update(variables)
    with open(log, "a") as file:
        for fd in (1, 2):
            os.dup2(file.fileno(), fd)
    for fd in map(int, os.listdir("/proc/self/fd")):  # Or the keeper would hold the pipes that tell of this one's end.
        if fd > 2 and os.path.exists(f"/proc/self/fd/{fd}"):
            os.set_inheritable(fd, False)
    for module, name, value in _LOWERED:
        assert getattr(module, name) > value
        setattr(module, name, value)
    if not syncs:
        layer.Layers.sync = _do_nothing

    wire, run = _Wire(orders, reports), trio.run
    trio.run = lambda *arguments, **options: run(*arguments, **options, instruments=[wire])
    threading.Thread(target=wire.obey, daemon=True).start()
    sys.argv = ["aenv-server", "--config", str(config)]
    server.main()
