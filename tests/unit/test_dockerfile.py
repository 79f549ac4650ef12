"""What a Dockerfile means, and which members a COPY takes. No VM is needed."""

import io
import tarfile

import pytest

from agentenv.errors import Invalid, TooLarge
from agentenv.images import dockerfile, steps
from agentenv.images.build_archives import Archive, Placement
from agentenv.model import Context
from tests.registry import member, tar_of

CONTEXT = steps.Uploaded("0" * 64, is_context=True)
SAMPLE = """\
ARG TAG=1
FROM image:$TAG
ENV A="x y" \\
    B=é
RUN <<EOF
echo one
EOF
CMD ["serve", "--now"]
"""


def translated(text, base=None, **build_args):
    """The last stage's base, its actions, and the context that it ends with."""
    stage = dockerfile.stages(text, CONTEXT, build_args, None)[-1]
    found = list(stage.steps(base or Context()))
    return stage.base.reference, [action for step in found for action in step.actions], found[-1].context


@pytest.mark.parametrize(
    "saved",
    [
        SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
        SAMPLE.replace("\n", "\r\n").encode("utf-16"),
        SAMPLE.replace("\n", "\r").encode(),
        SAMPLE.replace("FROM", "from").replace("RUN", "Run").replace("\\\n", "\\  \n").strip().encode(),
    ],
)
def test_how_it_was_saved_makes_no_difference(saved):
    assert translated(dockerfile.decode("Dockerfile", saved)) == translated(SAMPLE)
    assert translated(SAMPLE)[1] == [steps.Run(("/bin/sh", "-c", "echo one\n"), "root", "/", {"A": "x y", "B": "é"})]


def test_another_encoding_is_named_with_its_line():
    with pytest.raises(Invalid, match="line 4 of Dockerfile is not UTF-8"):
        dockerfile.decode("Dockerfile", SAMPLE.encode("latin-1"))


def test_arguments_have_dockers_scope_and_stay_out_of_the_template():
    text = "ARG A=1 B=2 HIDDEN=3\nFROM i:${A}\nARG B C=4 E=arg UNSET\nENV E=env F=${HIDDEN:-none}$E\nRUN x"
    base, (run,), context = translated(text, A="given", C="5", UNDECLARED="6", HTTP_PROXY="p")
    assert base == "i:given"
    assert context.env == {"E": "env", "F": "nonearg"}
    assert run.env == {"B": "2", "C": "5", "HTTP_PROXY": "p"} | context.env


def test_a_stage_goes_on_from_an_earlier_one():
    base, actions, context = translated('FROM i AS One\nWORKDIR a\nCMD old\nFROM one\nWORKDIR ../b\nENTRYPOINT ["e"]')
    assert (base, [each.path for each in actions]) == ("i", ["/a", "/b"])
    assert (context.entrypoint, context.cmd) == (("e",), ())


