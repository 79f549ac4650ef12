"""Builds from a Dockerfile and an uploaded context."""

import gzip
import hashlib
import tarfile

import pytest

from tests.building import ended, ran, register, run_in, upload
from tests.internet import GOOD, PRIVATE, open_internet
from tests.registry import busybox_image, member, running_registry, tar_of
from tests.running_server import running_server

NAME, PASSWORD = "ali", "open sesame"
USERS = "ali:$2b$04$KLrnFJ6tp.Pu5DGu9qXoLOrjli3nGK4T6j5yvqILCrz./p.KlFnGO"

STAGES = """\
# syntax=docker/dockerfile:1
ARG BASE=unset
FROM $BASE AS tools
ARG VERSION=1
WORKDIR /src
COPY source.txt .
RUN echo ran compile && mkdir -p /out/bin && \\
    # A comment inside.
    echo "$VERSION $(cat source.txt)" > /out/bin/app && touch /out/.hidden /out/notes && \\
    chown 5:6 /out/bin/app && chmod 4755 /out/bin/app && ln -s /out/bin/app /current

FROM tools AS unused
RUN echo ran unused

from e2bdev/base
ENV GREETING="hello there" HOME_DIR=/srv
WORKDIR $HOME_DIR
COPY --from=tools /out/ out/
COPY --from=0 --chown=user /current /out/*s /srv/picked/
ADD bundle.tgz plain.tgz unpacked/
COPY --chmod=600 assets shortcut ./assets/
COPY <<EOF <<'RAW' notes/
$GREETING "quoted"
EOF
$GREETING
RAW
RUN <<EOF
echo ran heredoc
echo $GREETING > by-shell
EOF
RUN <<EOF
#!/usr/bin/python3
open("by-python", "w").write("python\\n")
EOF
RUN cat <<-EOF > by-cat
	$PWD
	EOF
SHELL ["/bin/bash", "-c"]
RUN echo ${BASH_VERSION:+bash} ${VERSION:-no-arg} > by-bash
HEALTHCHECK CMD test -e /tmp/started
ENTRYPOINT ["sh", "-c"]
CMD ["touch /tmp/started; exec sleep 4321"]
"""


@pytest.fixture(scope="module")
def busybox():
    with running_registry() as registry:
        yield registry.push(busybox_image(), "busybox")


def start(server, name, context=None, **body):
    build = register(server, name)
    if context:
        body["contextHash"] = upload(server, context, compress=True)[0]
    return build, server.http.post("/templates/{}/builds/{}/dockerfile".format(*build), json=body)


def built(server, name, context=None, **body):
    """Which steps ran."""
    build, reply = start(server, name, context, **body)
    assert reply.status_code == 202, reply.text
    outcome = ended(server, build)
    assert outcome["status"] == "ready", outcome["reason"]["message"]
    return ran(entry["message"] for entry in outcome["logEntries"])


def context_of(source, unrelated=b""):
    bundle = tar_of([member("inner/file", b"unpacked\n", uid=9)])
    return tar_of(
        [
            member("Dockerfile", b"\xef\xbb\xbf" + STAGES.replace("\n", "\r\n").encode()),
            member(".dockerignore", b"\xef\xbb\xbfassets/*.log\r\n!assets/keep.log\r\n"),
            member("source.txt", source),
            member("unrelated", unrelated),
            member("bundle.tgz", gzip.compress(bundle, mtime=0)),
            member("plain.tgz", b"only its name says so\n"),
            *(member(f"assets/{name}", uid=77) for name in ("drop.log", "keep.log")),
            member("shortcut", type=tarfile.SYMTYPE, linkname="plain.tgz"),
        ]
    )


