"""With a wildcard name and certificate, `E2B_DOMAIN` is all that a client needs to find the server."""

import os
import re
import ssl
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
from dnslib.server import DNSLogger, DNSServer
from dnslib.zoneresolver import ZoneResolver
from e2b import Sandbox

from agentenv.config import Config, ProxyConfig, TlsConfig
from agentenv.errors import Conflict, Invalid
from agentenv.http import tls
from tests.clients import javascript_tour, python_tour
from tests.prepared import ROOT
from tests.running_server import eventually, running_server

DOMAIN = "sandboxes.test"
ADDRESS = "127.0.0.44"  # Of both the name server and the TLS port.


def make_ca(home, domain=DOMAIN):
    command = [sys.executable, "-m", "agentenv.server", "make-ca", domain]
    variables = os.environ | {"AENV_HOME_PATH": str(home)}
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, check=True).stdout


@contextmanager
def name_server():
    zone = ZoneResolver(f"*.{DOMAIN}. 60 IN A {ADDRESS}", glob=True)
    resolve = zone.resolve

    def without_nxdomain(request, handler):  # The names exist, even though they have no AAAA.
        reply = resolve(request, handler)
        reply.header.rcode = 0
        return reply

    zone.resolve = without_nxdomain
    server = DNSServer(zone, address=ADDRESS, logger=DNSLogger(logf=lambda _: None))
    server.start_thread()
    try:
        yield
    finally:
        server.stop()
        server.server.server_close()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("tls") / "home"


@pytest.fixture(scope="module")
def run_client(server, home):
    """Runs a command with only what `make-ca` says to set, against a server configured as it says."""
    advice = make_ca(home)
    config = re.search(r"\[tls\].*domains = .*?\n", advice, re.DOTALL)[0].replace("0.0.0.0", ADDRESS)
    config = config.replace("[tls]", f'[tls]\ncertificate_file = "{home}/secrets/tls/server.pem"')
    ca_file = re.search(r"Copy (\S+)", advice)[1]
    variables = dict(re.findall(r"export (\w+)=(\S+)", advice.replace("/path/to/ca.pem", ca_file)))
    (resolv_conf := home / "resolv.conf").write_text(f"nameserver {ADDRESS}\n")
    with_our_names = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/resolv.conf && exec "$@"', resolv_conf]

    def run(command):
        env = variables | {"PATH": os.environ["PATH"], "E2B_API_KEY": own.api_key}
        done = subprocess.run([*with_our_names, *command], env=env, capture_output=True, text=True, timeout=240)
        assert done.returncode == 0, done.stderr
        return done.stdout

    with name_server(), running_server(config) as own:
        yield run


@pytest.mark.parametrize("tour", [python_tour(), javascript_tour()], ids=["python", "javascript"])
def test_the_domain_alone_is_enough(run_client, tour):
    assert run_client(tour) == "toured\n"


def test_a_guests_port_is_at_its_host_name_and_a_renewal_keeps_the_authority(run_client, home):
    authority, certificate = (home / "secrets/tls" / name for name in ("ca.pem", "server.pem"))
    before = authority.read_bytes(), certificate.read_bytes()
    make_ca(home)
    assert (authority.read_bytes(), certificate.read_bytes() == before[1]) == (before[0], False)
    assert (home.stat().st_mode & 0o777, certificate.stat().st_mode & 0o777) == (0o700, 0o600)
    assert b"PRIVATE" not in authority.read_bytes()

    trust = ssl.create_default_context(cafile=authority)
    with Sandbox.create(timeout=600) as sandbox, httpx.Client(verify=trust, timeout=60) as client:  # By the plain port.
        sandbox.files.write("page", "hello")
        sandbox.commands.run("python3 -m http.server 3000", background=True, timeout=0)
        host = sandbox.get_host(3000)
        by_name = {"headers": {"Host": host}, "extensions": {"sni_hostname": host}}
        eventually(lambda: client.get(f"https://{ADDRESS}/page", **by_name).text == "hello", 120)


def test_a_set_up_that_cannot_work_is_refused_with_its_cause(tmp_path):
    config = Config(home_path=str(tmp_path), sandbox_proxy=ProxyConfig(domains=(DOMAIN,)))
    certificate = config.path(TlsConfig().certificate_file)
    with pytest.raises(Invalid, match=r"sandbox_proxy\.domains"):
        tls.load(Config(home_path=str(tmp_path)))
    with pytest.raises(Invalid, match="make-ca"):
        tls.load(config)
    for domain in "https://a.test", "*.a.test", "127.0.0.1", "a.test:99999", "":
        with pytest.raises(Invalid, match="is not a domain"):
            tls.make_ca(config, domain)

    assert 'domains = ["sandboxes.test:8443"]' in tls.make_ca(config, "Sandboxes.TEST:8443")
    certificate.write_bytes(b"\xef\xbb\xbf" + certificate.read_bytes().replace(b"\n", b"\r\n"))
    tls.load(config)

    certificate.write_text("the operator's own")
    with pytest.raises(Invalid, match="PEM certificate"):
        tls.load(config)
    with pytest.raises(Conflict, match="move it away"):
        tls.make_ca(config, DOMAIN)
    assert certificate.read_text() == "the operator's own"
