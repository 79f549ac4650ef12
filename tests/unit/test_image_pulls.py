"""Pulls from a real registry, some through a front that adds tokens, redirects and faults."""

import base64
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
import trio

from agentenv.errors import Forbidden, Invalid, Unavailable
from agentenv.images import challenges, hosts, snapshot_artifact, snapshot_file
from agentenv.images import registry as client
from agentenv.images.credentials import Credentials, stored_for
from agentenv.images.hosts import Distance, distance_of
from agentenv.images.oci import MANIFEST_TYPES, digest_of
from agentenv.images.reference import Reference
from agentenv.images.settings import ResolverConfig
from agentenv.model import Context
from agentenv.vmm.debian import run
from tests.images_alone import images_alone
from tests.registry import HTPASSWD, LOGIN, busybox_image, derived, running_registry, tar_of

INDEX, MANIFEST = MANIFEST_TYPES[:2]


@pytest.fixture(scope="module")
def registry():
    with running_registry() as registry:
        registry.push(busybox_image(), "busybox")
        yield registry


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(client, "RETRY_SECONDS", (0.001,) * 3)


@contextmanager
def front(registry, answer=lambda request: None, address="127.0.0.1"):
    """Passes on each request for which `answer` gives no status, headers and body. Yields its host and its requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append(self)
            status, headers, body = answer(self) or self.forwarded()
            self.send_response(status)
            for name, value in ({"content-length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command != "HEAD" else b"")

        do_HEAD = do_POST = do_PUT = do_GET

        def forwarded(self):
            headers = {name: self.headers[name] for name in ("Accept", "Range") if name in self.headers}
            reply = httpx.request(self.command, f"http://{registry.host}{self.path}", headers=headers, verify=False)
            return reply.status_code, dict(reply.headers), reply.content

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((address, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"{address}:{server.server_port}", requests
        finally:
            server.shutdown()


@contextmanager
def own_address(address):
    """The tests' closed namespace has no other way to have a host that is not loopback."""
    run("ip", "address", "add", f"{address}/32", "dev", "lo")
    try:
        yield
    finally:
        run("ip", "address", "del", f"{address}/32", "dev", "lo")


async def fetch(reference, credentials=None, **resolver):
    """The image, having downloaded its layers."""
    opening = client.open_image(Reference.parse(reference), ResolverConfig(**resolver), credentials, client.Documents())
    async with opening as (source, image):
        for layer in image.layers:
            assert digest_of(b"".join([chunk async for chunk in source.read(layer)])) == layer.blob
        return image


def manifest_of(registry, name):
    return httpx.get(f"http://{registry.host}/v2/{name}/manifests/latest", headers={"Accept": MANIFEST})


def is_layer(registry, request):
    return request.path.endswith(manifest_of(registry, "busybox").json()["layers"][0]["digest"])


@pytest.mark.parametrize(
    ("text", "candidates"),
    [
        ("ubuntu", ["docker.io/library/ubuntu:latest", "ghcr.io/ubuntu:latest"]),
        (" a/b_c:V1.2\r\n", ["docker.io/a/b_c:V1.2", "ghcr.io/a/b_c:V1.2"]),
        ("index.docker.io/x", ["docker.io/library/x:latest"]),
        ("localhost/x@sha256:" + "a" * 64, ["localhost/x@sha256:" + "a" * 64]),
        ("[::1]:5000/a/b:c", ["[::1]:5000/a/b:c"]),
    ],
)
def test_references_mean_what_they_do_to_docker(text, candidates):
    assert list(map(str, Reference.parse(text).candidates(ResolverConfig()))) == candidates


@pytest.mark.parametrize(
    "text",
    [
        "",
        "/a/b",
        "../a",
        "oci:/a",
        "file:///a",
        "a.test/../b",
        "a.test/b?c",
        "Ubuntu",
        "a.test:99999/b",
        "u:hunter2@a.test/b",
        "u:hunter2/:x@shanghai.test/b",
    ],
)
def test_a_path_or_a_url_is_no_reference(text):
    with pytest.raises(Invalid, match="no image reference") as refusal:
        Reference.parse(text)
    assert "hunter2" not in str(refusal.value)


