"""Makes the guest's programs trust the authority that signs for hosts whose requests the server adds headers to."""

from pathlib import Path

_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")
_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")


def trust(certificate: bytes) -> dict[str, str]:
    """Add it to the system's bundle. Returns the variables that lead there programs with a bundle of their own."""
    bundle = Path(next((path for path in _BUNDLES if Path(path).is_file()), _BUNDLES[0]))
    bundle.parent.mkdir(parents=True, exist_ok=True)
    with bundle.open("a+b") as file:
        file.seek(0)
        if certificate not in file.read():
            file.write(b"\n" + certificate)
    return dict.fromkeys(_VARIABLES, str(bundle))
