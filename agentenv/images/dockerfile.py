"""From a Dockerfile to stages and steps, with Docker's meaning. A port of BuildKit's parser does the syntax."""

import codecs
import posixpath
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO
from urllib.parse import unquote, urlsplit

from e2b_dockerfile_utils import (
    DockerfileHeredoc,
    DockerfileInstruction,
    PatternMatcher,
    chomp_heredoc_content,
    parse_dockerfile_ast,
    parse_heredoc,
)
from msgspec import Struct
from msgspec.structs import replace

from agentenv.errors import Invalid, TooLarge
from agentenv.images import steps
from agentenv.images.build_archives import Archive
from agentenv.images.oci import DEFAULT_PATH
from agentenv.images.steps import Action, BadStep, Copy, FromStage, Image, Stage, Step, Uploaded
from agentenv.model import Context

BYTES_MAX = 512 * 1024
STAGES_MAX = 100

_FLAGS = {
    "FROM": {"platform"},
    "RUN": {"mount", "network", "security"},
    "COPY": {"from", "chown", "chmod", "link"},
    "ADD": {"chown", "chmod", "link", "checksum", "unpack"},
    "HEALTHCHECK": {"interval", "timeout", "start-period", "start-interval", "retries"},
}
_PLATFORM = {"PLATFORM": "linux/amd64", "OS": "linux", "ARCH": "amd64", "VARIANT": ""}
_PLATFORM_ARGS = {side + name: value for side in ("TARGET", "BUILD") for name, value in _PLATFORM.items()}
_PROXY_ARGS = {"http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"}  # They need no ARG.
_SCRIPT = "/dev/shm/.build-script"

Numbered = tuple[int, DockerfileInstruction]


def read_context(file: IO[bytes], bytes_max: int, path: str, text: str | None) -> tuple[str, tuple[str, ...]]:
    """The Dockerfile, unless it is given, and the patterns of .dockerignore. Blocks."""
    archive = Archive(file, bytes_max)

    def read(name: str) -> str | None:
        content = archive.read(name, BYTES_MAX)
        return None if content is None else decode(name, content)

    if text is None and (text := read(path)) is None and (text := read(path.lower())) is None:
        raise Invalid(f"the context has no file {path!r}")
    own = read(f"{path}.dockerignore")
    ignored = (read(".dockerignore") or "" if own is None else own).splitlines()
    try:
        PatternMatcher(ignored)
    except ValueError as error:
        raise Invalid(f".dockerignore: {error}") from None
    return text, tuple(ignored)