def test_link_local_addresses_are_never_allowed():
    assert set(map(distance_of, ("169.254.0.9", "::ffff:169.254.0.9", "fe80::1", "0.0.0.0"))) == {Distance.NEVER}


def test_metadata_services_on_other_addresses_are_never_allowed():
    assert set(map(distance_of, ("fd00:ec2::254", "::ffff:100.100.100.200"))) == {Distance.NEVER}


async def test_addresses_are_tried_in_the_resolvers_order(monkeypatch):
    async def getaddrinfo(*_, **__):
        return [(0, 0, 0, "", (address, 0)) for address in ("203.0.113.1", "2001:db8::1")]

    monkeypatch.setattr(trio.socket, "getaddrinfo", getaddrinfo)
    assert await hosts._resolve("a.test", may_fail=False) == ["203.0.113.1", "2001:db8::1"]


async def test_the_tokens_that_dockers_web_login_leaves_are_not_taken_for_the_password(tmp_path):
    passwords = {"": "right", "access-token": "wrong", "refresh-token": "wrong"}
    auths = {f"https://index.docker.io/v1/{key}": {"username": "u", "password": passwords[key]} for key in passwords}
    (tmp_path / "config.json").write_text(json.dumps({"auths": auths}))
    assert (await stored_for("docker.io", str(tmp_path / "config.json"))).password == "right"


async def test_a_second_image_pays_only_for_its_own_layers_also_after_a_restart(registry, tmp_path):
    options = ["--config.user=7:8", "--config.workingdir=/w", "--config.env=A=b=c", "--config.env=PATH=/p"]
    options += ["--config.entrypoint=e", "--config.exposedports=80/tcp", "--config.volume=/v", "--config.label=k=v"]
    layout = derived(busybox_image(), tmp_path / "image", [tar_of({"own": b"mine"})], *options)
    registry.push(layout, "second")
    with front(registry) as (host, requests):
        async with images_alone(tmp_path / "home") as alone:
            first = await alone.disk(f"{host}/busybox")
        async with images_alone(tmp_path / "home") as alone:
            second = await alone.disk(f"{host}/second", team="b")
            assert (alone.outcomes, second.stack[:2]) == (["cached", "converted"], first.stack[:2])
            assert [each.headers["Range"] for each in requests if is_layer(registry, each)] == [None, "bytes=0-0"]
            assert alone.checked(second)("cat own") == b"mine"
            requests.clear()
            assert await alone.disk(f"{host}/second") == second
            assert [each.command for each in requests] == ["HEAD"]
            await alone.disk(registry.push(layout, "zstd", "--dest-compress-format=zstd"))
            assert alone.outcomes == ["verified", "verified"]
    env = {"A": "b=c", "PATH": "/p"}
    assert second.context == Context("7:8", "/w", env, ("e",), ("sh",), ("80/tcp",), ("/v",), {"k": "v"})


async def test_a_manifest_cannot_borrow_a_layer_that_its_repository_does_not_have(registry, tmp_path):
    def thief(request):
        if request.path.startswith("/v2/thief/"):
            request.path = request.path.replace("thief", "busybox")
            return (404, {}, b"") if is_layer(registry, request) else None
        return None

    with front(registry, thief) as (host, _):
        async with images_alone(tmp_path) as alone:
            await alone.disk(f"{host}/busybox")
            with pytest.raises(Invalid, match=r"layer 1 of 1: .* not found"):
                await alone.disk(f"{host}/thief", team="b")


async def test_a_team_with_a_slow_registry_keeps_no_other_waiting_even_for_the_same_layer(registry, tmp_path):
    def stall(request):
        if is_layer(registry, request):
            stalled.set()
            released.wait()

    async def slow_pull():
        stacks.append((await alone.disk(f"{slow}/busybox")).stack)

    stalled, released, stacks = threading.Event(), threading.Event(), []
    with front(registry, stall) as (slow, _):
        async with images_alone(tmp_path, max_parallel_layers=1) as alone, trio.open_nursery() as nursery:
            nursery.start_soon(slow_pull)
            try:
                await trio.to_thread.run_sync(stalled.wait, abandon_on_cancel=True)
                with trio.fail_after(50):
                    stacks.append((await alone.disk(f"{registry.host}/busybox", team="b")).stack)
            finally:
                released.set()
    assert stacks[0] == stacks[1]


