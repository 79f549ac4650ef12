"""Image references, in Docker's grammar. One is never a path or a URL."""

import re
from typing import Self

import msgspec

from agentenv.errors import Forbidden, Invalid
from agentenv.images.settings import ResolverConfig

DOCKER_HUB = "docker.io"
REFERENCE_LENGTH_MAX = 512

_LABEL = r"[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = re.compile(rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[a-fA-F0-9:]+\])(?::([0-9]{{1,5}}))?")
_PART = r"[a-z0-9]+(?:(?:[_.]|__|-+)[a-z0-9]+)*"
_REST = re.compile(rf"({_PART}(?:/{_PART})*)(?::(\w[\w.-]{{0,127}}))?(?:@(sha256:[a-f0-9]{{64}}))?", re.ASCII)


class Reference(msgspec.Struct, frozen=True):
    registry: str  # Empty in a short name.
    repository: str
    tag: str
    digest: str

    @classmethod
    def parse(cls, text: str) -> Self:
        first, slash, rest = text.strip().partition("/")
        if not slash or not (re.search("[.:A-Z]", first) or first == "localhost"):
            first, rest = "", text.strip()
        if len(text) <= REFERENCE_LENGTH_MAX and (match := _REST.fullmatch(rest)):
            host = _HOST.fullmatch(first)
            if not first or (host and int(host[1] or 0) < 65536):
                return cls(registry_named(first), match[1], match[2] or ("" if match[3] else "latest"), match[3] or "")
        form = "[registry[:port]/]name[:tag][@sha256:digest], with the name in lower case"
        raise Invalid(f"{_without_password(text)[:200]!r} is no image reference; write {form}")

    def __str__(self) -> str:
        name = f"{self.registry}/{self.repository}".removeprefix("/")
        return name + (self.tag and f":{self.tag}") + (self.digest and f"@{self.digest}")

    def candidates(self, config: ResolverConfig) -> list["Reference"]:
        """Where to look for it, in order."""
        registries = [self.registry] if self.registry else list(map(registry_named, config.search_registries))
        if config.allowed_registries is not None:
            allowed = set(map(registry_named, config.allowed_registries))
            registries = [each for each in registries if each in allowed]
        if not registries:
            raise Forbidden(f"{self} is in none of the registries that this server's [image.resolver] allows")
        return [self._at(registry) for registry in registries]

    def _at(self, registry: str) -> "Reference":
        prefix = "library/" if registry == DOCKER_HUB and "/" not in self.repository else ""
        return Reference(registry, prefix + self.repository, self.tag, self.digest)


def registry_named(text: str) -> str:
    """The one spelling of a registry that is given as a host or, as in Docker's credential file, as a URL."""
    host = text.lower().split("://")[-1].partition("/")[0]
    return DOCKER_HUB if host in ("index.docker.io", "registry-1.docker.io") else host


def _without_password(text: str) -> str:
    return re.sub(r"(?s)\A.*@(?!sha\d+:)", "***@", text)
