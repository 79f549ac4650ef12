"""The certificate of the TLS port: loading it, and making one under a private authority."""

import re
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

import structlog
from cryptography import x509

from agentenv import files
from agentenv.config import Config, TlsConfig
from agentenv.errors import Conflict, Invalid
from agentenv.net.certificates import LEAF_LIFETIME, Authority

RENEW_BEFORE = timedelta(days=30)

_DOMAIN = re.compile(r"((?:[a-z0-9-]{1,63}\.)*[a-z][a-z0-9-]{0,62})(?::([0-9]{1,5}))?")

log = structlog.get_logger()


def load(config: Config) -> ssl.SSLContext:
    if not config.sandbox_proxy.domains:
        raise Invalid("tls.listen_addr needs sandbox_proxy.domains, which tells clients where sandboxes are")
    certificate_file = config.path(config.tls.certificate_file)
    key_file = config.path(config.tls.key_file or config.tls.certificate_file)
    for file in certificate_file, key_file:
        if not file.is_file():
            raise Invalid(f"{file} does not exist; run `aenv-server make-ca DOMAIN`, or set [tls] to files of your own")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    # hypercorn reads no more of an HTTP/2 connection while one request's body waits, so a slow upload would stall
    # every other call of its client.
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(certificate_file, key_file, password="")  # Or OpenSSL would prompt for one.
        _warn_if_unfit(_read(certificate_file), config.domains[0].partition(":")[0])
    except (OSError, ValueError) as error:
        wanted = f"a PEM certificate in {certificate_file} and its own unencrypted key in {key_file}"
        raise Invalid(f"TLS needs {wanted}: {error}") from None
    return context


def _warn_if_unfit(certificate: x509.Certificate, domain: str) -> None:
    """Only a warning, since clients may reach us through a load balancer with a certificate of its own."""
    if certificate.not_valid_after_utc < datetime.now(UTC) + RENEW_BEFORE:
        log.warning("renew the TLS certificate", valid_until=certificate.not_valid_after_utc.isoformat())
    lists = (each.value for each in certificate.extensions if isinstance(each.value, x509.SubjectAlternativeName))
    if not any(f"*.{domain}" in names.get_values_for_type(x509.DNSName) for names in lists):
        log.warning("the TLS certificate does not cover sandboxes' host names", wanted=f"*.{domain}")


def make_ca(config: Config, domain: str) -> str:
    """Issue a wildcard certificate and say what to set. An earlier authority is kept, so clients still trust it."""
    match = _DOMAIN.fullmatch(domain.lower())
    if not match or not 0 < int(match[2] or 443) < 65536:
        raise Invalid(f"{domain!r} is not a domain such as sandboxes.example.com or sandboxes.example.com:8443")
    domain, name, port = match[0], match[1], match[2] or 443
    certificate_file = config.path(TlsConfig().certificate_file)
    ca_file = certificate_file.with_name("ca.pem")
    try:
        config.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        authority = Authority(certificate_file.parent)
        if certificate_file.exists() and not _is_from(authority, certificate_file):
            raise Conflict(f"{certificate_file} was not made by this command; move it away first")
        files.write_durably(certificate_file, authority.issue([f"*.{name}", name]))
        files.write_durably(ca_file, authority.pem, 0o644)
    except OSError as error:
        raise Invalid(f"cannot write {error.filename}: {error.strerror}") from None
    return f"""Made {certificate_file} for *.{name}. It lasts {LEAF_LIFETIME.days} days; run this again to renew it.

1. Point *.{name} at this host in DNS.

2. Add this to the server's config, and restart it:

    [tls]
    listen_addr = "0.0.0.0:{port}"

    [sandbox_proxy]
    domains = ["{domain}"]

3. Copy {ca_file} to each client, and set there, beside E2B_API_KEY:

    export E2B_DOMAIN={domain}
    export SSL_CERT_FILE=/path/to/ca.pem        # Python
    export NODE_EXTRA_CA_CERTS=/path/to/ca.pem  # Node
"""


def _is_from(authority: Authority, file: Path) -> bool:
    try:
        return _read(file).issuer == x509.load_pem_x509_certificate(authority.pem).subject
    except ValueError:
        return False


def _read(file: Path) -> x509.Certificate:
    return x509.load_pem_x509_certificate(file.read_bytes())