async def test_a_pull_goes_on_when_its_asker_leaves(registry, tmp_path):
    reference = f"{registry.host}/busybox"
    async with images_alone(tmp_path) as alone:
        with alone.layers.lease() as lease, trio.CancelScope() as scope:
            await alone.images.disk(reference, team="a", lease=lease, progress=lambda _: scope.cancel())
        assert scope.cancelled_caught
        with trio.fail_after(120):
            while len([name for name in os.listdir(alone.layers.directory) if "." not in name]) < 3:  # noqa: ASYNC110
                await trio.sleep(0.05)


async def test_an_index_leads_to_this_platform_and_dockers_format_is_read_too(registry, tmp_path):
    def put_index(tag, *platforms):
        body = {"schemaVersion": 2, "mediaType": INDEX, "manifests": [entries[each] for each in platforms]}
        httpx.put(f"{url}/{tag}", json=body, headers={"Content-Type": INDEX}).raise_for_status()

    url, entries = f"http://{registry.host}/v2/multi/manifests", {}
    for name in ("arm64", "amd64"):
        registry.push(derived(None, tmp_path / name, [tar_of({name: b""})], f"--architecture={name}"), "multi")
        content = manifest_of(registry, "multi").content
        entries[name] = {"mediaType": MANIFEST, "digest": digest_of(content), "size": len(content)}
        entries[name]["platform"] = {"os": "linux", "architecture": name}
    entries["attestation"] = entries["arm64"] | {"platform": {"os": "unknown", "architecture": "unknown"}}
    put_index("both", "attestation", "arm64", "amd64")
    put_index("arm", "arm64")
    assert (await fetch(f"{registry.host}/multi:both")).digest == entries["amd64"]["digest"]
    with pytest.raises(Invalid, match="only for: linux/arm64"):
        await fetch(f"{registry.host}/multi:arm")
    assert (await fetch(registry.push(busybox_image(), "docker", "--format=v2s2"))).context.cmd == ("sh",)


async def test_basic_credentials_come_from_the_caller_dockers_file_or_its_helper(tmp_path, monkeypatch):
    (tmp_path / "htpasswd").write_text(HTPASSWD)
    helper, file = tmp_path / "docker-credential-test", tmp_path / "config.json"
    helper.write_text("""#!/bin/sh\necho '{"Username": "ali", "Secret": "open sesame"}'""")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    with running_registry(auth={"htpasswd": {"realm": "r", "path": str(tmp_path / "htpasswd")}}) as registry:
        reference = registry.push(busybox_image(), "private", "--dest-creds=ali:open sesame")
        async with images_alone(tmp_path / "home") as alone:
            await alone.disk(reference, credentials=LOGIN)
            for credentials in (None, Credentials("ali", "guess")):
                with pytest.raises(Invalid, match="access is denied"):
                    await alone.disk(reference, team="b", credentials=credentials)
        auth = {"auth": base64.b64encode(b"ali:open sesame").decode()}
        for config in ({"auths": {f"https://{registry.host}/v1/": auth}}, {"credHelpers": {registry.host: "test"}}):
            file.write_text(json.dumps(config), encoding="utf-8-sig")
            await fetch(reference)


@pytest.mark.parametrize("credentials", [LOGIN, Credentials("<token>", "refresh")])
async def test_a_token_is_fetched_renewed_and_never_follows_a_redirect(registry, credentials):
    def guard(request):
        if request.path.startswith("/token"):
            assert request.headers["Authorization"] == LOGIN.basic() or b"refresh_token=refresh" in request.body
            assert "scope=repository%3Abusybox%3Apull" in request.path + request.body.decode()
            uses.extend(["Bearer t"] * 2)
            return 200, {}, b'{"access_token": "t"}'
        if not uses or request.headers["Authorization"] != uses.pop():
            return 401, {"WWW-Authenticate": f'Bearer realm="http://{host}/token",service="s"'}, b""
        return (307, {"Location": f"http://{store}{request.path}"}, b"") if "/blobs/" in request.path else None

    uses = []
    with front(registry) as (store, stored), front(registry, guard) as (host, requests):
        await fetch(f"{host}/busybox", credentials)
    assert sum(each.path.startswith("/token") for each in requests) == 2
    assert [each.headers["Authorization"] for each in stored] == [None, None]