def test_a_multi_stage_dockerfile_as_windows_saves_it(server, busybox):
    arguments = {"buildArgs": {"BASE": busybox, "VERSION": "2"}}
    assert built(server, "staged", context_of(b"code"), **arguments) == ["compile", "heredoc"]
    script = (
        "find out picked unpacked assets ! -type d -printf '%p %y %m %U:%G\n' | sort; "
        "cat out/bin/app notes/EOF notes/RAW by-*; pgrep -a sleep | cut -d' ' -f2-"
    )
    assert run_in("staged", script).splitlines() == [
        "assets/keep.log f 600 0:0",
        "assets/shortcut f 600 0:0",
        "out/.hidden f 644 0:0",
        "out/bin/app f 4755 5:6",
        "out/notes f 644 0:0",
        "picked/current f 4755 1000:1000",
        "picked/notes f 644 1000:1000",
        "unpacked/inner/file f 644 9:0",
        "unpacked/plain.tgz f 644 0:0",
        "2 code",
        'hello there "quoted"',
        "$GREETING",
        "bash no-arg",
        "/srv",
        "python",
        "hello there",
        "sleep 4321",
    ]
    assert built(server, "staged", context_of(b"code", unrelated=b"changed"), **arguments) == []
    assert built(server, "staged", context_of(b"other code"), target="tools", **arguments) == ["compile"]
    assert run_in("staged", "whoami; pwd; cat /current; echo ${VERSION:-no-arg}") == "root\n/src\n2 other code\nno-arg"


def test_add_fetches_from_inside_the_sandbox_under_its_network_rules(tmp_path, busybox):
    url, checksum = f"http://{GOOD}/bytes/5", f"--checksum=sha256:{hashlib.sha256(bytes(5)).hexdigest()}"
    with open_internet(tmp_path) as internet, running_server(internet.toml()) as server:
        built(server, "fetched", dockerfile=f"FROM {busybox}\nADD {checksum} {url} /new/")
        assert run_in("fetched", "stat -c '%s %a' /new/5") == "5 600"
        for line, cause in ((f"{checksum} {url}0", "the checksum is sha256:"), (f"http://{PRIVATE}/a", "curl: (7)")):
            build, _ = start(server, "refused", dockerfile=f"FROM e2bdev/base\nADD {line} /file")
            assert ended(server, build)["reason"]["message"].startswith(f"step 2 failed: {cause}")
        assert [each.path for each in internet.requests] == ["/bytes/5", "/bytes/50"]


def test_credentials_go_only_to_the_registry_of_the_templates_base(server, tmp_path):
    (tmp_path / "users").write_text(USERS)
    with running_registry(auth={"htpasswd": {"realm": "test", "path": str(tmp_path / "users")}}) as registry:
        private = registry.push(busybox_image(), "private", f"--dest-creds={NAME}:{PASSWORD}")
        login = {"fromImageRegistry": {"type": "registry", "username": NAME, "password": PASSWORD}}
        build, _ = start(server, "private", dockerfile=f"FROM e2bdev/base\nCOPY --from={private} /etc /x", **login)
        assert "access is denied" in ended(server, build)["reason"]["message"]
        built(server, "private", dockerfile=f"FROM {private}", **login)
    assert PASSWORD not in server.log


@pytest.mark.parametrize(
    ("dockerfile", "message"),
    [
        ("FROM e2bdev/base\nCOPY absent /", "step 2 failed: 'absent' is not among the uploaded files"),
        ("FROM e2bdev/base\nCOPY --chown=ghost file /", "step 2 failed: the image has no user or group 'ghost'"),
        ("FROM e2bdev/base\nCOPY --from=e2bdev/base /absent /", "step 2 failed: /absent does not exist"),
        ("FROM e2bdev/base\n\nCOPY --chmod=rwx file /", "step 2 failed: line 3 of the Dockerfile: 'rwx' is not"),
    ],
)
def test_a_failed_instruction_is_named(server, dockerfile, message):
    build, _ = start(server, "failing", tar_of({"file": b""}), dockerfile=dockerfile)
    assert ended(server, build)["reason"]["message"].startswith(message)


def test_a_bad_request_is_refused_at_once(server):
    for context, body, message in (
        (None, {}, "give dockerfile"),
        (None, {"dockerfile": "FROM a\nRUNN x"}, "line 2: unknown instruction: RUNN"),
        (None, {"contextHash": hashlib.sha256().hexdigest()}, "were not uploaded"),
        (tar_of({"other": b""}), {}, "the context has no file 'Dockerfile'"),
    ):
        _, reply = start(server, "refused", context, **body)
        assert reply.status_code == 400 and message in reply.json()["message"]