def decode(name: str, content: bytes) -> str:
    try:  # PowerShell writes UTF-16.
        return content.decode("utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise Invalid(f"line {line} of {name} is not UTF-8 text; save the file as UTF-8") from None


class _File(Struct, frozen=True):
    escape: str
    context: Uploaded | None
    given_args: dict[str, str]
    global_args: dict[str, str]
    stage_names: dict[str, int]


def stages(text: str, context: Uploaded | None, build_args: dict[str, str], target: str | None) -> tuple[Stage, ...]:
    """Up to the target. Raises Invalid for what is wrong whatever the base images hold."""
    if len(text) > BYTES_MAX:
        raise TooLarge(f"the Dockerfile is over the limit of {BYTES_MAX} bytes")
    if "\0" in text:
        raise Invalid("the Dockerfile holds zero bytes; save it as UTF-8")
    try:  # Line ends are changed in heredocs too, where a shell would take the CR for part of a word.
        tree = parse_dockerfile_ast(re.sub(r"\r+\n?", "\n", text))
    except ValueError as error:
        hint = "; the word that ends it must be alone on its line, with no spaces around it"
        raise Invalid(str(error)[:500] + hint * str(error).endswith("unterminated heredoc")) from None
    if len(tree.instructions) > steps.STEPS_MAX or sum(each.name == "FROM" for each in tree.instructions) > STAGES_MAX:
        raise TooLarge(f"the Dockerfile has more than {steps.STEPS_MAX} instructions or {STAGES_MAX} stages")
    file = _File(tree.escape_token, context, steps.checked_env(build_args), dict(_PLATFORM_ARGS), {})
    outside = _Translator(file, Context(), file.global_args)
    # A stage that starts from an earlier one repeats its instructions, and finds them in the cache.
    found: list[tuple[Image, list[Numbered]]] = []
    for number, each in enumerate(tree.instructions, 1):
        with _blaming(number, each):
            _check(each)
            if each.name == "FROM":
                reference = outside.base(each)
                parent = file.stage_names.get(reference.lower())
                base, inherited = (Image(reference), []) if parent is None else found[parent]
                if len(each.args) == 3 and file.stage_names.setdefault(each.args[2].lower(), len(found)) != len(found):
                    raise Invalid(f"two stages are named {each.args[2]!r}")
                found.append((base, [*inherited, (number, each)]))
            elif found:
                found[-1][1].append((number, each))
            elif each.name == "ARG":
                outside.declare(each)
            else:
                raise Invalid(f"{each.name} comes before the first FROM")
    if not found:
        raise Invalid("the Dockerfile has no FROM")
    if target and target.lower() not in file.stage_names:
        raise Invalid(f"the Dockerfile has no stage named {target!r}")
    last = file.stage_names[target.lower()] if target else len(found) - 1
    starts = [number for number, each in enumerate(tree.instructions, 1) if each.name == "FROM"]
    return tuple(Stage(base, partial(_steps, file, starts, its)) for base, its in found[: last + 1])


def _steps(file: _File, starts: list[int], instructions: list[Numbered], context: Context) -> Iterator[Step]:
    translator = _Translator(file, replace(context, workdir=context.workdir or "/"), {})
    for number, each in instructions:
        if each.name == "FROM":
            translator.begin_stage(starts.index(number))
            yield Step("base", "", translator.context)
            continue
        with _blaming(number, each):
            actions, warning = translator.apply(each), _warning(each)
        text = each.name if each.name in ("ENV", "ARG") else each.original  # Those may hold secrets.
        yield Step(str(number), f"{text} (line {each.start_line})", translator.context, actions, warning=warning)


class _Translator:
    def __init__(self, file: _File, context: Context, args: dict[str, str]) -> None:
        self.context = context
        self._file, self._args = file, args
        self._shell: tuple[str, ...] = ("/bin/sh", "-c")
        self._expander = steps.Expander(file.escape)
        self._stage = 0
        self._has_own_cmd = False
        self._health_check: str | None = None

    def begin_stage(self, index: int) -> None:
        self._stage, self._has_own_cmd = index, False

    def base(self, instruction: DockerfileInstruction) -> str:
        platform = self._expand(_flags(instruction).get("platform", ""))
        if platform and not re.fullmatch(r"(linux/)?(amd64|x86_64)(/v\d)?|linux", platform):
            raise Invalid(f"sandboxes run linux/amd64, not {platform}")
        if not (reference := self._expand(instruction.args[0])):
            raise Invalid(f"{instruction.args[0]} is empty; give it a value as a build argument")
        return reference

    def declare(self, instruction: DockerfileInstruction) -> None:
        for word in instruction.args:
            name, has_default, default = word.partition("=")
            if name in self._file.given_args:
                self._args[name] = self._file.given_args[name]
            elif has_default:
                self._args[name] = self._expand(default)
            elif name in self._file.global_args:
                self._args[name] = self._file.global_args[name]
            steps.checked_env(self._args)

    def apply(self, instruction: DockerfileInstruction) -> tuple[Action, ...]:
        context, args = self.context, instruction.args
        match instruction.name:
            case "RUN":
                return (self._run(instruction),)
            case "COPY" | "ADD":
                return tuple(self._copies(instruction))
            case "WORKDIR":
                path = steps.under(context.workdir, self._expand(args[0])).rstrip("/") or "/"
                self.context = replace(context, workdir=path)
                return () if path == "/" else (steps.MakeDirectory(path, context.user),)
            case "ARG":
                self.declare(instruction)
            case "ENV":
                self.context = steps.with_env(context, self._pairs(args))
            case "LABEL":
                self.context = replace(context, labels=context.labels | self._pairs(args))
            case "USER":
                self.context = replace(context, user=self._expand(args[0]) or "root")
            case "EXPOSE":
                self.context = steps.with_ports(context, " ".join(map(self._expand, args)).split())
            case "VOLUME":
                self.context = steps.with_volumes(context, map(self._expand, args))
            case "SHELL":
                self._shell = tuple(args)
            case "CMD":
                self._has_own_cmd = True
                self._start(context.entrypoint, self._argv(args, instruction.json))
            case "ENTRYPOINT":  # It drops a CMD that came with the base.
                self._start(self._argv(args, instruction.json), context.cmd if self._has_own_cmd else ())
            case "HEALTHCHECK":
                self._health_check = shlex.join(self._argv(args[1:], instruction.json)) if args[1:] else ""
                if steps.START_LABEL in context.labels:
                    self.context = steps.with_startup(context, None, self._health_check)
        return ()

    def _start(self, entrypoint: tuple[str, ...], cmd: tuple[str, ...]) -> None:
        context, command = replace(self.context, entrypoint=entrypoint, cmd=cmd), shlex.join(entrypoint + cmd)
        self.context = steps.with_startup(context, command, self._health_check if command else None)

    def _argv(self, args: list[str], is_json: bool) -> tuple[str, ...]:
        return tuple(args) if is_json else (*self._shell, *args)

    def _run(self, instruction: DockerfileInstruction) -> steps.Run:
        proxies = {name: value for name, value in self._file.given_args.items() if name.lower() in _PROXY_ARGS}
        context, args, heredocs = self.context, instruction.args, instruction.heredocs
        run = partial(steps.Run, user=context.user, workdir=context.workdir, env=proxies | self._args | context.env)
        if len(heredocs) == 1 and re.fullmatch(r"<<-?\s*\S+", args[0]):
            script = _content(heredocs[0])
            return run((_SCRIPT,), script=script) if script.startswith("#!") else run((*self._shell, script))
        if heredocs:  # They are the shell's to read.
            args = [args[0] + "".join(f"\n{each.content}{each.name}" for each in heredocs)]
        return run(self._argv(args, instruction.json))

    def _copies(self, instruction: DockerfileInstruction) -> Iterator[Copy]:
        flags = {name: self._expand(value) for name, value in _flags(instruction).items()}
        *words, last = instruction.args
        destination = steps.under(self.context.workdir, self._expand(last))
        if len(words) > 1 and not destination.endswith("/"):
            raise Invalid(f"with several sources the destination must be a directory: write {last}/")
        owner, mode = flags.get("chown") or None, steps.parse_mode(flags.get("chmod", ""))
        copy = partial(Copy, destination=destination, owner=owner, mode=mode)
        heredocs, paths = {each.name: each for each in instruction.heredocs}, []
        for word in words:
            if (marker := parse_heredoc(word)) and (heredoc := heredocs.get(marker.name)):
                text = self._expand(_content(heredoc), heredoc=True) if heredoc.expand else _content(heredoc)
                yield copy(steps.Inline(text), (posixpath.basename(heredoc.name),))
            elif re.match(r"[a-z][a-z0-9+.-]*://|git@", source := self._expand(word), re.IGNORECASE):
                name = posixpath.basename(unquote(urlsplit(source).path))
                yield copy(_download(instruction.name, source, flags), (name,))
            else:
                paths.append(source)
        if paths:
            yield copy(self._origin(instruction.name, flags), tuple(paths))

    def _origin(self, verb: str, flags: dict[str, str]) -> Uploaded | FromStage | Image:
        if name := flags.get("from"):
            index = int(name) if name.isdecimal() else self._file.stage_names.get(name.lower())
            if index is not None and index >= self._stage:
                raise Invalid(f"--from={name} is not an earlier stage")
            return Image(name) if index is None else FromStage(index)
        if self._file.context is None:
            raise Invalid(f"{verb} needs a context; upload one and give its contextHash")
        return replace(self._file.context, unpack=verb == "ADD" and flags.get("unpack") != "false")

    def _pairs(self, args: list[str]) -> dict[str, str]:
        return {self._expand(name): self._expand(value) for name, value in zip(args[::3], args[1::3], strict=True)}

    def _expand(self, word: str, *, heredoc: bool = False) -> str:
        env = {"PATH": DEFAULT_PATH} | self._args | self.context.env
        return self._expander.expand(word, env, skip_process_quotes=heredoc)


def _check(instruction: DockerfileInstruction) -> None:
    name, args = instruction.name, instruction.args
    if unknown := _flags(instruction).keys() - _FLAGS.get(name, set()):
        raise Invalid(f"{name} --{min(unknown)} is not supported")
    for flag in instruction.flags:
        if flag.startswith("--mount") and not re.search(r"[=,]type=(cache|tmpfs)(,|$)", flag):
            raise Invalid(f"RUN {flag} is not supported; COPY the files, or pass a build argument")
    if name == "FROM" and not (len(args) == 1 or (len(args) == 3 and args[1].upper() == "AS")):
        raise Invalid("write FROM image, or FROM image AS name")
    if name == "SHELL" and not instruction.json:
        raise Invalid('SHELL takes a JSON array, such as ["/bin/bash", "-c"]')
    may_be_empty = name == "ONBUILD" or (name in ("CMD", "ENTRYPOINT") and instruction.json)
    if len(args) < (2 if name in ("COPY", "ADD") else 1) and not may_be_empty:
        raise Invalid(f"{name} lacks an argument")


def _warning(instruction: DockerfileInstruction) -> str:
    if instruction.name in ("ONBUILD", "STOPSIGNAL"):
        return f"{instruction.name} has no effect in a template"
    if instruction.name == "RUN" and instruction.flags:
        return f"{' '.join(instruction.flags)} has no effect: the command runs like any other"
    return ""


def _download(verb: str, url: str, flags: dict[str, str]) -> steps.Download:
    parts = urlsplit(url)
    if verb != "ADD" or parts.scheme not in ("http", "https") or parts.path.endswith(".git"):
        raise Invalid("only ADD can fetch, and only a file by http or https; use RUN for anything else")
    if flags.get("unpack", "false") != "false":
        raise Invalid("ADD --unpack of a URL is not supported; unpack it with RUN")
    if not re.fullmatch(r"(sha256:[0-9a-f]{64})?", checksum := flags.get("checksum", "").lower()):
        raise Invalid("--checksum must be sha256: and 64 hexadecimal digits")
    return steps.Download(url, checksum.removeprefix("sha256:"))


def _flags(instruction: DockerfileInstruction) -> dict[str, str]:
    return {name: value for name, _, value in (flag.removeprefix("--").partition("=") for flag in instruction.flags)}


def _content(heredoc: DockerfileHeredoc) -> str:
    return chomp_heredoc_content(heredoc.content) if heredoc.chomp else heredoc.content


@contextmanager
def _blaming(number: int, instruction: DockerfileInstruction) -> Iterator[None]:
    try:
        yield
    except (Invalid, ValueError) as error:
        raise BadStep(str(number), f"line {instruction.start_line} of the Dockerfile: {str(error)[:500]}") from None
