"""What a build is to do, whichever way it was written down.

An action says all that its outcome depends on, so with the snapshot before it, it is the key to the cache.
"""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator

from e2b_dockerfile_utils import ShellLex
from msgspec import Struct
from msgspec.structs import replace

from agentenv.errors import Invalid
from agentenv.model import Context

STEPS_MAX = 1000
ENV_BYTES_MAX = 256 * 1024
EXPANSION_BYTES_MAX = 2 * 1024 * 1024
LOGIN_SHELL = ("/bin/bash", "-l", "-c")  # The agent falls back on /bin/sh.

# A template says here what it runs, so that one built on top of it can start the same.
START_LABEL, READY_LABEL = "agentenv.start-command", "agentenv.ready-command"


class Image(Struct, frozen=True, tag=True):
    reference: str


class FromTemplate(Struct, frozen=True, tag=True):
    reference: str


class Uploaded(Struct, frozen=True, tag=True):
    """Files of an uploaded archive."""

    hash: str
    is_context: bool = False  # Then it holds more than this step copies, and links among the sources are followed.
    ignored: tuple[str, ...] = ()
    unpack: bool = False


class FromStage(Struct, frozen=True, tag=True):
    index: int


class Inline(Struct, frozen=True, tag=True):
    """The content of one file."""

    text: str


class Download(Struct, frozen=True, tag=True):
    url: str
    sha256: str = ""


class Action(Struct, frozen=True, tag=True):
    """Something that changes the sandbox."""


class Prepare(Action, frozen=True):
    """Make a base ready for steps: stop its processes, and make its working directory."""

    workdir: str | None


class Run(Action, frozen=True):
    argv: tuple[str, ...]
    user: str
    workdir: str | None
    env: dict[str, str]
    script: str | None = None  # A program with a #! line, to be put at argv[0].


class Copy(Action, frozen=True):
    origin: Uploaded | FromStage | Image | Inline | Download
    sources: tuple[str, ...]
    destination: str  # Ends in / if it must be a directory. A relative one starts at the home of `user`.
    owner: str | None  # None: root, but files from a stage or from an archive that is unpacked keep theirs.
    mode: int | None
    user: str = "root"


class MakeDirectory(Action, frozen=True):
    path: str
    owner: str


class AddUser(Action, frozen=True):
    name: str
    sudo: bool = False


class Finish(Action, frozen=True):
    start: Run | None
    ready: Run | None


class Step(Struct, frozen=True):
    name: str  # As E2B's clients know it: `base`, or its number.
    text: str
    context: Context  # After it.
    actions: tuple[Action, ...] = ()
    force: bool = False
    warning: str = ""


class Stage(Struct, frozen=True):
    base: Image | FromTemplate
    steps: Callable[[Context], Iterator[Step]]  # They depend on the variables of the base.


class Recipe(Struct, frozen=True):
    stages: tuple[Stage, ...]  # The last is the template. Others are built only if it copies from them.
    force: bool = False
    start_command: str | None = None  # None: what the steps or the base say. Empty: nothing.
    ready_command: str | None = None


class BadStep(Invalid):
    def __init__(self, step: str, message: str) -> None:
        super().__init__(message)
        self.step = step


def with_env(context: Context, added: dict[str, str]) -> Context:
    return replace(context, env=checked_env(context.env | added))


def checked_env(env: dict[str, str]) -> dict[str, str]:
    for name, value in env.items():
        if not name or "=" in name or "\0" in name + value:
            raise Invalid(f"{name[:100]!r} is no name for a variable, or its value holds a zero byte")
    if sum(len(name) + len(value) for name, value in env.items()) > ENV_BYTES_MAX:
        raise Invalid(f"the variables take more than {ENV_BYTES_MAX} bytes")
    return env


def with_startup(context: Context, start: str | None, ready: str | None) -> Context:
    """A new start command drops the ready command that was meant for the old one."""
    labels = dict(context.labels)
    if start is not None:
        labels |= {START_LABEL: start, READY_LABEL: ""}
    if ready is not None:
        labels[READY_LABEL] = ready
    return replace(context, labels={k: v for k, v in labels.items() if v or k not in (START_LABEL, READY_LABEL)})


def finish(context: Context) -> Finish:
    start, ready = (
        Run((*LOGIN_SHELL, context.labels[label]), context.user, context.workdir, context.env)
        if label in context.labels
        else None
        for label in (START_LABEL, READY_LABEL)
    )
    return Finish(start, ready)


def under(directory: str | None, path: str) -> str:
    """Resolve a path. One that can only be a directory ends in a slash."""
    joined = posixpath.normpath(posixpath.join(directory or "", path)).replace("//", "/")
    return f"{joined.rstrip('/')}/" if posixpath.basename(path) in ("", ".", "..") else joined


def parse_mode(text: str) -> int | None:
    if not text:
        return None
    if len(text) > 5 or text.strip("01234567") or int(text, 8) > 0o7777:
        raise Invalid(f"{text[:100]!r} is not an octal mode such as 0755")
    return int(text, 8)


def with_ports(context: Context, ports: Iterable[str]) -> Context:
    added = (port.lower() if "/" in port else f"{port}/tcp" for port in ports)
    return replace(context, ports=tuple(dict.fromkeys((*context.ports, *added))))


def with_volumes(context: Context, volumes: Iterable[str]) -> Context:
    return replace(context, volumes=tuple(dict.fromkeys((*context.volumes, *volumes))))


class Expander:
    """Puts in the values of variables, as Docker does. Variables can multiply, so one stage has a budget."""

    def __init__(self, escape: str = "\\") -> None:
        self._escape, self._room_bytes = escape, EXPANSION_BYTES_MAX

    def expand(self, text: str, env: dict[str, str], **lexer_options: bool) -> str:
        """Raises ValueError for bad syntax."""
        most = len(text) + sum(len(env.get(name, "")) for name in re.findall(r"\$\{?(\w+)", text))
        for name in re.findall(r"\$\{(\w+)//", text):  # Each character of the value may be replaced.
            most = min(most * (len(env.get(name, "")) + 1), EXPANSION_BYTES_MAX + 1)
        if most > self._room_bytes:
            raise Invalid(f"with {text[:100]!r}, variables expand to more than {EXPANSION_BYTES_MAX} bytes")
        expanded = ShellLex(self._escape, env=env, skip_unset_env=False, **lexer_options).process_word(text)
        self._room_bytes -= max(len(expanded), len(text))
        return expanded
