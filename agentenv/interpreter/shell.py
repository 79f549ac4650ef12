"""IPython, with its results, displays and errors turned into events."""

import asyncio
import os
import subprocess
import sys
import traceback
import warnings
from collections.abc import Callable, Coroutine
from typing import Any

import IPython
from IPython.core.async_helpers import get_asyncio_loop
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.formatters import DisplayFormatter
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from agentenv.interpreter import events, results

_OUR_FRAMES = (os.path.dirname(IPython.__file__), os.path.dirname(__file__))

Bundle = dict[str, Any]


class _MainResult(DisplayHook):
    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: Bundle, md_dict: object = None) -> None:
        self.shell.send(results.event(format_dict, is_main=True))


class _Displays(DisplayPublisher):
    def publish(self, data: Bundle, *_: object, **__: object) -> None:
        self.shell.send(results.event(data, is_main=False))

    def clear_output(self, wait: bool = False) -> None:
        pass


class _Formatter(DisplayFormatter):
    def format(self, obj: object, include: object = None, exclude: object = None) -> tuple[Bundle, Bundle]:
        bundle, metadata = super().format(obj, include, exclude)
        return bundle and results.with_structure(obj, bundle), metadata


class Shell(InteractiveShell):
    send: Callable[[bytes], None]

    def init_display_formatter(self) -> None:
        self.display_formatter = _Formatter(parent=self)
        self.configurables.append(self.display_formatter)

    def init_virtualenv(self) -> None:
        pass

    def enable_gui(self, gui: str | None = None) -> None:
        """`%matplotlib inline` calls it."""

    def ask_exit(self) -> None:
        raise SystemExit

    def system(self, cmd: str) -> None:
        """IPython's own uses a terminal, which mixes stderr into stdout and adds carriage returns."""
        sys.stdout.flush()
        self.user_ns["_exit_code"] = subprocess.call(["bash", "-c", self.var_expand(cmd, depth=1)])

    def showtraceback(self, exc_tuple: Any = None, *_: object, **__: object) -> None:
        if error := (exc_tuple or sys.exc_info())[1]:
            self.send(_error_event(error))

    def showsyntaxerror(self, *_: object, **__: object) -> None:
        self.showtraceback()

    showindentationerror = showsyntaxerror


def new_shell(send: Callable[[bytes], None]) -> Shell:
    config = Config()
    config.HistoryManager.enabled = False  # Its thread and its database would not survive a fork.
    shell: Shell = Shell.instance(
        config=config, displayhook_class=_MainResult, display_pub_class=_Displays, colors="NoColor"
    )
    warnings.filterwarnings("ignore", "To exit: use")
    shell.send = send
    shell.loop_runner = _run_awaiting
    shell.enable_matplotlib("inline")
    return shell


def _run_awaiting(cell: Coroutine[Any, Any, object]) -> object:
    loop: asyncio.AbstractEventLoop = get_asyncio_loop()
    task = loop.create_task(cell)
    try:
        return loop.run_until_complete(task)
    except KeyboardInterrupt:  # Or the interrupted code would carry on when a later run awaits.
        task.cancel()
        return loop.run_until_complete(task)


def _error_event(error: BaseException) -> bytes:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_OUR_FRAMES)]
    if isinstance(error, SyntaxError) and all(frame.filename.endswith("/ast.py") for frame in report.stack):
        report.stack.clear()
    return events.error(type(error).__name__, str(report), "".join(report.format()))
