"""All that the parts of a fleet trust each other by, derived from the one secret that the operator gives them."""

import hmac
import os
import ssl
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from agentenv.cluster_settings import ClusterConfig
from agentenv.errors import Damaged, Invalid

SECRET_CHARACTERS_MIN = 32
_NONCE_BYTES = 12


class Trust:
    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()
        self.token = self.derive("token").hex()  # Marks HTTP from a gateway or a node.
        self._cipher = AESGCM(self.derive("records"))

    @classmethod
    def load(cls, config: ClusterConfig) -> "Trust":
        secret = os.environ.get("AENV_CLUSTER_SECRET", "")
        try:
            if not secret and config.secret_file:
                secret = Path(config.secret_file).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
            raise Invalid(f"cannot read cluster.secret_file {config.secret_file}: {cause}") from None
        if len(secret.strip()) < SECRET_CHARACTERS_MIN:
            raise Invalid(
                f"a fleet needs one secret of at least {SECRET_CHARACTERS_MIN} characters, in AENV_CLUSTER_SECRET "
                "or cluster.secret_file; `openssl rand -hex 32` makes one"
            )
        return cls(secret.strip())

    def derive(self, purpose: str) -> bytes:
        return hmac.digest(self._secret, f"agentenv/1/{purpose}".encode(), "sha256")

    def is_token(self, given: bytes) -> bool:
        return hmac.compare_digest(given, self.token.encode())

    def seal(self, name: str, content: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, content, name.encode())

    def unseal(self, name: str, sealed: bytes) -> bytes:
        try:
            return self._cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], name.encode())
        except (InvalidTag, ValueError):
            raise Damaged(f"{name} in etcd is damaged, or was written with another cluster secret") from None

    def tls(self, *, server: bool) -> ssl.SSLContext:
        """Mutual TLS with nothing to hand out or renew: everyone derives one certificate, and accepts only that."""
        key = Ed25519PrivateKey.from_private_bytes(self.derive("tls"))
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "agentenv")])
        since, until = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
        certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, since, until).sign(key, None)
        pem = certificate.public_bytes(serialization.Encoding.PEM)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.set_alpn_protocols(["h2"])
        context.load_verify_locations(cadata=pem.decode())
        plain = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        with open(os.memfd_create("certificate"), "wb", buffering=0) as file:  # `ssl` takes a key only from a path.
            file.write(pem + key.private_bytes(*plain))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context
