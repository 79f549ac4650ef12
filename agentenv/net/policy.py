"""What a sandbox's owner asks of its network. Policies are stored in records: add fields only with defaults."""

import re

import msgspec

from agentenv.errors import Invalid
from agentenv.net.matching import parse_pattern, parse_span

ENTRIES_MAX = 4096  # In each of allow_out and deny_out.
DNS_SERVERS_MAX = 10
RULE_HOSTS_MAX = 1024
HEADERS_PER_HOST_MAX = 32
HEADER_VALUE_CHARACTERS_MAX = 8192
QUOTED_CHARACTERS_MAX = 300

SECRET_PLACEHOLDER = re.compile(r"\$\{e2b\.secrets\.([^{}]+)\}")
RANDOMIZED_PLACEHOLDER = "${e2b.secrets.v2."
_HEADER_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]{1,256}")
CONTROL_CHARACTER = re.compile("[\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]")
# These say where a request goes and where it ends, which is what the proxy has checked.
_FRAMING_HEADERS = frozenset({"host", "content-length", "transfer-encoding", "connection", "upgrade"})


class Transform(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    headers: dict[str, str] = {}


class Rule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    transform: Transform = msgspec.field(default_factory=Transform)


class Policy(msgspec.Struct, frozen=True):
    allow_internet: bool = True  # False is the same as denying 0.0.0.0/0.
    allow_out: tuple[str, ...] = ()
    deny_out: tuple[str, ...] = ()
    dns_servers: tuple[str, ...] | None = None  # None: the host's resolvers. Empty: the guest gets no DNS.
    rules: dict[str, tuple[Rule, ...]] = {}  # By domain pattern, in the shape of E2B's JSON.

    def checked(self) -> "Policy":
        """Return the policy with its rule hosts in lower case, or raise `Invalid` quoting what is wrong."""
        _check_entries("allowOut", self.allow_out)
        _check_entries("denyOut", self.deny_out)
        _check_dns_servers(self.dns_servers or ())
        _check_count("rules", len(self.rules), RULE_HOSTS_MAX)
        rules: dict[str, tuple[Rule, ...]] = {}
        for host, host_rules in self.rules.items():
            pattern = parse_pattern(host)
            if pattern is None:
                raise Invalid(f"rules: {_quoted(host)} is not a domain such as example.com or *.example.com")
            if pattern in rules:
                raise Invalid(f"rules: {_quoted(host)} is listed twice")
            _check_headers(f"rules for {_quoted(host)}", host_rules)
            rules[pattern] = host_rules
        return msgspec.structs.replace(self, rules=rules)

    def shown_rules(self) -> dict[str, tuple[Rule, ...]]:
        """Without the headers that hold a randomized placeholder, which E2B treats as a credential."""

        def shown(rule: Rule) -> Rule:
            headers = rule.transform.headers.items()
            return Rule(Transform({name: value for name, value in headers if RANDOMIZED_PLACEHOLDER not in value}))

        return {host: tuple(map(shown, rules)) for host, rules in self.rules.items()}


def _check_entries(field: str, entries: tuple[str, ...]) -> None:
    _check_count(field, len(entries), ENTRIES_MAX)
    for entry in entries:
        if parse_span(entry) is None and parse_pattern(entry) is None:
            raise Invalid(f"{field}: {_quoted(entry)} is not an address, a CIDR or a domain such as *.example.com")


def _check_dns_servers(servers: tuple[str, ...]) -> None:
    _check_count("dnsServers", len(servers), DNS_SERVERS_MAX)
    for server in servers:
        if parse_span(server) is None or "/" in server or ":" in server:
            raise Invalid(f"dnsServers: {_quoted(server)} is not an IPv4 address")


def _check_headers(field: str, rules: tuple[Rule, ...]) -> None:
    """Values are never quoted: one may be a credential."""
    headers = [header for rule in rules for header in rule.transform.headers.items()]
    _check_count(field, max(len(rules), len(headers)), HEADERS_PER_HOST_MAX)
    for name, value in headers:
        header = f"{field}: header {_quoted(name)}"
        if not _HEADER_NAME.fullmatch(name) or name.lower() in _FRAMING_HEADERS:
            raise Invalid(f"{header} cannot be set")
        if len(value) > HEADER_VALUE_CHARACTERS_MAX:
            raise Invalid(f"{header} is longer than {HEADER_VALUE_CHARACTERS_MAX} characters")
        if CONTROL_CHARACTER.search(value):
            raise Invalid(f"{header} has a control character")
        if "${e2b." in SECRET_PLACEHOLDER.sub("", value):
            raise Invalid(f"{header} has a placeholder other than ${{e2b.secrets.NAME}}")


def _check_count(field: str, count: int, limit: int) -> None:
    if count > limit:
        raise Invalid(f"{field}: {count} entries are more than the limit of {limit}")


def _quoted(text: str) -> str:
    return repr(text[:QUOTED_CHARACTERS_MAX])
