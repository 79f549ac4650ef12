"""Steps as E2B's clients send them. They get E2B's defaults: a login shell, and the account `user`."""

import re
from collections.abc import Callable, Iterator
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from agentenv.errors import Invalid
from agentenv.images import steps
from agentenv.images.oci import DEFAULT_PATH
from agentenv.images.steps import Action, AddUser, BadStep, FromTemplate, Image, Stage, Step
from agentenv.model import Context
from agentenv.vmm.base_image import USER

_ANY = 10_000
_ARGUMENTS = {  # The least and the most.
    "RUN": (1, 2), "COPY": (2, 4), "ADD": (2, 4), "WORKDIR": (1, 1), "USER": (1, 2),
    "ENV": (2, _ANY), "ARG": (2, _ANY), "LABEL": (2, _ANY), "EXPOSE": (1, _ANY), "VOLUME": (1, _ANY),
}  # fmt: skip


class Instruction(Struct, frozen=True, rename="camel"):
    type: str
    args: tuple[str, ...] = ()
    force: bool | None = False
    files_hash: str | None = None


def stage(base: Image | FromTemplate, instructions: list[Instruction]) -> Stage:
    """Raises Invalid for what is wrong whatever the base holds."""
    for number, each in enumerate(instructions, 1):
        kind, count = each.type.upper(), len(each.args)
        if kind not in _ARGUMENTS:
            raise Invalid(f"step {number}: {each.type[:100]!r} is none of {', '.join(_ARGUMENTS)}")
        least, most = _ARGUMENTS[kind]
        if not least <= count <= most or (kind in ("ENV", "ARG", "LABEL") and count % 2):
            raise Invalid(f"step {number}: {kind} cannot take {count} arguments")
        if kind in ("COPY", "ADD") and not each.files_hash:
            raise Invalid(f"step {number}: {kind} needs the filesHash of an upload")
    return Stage(base, partial(_steps, isinstance(base, Image), instructions))


def _steps(from_image: bool, instructions: list[Instruction], context: Context) -> Iterator[Step]:
    if from_image:
        context = replace(context, user=USER if context.user == "root" else context.user)
        yield Step("base", "", context, (AddUser(USER, sudo=True),))
    expander = steps.Expander()
    for number, each in enumerate(instructions, 1):
        kind = each.type.upper()
        try:
            context, action = _apply(kind, each, context, partial(_expand, expander, context))
        except Invalid as error:
            raise BadStep(str(number), str(error)) from None
        shown = each.args[::2] if kind in ("ENV", "ARG") else each.args[: 1 if kind == "RUN" else 2]  # No secrets.
        yield Step(str(number), " ".join((kind, *shown)), context, (action,) if action else (), bool(each.force))


def _apply(
    kind: str, instruction: Instruction, context: Context, expand: Callable[[str], str]
) -> tuple[Context, Action | None]:
    args = instruction.args
    first, second, third, fourth, *_ = (*args, "", "", "")
    match kind:
        case "RUN":
            return context, steps.Run((*steps.LOGIN_SHELL, first), second or context.user, context.workdir, context.env)
        case "COPY" | "ADD":
            origin = steps.Uploaded(instruction.files_hash or "", unpack=kind == "ADD")
            destination, owner = steps.under(context.workdir, expand(second)), expand(third) or context.user
            return context, steps.Copy(origin, (first,), destination, owner, steps.parse_mode(fourth), context.user)
        case "WORKDIR":
            path = steps.under(context.workdir or _home(context), expand(first)).rstrip("/") or "/"
            return replace(context, workdir=path), None if path == "/" else steps.MakeDirectory(path, context.user)
        case "USER":
            user = expand(first)
            if not re.fullmatch(r"\w[\w.-]{0,63}(:\w[\w.-]{0,63})?", user, re.ASCII):
                raise Invalid(f"{user[:100]!r} is no user or user:group")
            name = user.partition(":")[0]
            exists = name == "root" or name.isdigit()
            return replace(context, user=user), None if exists else AddUser(name, sudo=second == "true")
        case "ENV" | "ARG":  # The clients send a Dockerfile's ARG as ENV anyway.
            return steps.with_env(context, dict(zip(args[::2], map(expand, args[1::2]), strict=True))), None
        case "LABEL":
            return replace(context, labels=context.labels | dict(zip(args[::2], args[1::2], strict=True))), None
        case "EXPOSE":
            return steps.with_ports(context, args), None
        case _:
            return steps.with_volumes(context, args), None


def _home(context: Context) -> str:
    name = context.user.partition(":")[0]
    return "/root" if name in ("root", "0") else f"/home/{name}"


def _expand(expander: steps.Expander, context: Context, text: str) -> str:
    """The clients have dealt with quotes and escapes, and left variables to us."""
    env = {"PATH": DEFAULT_PATH, "HOME": _home(context)} | context.env
    try:
        return expander.expand(text, env, raw_escapes=True, skip_process_quotes=True)
    except ValueError:  # Such as a password with `${` in it.
        return text