async def test_a_registry_that_another_redirects_to_is_asked_for_a_token_without_credentials(registry):
    def guard(request):
        if request.path == "/token?scope=its-own":
            return 200, {}, b'{"token": "t"}'
        if request.headers["Authorization"] != "Bearer t":
            return 401, {"WWW-Authenticate": f'Bearer realm="http://{real}/token",scope="its-own"'}, b""
        return None

    def redirect(request):
        return 307, {"Location": f"http://{real}{request.path}"}, b""

    with front(registry, guard) as (real, reached), front(registry, redirect) as (vanity, requests):
        await fetch(f"{vanity}/busybox", LOGIN)
    assert {each.headers["Authorization"] for each in reached} == {None, "Bearer t"}
    assert {each.headers["Authorization"] for each in requests} == {None}


@pytest.mark.parametrize(
    "header",
    [
        'Bearer realm="r",scope="a:b,c", Basic realm="Gitea Container Registry"',
        'Negotiate, Basic realm="a \\"Bearer\\", realm=x", BEARER Realm = r, scope="a:b,c"',
    ],
)
def test_a_bearer_challenge_is_found_among_others(header):
    assert challenges.bearer(header) == {"realm": "r", "scope": "a:b,c"}
    assert challenges.bearer(header.lower().replace("bearer", "other")) is None


async def test_an_expired_token_is_renewed_although_harbor_then_asks_for_a_password(registry):
    def guard(request):
        if request.path.startswith("/token"):
            uses.append("Bearer t")
            return 200, {}, b'{"token": "t"}'
        if not request.headers["Authorization"]:
            return 401, {"WWW-Authenticate": f'Bearer realm="http://{host}/token", Basic realm="other"'}, b""
        if not uses or request.headers["Authorization"] != uses.pop():
            return 401, {"WWW-Authenticate": 'Basic realm="harbor"'}, b""
        return None

    uses = []
    with front(registry, guard) as (host, _):
        await fetch(f"{host}/busybox")


async def pushed_to(host, **resolver):
    async def parts():
        yield snapshot_file.Part.of(snapshot_file.MANIFEST, b"{}")

    await snapshot_artifact.push(parts(), Reference.parse(f"{host}/some"), ResolverConfig(**resolver), LOGIN)


def taking_uploads(location, head_status=404):
    def answer(request):
        if not request.headers["Authorization"]:
            return 401, {"WWW-Authenticate": "Basic", "Set-Cookie": "sid=1; Path=/"}, b""
        if request.headers["Cookie"]:  # As Harbor does.
            return 403, {}, b""
        return {"HEAD": head_status, "POST": 202, "PUT": 201}[request.command], {"Location": location}, b""

    return answer


@pytest.mark.parametrize("head_status", [404, 403])
async def test_a_push_returns_no_cookie_and_goes_where_it_is_told(head_status):
    with front(None, taking_uploads("session?state=a%3D", head_status)) as (host, requests):
        await pushed_to(host)
    assert requests[-2].path == f"/v2/some/blobs/uploads/session?state=a%3D&digest={digest_of(b'{}')}"


async def test_an_upload_may_be_passed_on_to_a_public_host_which_gets_no_credentials(monkeypatch):
    with (
        front(None, lambda _: (201, {}, b""), "127.0.0.2") as (store, stored),
        front(None, taking_uploads(f"http://{store}/there")) as (host, _),
    ):
        with pytest.raises(Forbidden, match="another host"):
            await pushed_to(host)
        monkeypatch.setattr(hosts, "distance_of", {"127.0.0.1": Distance.LOOPBACK, "127.0.0.2": Distance.PUBLIC}.get)
        await pushed_to(host, insecure_registries=(store,))
    assert [(each.body, each.headers["Authorization"]) for each in stored] == [(b"{}", None)]


async def test_a_registry_need_not_know_head(registry):
    with front(registry, lambda request: (405, {}, b"") if request.command == "HEAD" else None) as (host, _):
        await fetch(f"{host}/busybox")