@pytest.mark.parametrize(
    ("lines", "start"),
    [
        ("", None),
        ('CMD ["b c"]', "inherited 'b c'"),
        ('ENTRYPOINT ["a"]', "a"),
        ('CMD ["b"]\nENTRYPOINT ["a"]', "a b"),
        ("ENTRYPOINT []\nCMD b $X", "/bin/sh -c 'b $X'"),
        ("ENTRYPOINT []\nCMD []", None),
    ],
)
def test_only_a_dockerfile_that_names_a_command_starts_one(lines, start):
    context = translated(f"FROM i\n{lines}", Context(entrypoint=("inherited",), cmd=("too",)))[2]
    assert context.labels.get(steps.START_LABEL) == start


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no FROM"),
        ("RUN x\nFROM i", "line 1 .* before the first FROM"),
        ("FROM $NONE", "is empty"),
        ("FROM --platform=linux/arm64 i", "not linux/arm64"),
        ("FROM i AS a\nFROM j AS A", "two stages"),
        ("FROM i\nRUN <<EOF\nx\nEOF ", "line 2: unterminated heredoc; .* no spaces"),
        ("FROM i\nRUN --mount=type=secret,id=a x", "line 2 .* not supported"),
        ("FROM i\nCOPY --parents a b", "--parents is not supported"),
        ("FROM i\nCOPY a", "lacks an argument"),
        ("FROM i\nCOPY a b c", "write c/"),
        ("FROM i AS a\nCOPY --from=a x y", "not an earlier stage"),
        ("FROM i\nADD git@example.test:a/b.git /c", "use RUN"),
        ("FROM i\nENV A=${B:?needed}", "line 2 of .*: needed"),
        ("FROM i\nARG A=xx\n" + "ARG A=$A$A\n" * 40, "more than"),
        ("FROM i\nARG A=" + "x" * 9000 + "\nLABEL b=${A//x/$A}", "more than"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(Invalid, match=message):
        translated(text)


def archive_of(members, ignored=()):
    return Archive(io.BytesIO(tar_of(members)), 1 << 20, ignored)


def copied(archive, *patterns):
    stream = b"".join(archive.stream(archive.select(patterns, follow_links=True), Placement()))
    with tarfile.open(fileobj=io.BytesIO(stream)) as tar:
        return {each.name: tar.extractfile(each).read() for each in tar if not each.isdir()}


def test_a_whole_root_is_copied_without_the_files_that_each_sandbox_has_its_own_of():
    archive = archive_of({"etc/hosts": b"1", "etc/hostname": b"2", "etc/motd": b"3", "app/etc/hosts": b"4"})
    assert copied(archive, ".") == {"etc/motd": b"3", "app/etc/hosts": b"4"}


def test_headers_are_bounded_all_together(monkeypatch):
    monkeypatch.setattr("agentenv.images.build_archives.INDEX_CHARACTERS_MAX", 1000)
    with pytest.raises(TooLarge, match="headers take more than 1000"):
        archive_of({f"{number}{'x' * 200}": b"" for number in range(5)})


def test_sources_are_matched_as_in_docker():
    archive = archive_of({"./a.py": b"1", ".b.py": b"2", "src/c.py": b"3", "src/deep/d.py": b"4", "[id].ts": b"5"})
    assert copied(archive, "*.py") == {"a.py": b"1", ".b.py": b"2"}
    assert copied(archive, "src/*") == {"c.py": b"3", "d.py": b"4"}
    assert copied(archive, "/../src/") == {"c.py": b"3", "deep/d.py": b"4"}
    assert copied(archive, "src/**/d.*", "[id].ts", "optional*") == {"d.py": b"4", "[id].ts": b"5"}


def test_links_lead_only_to_members():
    links = [member("to-host", type=tarfile.SYMTYPE, linkname="/etc/passwd")]
    links += [member("loop", type=tarfile.SYMTYPE, linkname="loop/x")]
    links += [member("hard", type=tarfile.LNKTYPE, linkname="ignored")]
    archive = archive_of([member("ignored", b"content"), *links], ("ignored",))
    assert copied(archive, "hard") == {"hard": b"content"}
    for name in ("to-host", "loop", "ignored"):
        with pytest.raises(Invalid, match="not among the uploaded files"):
            copied(archive, name)


def test_the_digest_sees_content_names_and_modes_but_not_times_or_owners():
    def digest(name="d/f", content=b"x", **fields):
        archive = archive_of([member(name, content, **fields)])
        return archive.digest(archive.select(("d",), follow_links=True))

    assert digest() == digest(mtime=5, uid=6)
    assert len({digest(), digest("d/g"), digest(content=b"y"), digest(mode=0o755)}) == 4


def test_an_archive_cannot_claim_more_than_its_limits():
    for members in ({"large": bytes(2 << 20)}, [member("a", pax_headers={"comment": "x" * 300_000})]):
        with pytest.raises(TooLarge):
            archive_of(members)
    with pytest.raises(Invalid, match="unexpected end"):
        Archive(io.BytesIO(tar_of({"cut": bytes(9000)})[:5000]), 1 << 20)
