import json
import subprocess
import sys

import pytest
import trio

from agentenv import logs
from agentenv.errors import Invalid
from agentenv.supervisor import Message, Supervisor
from tests.prepared import ROOT

WRITER = """
import logging, os, structlog
from agentenv import logs
logs.configure(logs.LogConfig(), os.environ)
def fail(password):
    raise ValueError("no\\x1b[2J")
try:
    fail("hun" + "ter2")
except ValueError:
    structlog.get_logger().exception("two\\nlines", name="\\udcff", said="\\x1b]0;x\\x07\\x9b")
logging.getLogger("library").warning("from %s", "elsewhere")
"""


def written(**environment):
    return subprocess.run(
        [sys.executable, "-c", WRITER], env=environment, cwd=ROOT, capture_output=True
    ).stderr.decode()


def test_each_event_is_one_line_of_json_with_no_local_variable():
    ours, theirs = map(json.loads, written().splitlines())
    assert (ours["event"], ours["level"]) == ("two\nlines", "error")
    assert "ValueError: no" in ours["exception"] and "hunter2" not in ours["exception"]
    assert (theirs["event"], theirs["logger"]) == ("from elsewhere", "library")


def test_the_variable_chooses_text():
    text = written(AENV_LOG_FORMAT="Compact")
    assert "[warning" in text and "ValueError: no" in text and "hunter2" not in text
    assert text.replace("\n", "").isprintable()
    with pytest.raises(Invalid, match="AENV_LOG_FORMAT must be one of"):
        logs.configure(logs.LogConfig(), {"AENV_LOG_FORMAT": "xml"})


async def test_the_origin_goes_with_a_message_and_no_further(nursery):
    supervisor, later, seen = Supervisor(), trio.Event(), {}

    async def linger():
        await later.wait()
        seen["by a task that outlives the message"] = logs.origin()

    async def handle(_):
        nursery.start_soon(linger)
        seen["by the handler"] = logs.origin()

    async def actor(mailbox):
        seen["at the start"] = logs.origin()
        await mailbox.answer_concurrently(handle)

    nursery.start_soon(supervisor)
    await trio.testing.wait_all_tasks_blocked()
    with logs.working_for({"request": "r1"}):
        await supervisor.child("actor", actor).ask(Message())
    later.set()
    await trio.testing.wait_all_tasks_blocked()
    assert seen == {"at the start": {}, "by the handler": {"request": "r1"}, "by a task that outlives the message": {}}