async def test_a_download_may_be_cut_often_if_it_makes_headway(registry, monkeypatch):
    def cut(request):
        status, headers, body = request.forwarded()
        return status, headers, body[:150_000]

    with front(registry, cut) as (host, _):
        with pytest.raises(Unavailable, match="keeps cutting off"):
            await fetch(f"{host}/busybox")
        monkeypatch.setattr(client, "HEADWAY_BYTES", 100_000)
        await fetch(f"{host}/busybox")


@pytest.mark.parametrize("honours_range", [True, False])
async def test_failures_are_retried_and_a_cut_download_goes_on(registry, honours_range):
    def flaky(request):
        if len(requests) <= 2:
            return (503, 429)[len(requests) - 1], {}, b""
        if is_layer(registry, request) and "Range" not in request.headers:
            status, headers, body = request.forwarded()
            return status, headers, body[:100_000]
        if not honours_range:
            del request.headers["Range"]
        return None

    with front(registry, flaky) as (host, requests):
        await fetch(f"{host}/busybox")
    assert sum(is_layer(registry, each) for each in requests) == 2


@pytest.mark.parametrize("part", ["manifest", "config", "layer"])
async def test_content_that_does_not_match_its_digest_is_refused(registry, tmp_path, part):
    manifest = manifest_of(registry, "busybox")
    digests = {"manifest": digest_of(manifest.content), "config": manifest.json()["config"]["digest"]}
    digests["layer"] = manifest.json()["layers"][0]["digest"]

    def tamper(request):
        status, headers, body = request.forwarded()
        # In a gzip stream this byte is part of the time, which changes nothing else.
        return status, headers, body[:5] + b"X" + body[6:] if request.path.endswith(digests[part]) else body

    with front(registry, tamper) as (host, _), pytest.raises(Invalid, match=r"does not match (that|its) digest"):
        async with images_alone(tmp_path) as alone:
            await alone.disk(f"{host}/busybox@{digests['manifest']}")


async def test_short_names_try_each_allowed_registry_but_an_outage_stops_the_search(registry):
    with (
        front(registry, lambda _: (404, {}, b"")) as (empty, _),
        front(registry, lambda _: (500, {}, b"")) as (down, _),
    ):
        await fetch("busybox", search_registries=(empty, registry.host))
        with pytest.raises(Unavailable):
            await fetch("busybox", search_registries=(down, registry.host))
        with pytest.raises(Forbidden):
            await fetch(f"{registry.host}/busybox", allowed_registries=(empty,))


async def test_a_distant_registry_needs_tls_or_leave_and_cannot_send_the_pull_to_loopback(registry):
    def redirect(request):
        return (307, {"Location": f"http://{near}{request.path}"}, b"") if "/inward/" in request.path else None

    with (
        own_address("10.250.0.1"),
        front(registry) as (near, reached),
        front(registry, redirect, "10.250.0.1") as (far, requests),
    ):
        with pytest.raises(Unavailable, match="no registry answers"):
            await fetch(f"{far}/busybox")
        assert not requests
        await fetch(f"{far}/busybox", insecure_registries=(far,))
        with pytest.raises(Forbidden, match="may not reach"):
            await fetch(f"{far}/inward", insecure_registries=(far,))
        assert not reached


async def test_https_is_verified_against_the_registrys_name(tmp_path, monkeypatch):
    async def resolve(name, **_):
        return ["10.250.0.2"]

    key, certificate = str(tmp_path / "key"), str(tmp_path / "certificate")
    subject = ["-subj", "/CN=registry.test", "-addext", "subjectAltName=DNS:registry.test"]
    run("openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-keyout", key, "-out", certificate, *subject)
    monkeypatch.setattr(hosts, "_resolve", resolve)
    monkeypatch.setattr(hosts, "_tls", hosts._tls.__wrapped__)
    with (
        own_address("10.250.0.2"),
        running_registry("10.250.0.2", {"key": key, "certificate": certificate}) as registry,
    ):
        reference = registry.push(busybox_image(), "busybox")
        with pytest.raises(Unavailable, match="not trusted"):
            await fetch(reference.replace("10.250.0.2", "registry.test"))
        monkeypatch.setenv("SSL_CERT_FILE", certificate)
        await fetch(reference.replace("10.250.0.2", "registry.test"))
        with pytest.raises(Unavailable, match="not trusted"):
            await fetch(reference.replace("10.250.0.2", "other.test"))
