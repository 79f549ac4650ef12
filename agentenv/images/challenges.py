"""`WWW-Authenticate`, as RFC 9110 has it: any number of schemes, each followed by its own parameters."""

import re

CHARACTERS_MAX = 4096

_WORD = re.compile(r"""([^\s,="]+)(\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*)))?""")


def bearer(header: str) -> dict[str, str] | None:
    """The parameters of the Bearer challenge, if there is one that names its token service."""
    schemes: dict[str, dict[str, str]] = {}
    parameters: dict[str, str] = {}
    for name, has_value, quoted, bare in _WORD.findall(header[:CHARACTERS_MAX]):
        if has_value:
            parameters[name.lower()] = re.sub(r"\\(.)", r"\1", quoted) or bare
        else:
            schemes.setdefault(name.lower(), parameters := {})
    return schemes["bearer"] if "realm" in schemes.get("bearer", ()) else None
