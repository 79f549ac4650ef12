"""A small private certificate authority."""

import datetime
import ipaddress
import os
import ssl
import tempfile
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from agentenv import files
from agentenv.errors import Damaged

AUTHORITY_LIFETIME = datetime.timedelta(days=20 * 365)
LEAF_LIFETIME = datetime.timedelta(days=390)  # Browsers refuse more than 398 days.
CLOCK_SKEW = datetime.timedelta(days=1)

_Key = ec.EllipticCurvePrivateKey


class Authority:
    def __init__(self, directory: Path) -> None:
        """Load the authority kept in a directory, making it first if there is none. Blocks."""
        path = directory / "authority.pem"  # Key and certificate share a file, so that a crash cannot part them.
        if not path.exists():
            _write_once(path, _new_authority())
        pem = path.read_bytes()
        try:
            key = serialization.load_pem_private_key(pem, None)
            self._certificate = x509.load_pem_x509_certificate(pem)
        except ValueError:
            raise Damaged(f"{path} does not hold a key and a certificate") from None
        if not isinstance(key, _Key):
            raise Damaged(f"{path} does not hold an elliptic-curve key")
        self._key = key
        self.pem = self._certificate.public_bytes(serialization.Encoding.PEM)  # Public: what clients trust.

    def issue(self, names: Sequence[str]) -> bytes:
        """Return a new private key and its server certificate, as PEM, for host names, wildcards or addresses."""
        key = ec.generate_private_key(ec.SECP256R1())
        certificate = (
            _draft(_common_name("AgentENV"), self._certificate.subject, key, LEAF_LIFETIME)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.SubjectAlternativeName(map(_general_name, names)), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        return _bundle(key, certificate)

    def server_context(self, names: Sequence[str]) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        with open(os.memfd_create("leaf"), "wb", buffering=0) as file:  # `ssl` reads keys only from a path.
            file.write(self.issue(names))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context


def _new_authority() -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    name = _common_name(f"AgentENV CA {os.urandom(4).hex()}")  # One trust store may hold several.
    signs_certificates_and_lists = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    certificate = (
        _draft(name, name, key, AUTHORITY_LIFETIME)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_certificates_and_lists, critical=True)
        .sign(key, hashes.SHA256())
    )
    return _bundle(key, certificate)


def _draft(subject: x509.Name, issuer: x509.Name, key: _Key, lifetime: datetime.timedelta) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - CLOCK_SKEW)
        .not_valid_after(now + lifetime)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _common_name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _general_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)


def _bundle(key: _Key, certificate: x509.Certificate) -> bytes:
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private + certificate.public_bytes(pem)


def _write_once(path: Path, content: bytes) -> None:
    """Create a file with mode 0600, whole or not at all. Of two writers, the first wins."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
        draft.write(content)
        os.fsync(draft.fileno())
        try:
            os.link(draft.name, path)
        except FileExistsError:
            return
    files.sync(path.parent)  # Snapshots and clients come to trust it.
