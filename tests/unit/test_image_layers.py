"""From archives to disks: what is converted, what is refused, and what the cache keeps."""

import gzip
import json
import lzma
import os
import subprocess
import tarfile
from functools import partial
from pathlib import Path

import pytest
import trio
import zstandard

from agentenv.actors.imaging import layers as image_layers
from agentenv.errors import Forbidden, Invalid, TooLarge
from agentenv.images import conversion
from agentenv.images.oci import digest_of
from agentenv.tasks import gather, in_thread
from tests.images_alone import images_alone
from tests.odd_layers import hard_link, odd_layers, symlink, xattrs
from tests.registry import TAG, busybox_image, copy, member, tar_of

NO_REGISTRY = {"allowed_registries": []}


def saved(*layers, pack=lambda layer: layer, **config):
    """As `docker save` writes it."""
    config = {"rootfs": {"diff_ids": list(map(digest_of, layers))}} | config
    files = {f"{number}/layer.tar": pack(layer) for number, layer in enumerate(layers)}
    manifest = [{"Config": "config.json", "Layers": list(files)}]
    return tar_of(files | {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()})


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


async def test_every_size_of_disk_is_a_sound_file_system_on_the_same_layers(home, tmp_path):
    async with images_alone(home) as alone:
        await alone.upload("odd", saved(*odd_layers(tmp_path)))
        disks = [await alone.disk("odd", disk_mib=size) for size in (128, 1000, 20_000)]
        assert len({disk.stack[:-1] for disk in disks}) == 1
        for disk, groups in zip(disks, (1, 7, 156), strict=True):
            debugfs = alone.checked(disk)
            assert [b"Block", b"count:", b"%d" % (groups * 32768)] in map(bytes.split, debugfs("stats").splitlines())
        assert debugfs("cat /odd/sparse") == (tmp_path / "odd/sparse").read_bytes()
        assert b"Blockcount: 24" in debugfs("stat /odd/sparse")
        with pytest.raises(Invalid, match="needs a disk of 128 to"):
            await alone.disk("odd", disk_mib=64)


async def test_an_image_that_fills_several_groups_needs_a_disk_that_has_them(home):
    members = [member("large", b"x" * (140 << 20)), *(member(f"d/{number}") for number in range(17_000))]
    async with images_alone(home) as alone:
        await alone.upload("large", saved(tar_of(members)))
        with pytest.raises(Invalid, match="needs a disk of 384 to"):
            await alone.disk("large", disk_mib=256)
        assert alone.checked(await alone.disk("large", disk_mib=384))("cat large") == members[0][1]


async def test_a_directory_of_several_blocks_has_a_hash_index_for_as_long_as_it_is_that_large(home):
    counts = {"two-levels": 8300, "one-level": 20, "shrinks": 20}
    lower = tar_of([member(f"{name}/{number:é>125}") for name, count in counts.items() for number in range(count)])
    upper = tar_of([member("two-levels/new", b"found"), member("shrinks/.wh..wh..opq")])
    async with images_alone(home) as alone:
        await alone.upload("wide", saved(lower, upper))
        debugfs = alone.checked(await alone.disk("wide"))
    assert b"Indirect levels: 1" in debugfs("htree two-levels") and b"Indirect levels: 0" in debugfs("htree one-level")
    assert b"Flags: 0x80000" in debugfs("stat shrinks")
    assert (debugfs("ls -p two-levels").count(b"/100644/"), debugfs("cat two-levels/new")) == (8301, b"found")


async def test_global_pax_headers_are_ignored_and_times_are_clamped(home):
    header = tarfile.TarInfo.create_pax_global_header({"path": "renamed", "uid": "7"})
    async with images_alone(home) as alone:
        await alone.upload("pax", saved(header + tar_of([member("a", pax_headers={"mtime": "1e999999"})])))
        said = alone.checked(await alone.disk("pax"))("stat a")
    assert b"User:     0" in said and b"mtime: 0x7fffffff:00000003" in said


async def test_a_deep_image_is_merged_above_its_shared_layers(home, monkeypatch):
    monkeypatch.setattr(image_layers, "SHARED_DEPTH_MAX", 2)
    async with images_alone(home) as alone:
        await alone.upload("deep", saved(*(tar_of({f"{n}": b"own", "last": b"%d" % n}) for n in range(4))))
        disk = await alone.disk("deep")
        debugfs = alone.checked(disk)
        assert (len(disk.stack), debugfs("cat 1"), debugfs("cat last")) == (4, b"own", b"3")


async def test_names_that_point_at_the_host_stay_in_the_image(home, tmp_path):
    (tmp_path / "secret").write_text("the host's")
    layer = [symlink("out", str(tmp_path)), member("out/secret", b"1"), member(f"../../../..{tmp_path}/new", b"2")]
    async with images_alone(home) as alone:
        await alone.upload("out", saved(tar_of(layer)))
        debugfs = alone.checked(await alone.disk("out"))
        assert (debugfs(f"cat {tmp_path}/secret"), debugfs(f"cat {tmp_path}/new")) == (b"1", b"2")
        with pytest.raises(Invalid, match="no file of the image"):
            await alone.upload("link", saved(tar_of([hard_link("stolen", f"{tmp_path}/secret")])))
        with pytest.raises(Invalid, match="the archive lacks"):
            await alone.upload(
                "manifest", tar_of([symlink("c", f"{tmp_path}/secret"), member("manifest.json", b'[{"Config": "c"}]')])
            )
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("secret", "the host's")]


async def test_the_worker_has_no_privileges_files_or_network(home):
    def workers():
        children = " ".join(path.read_text() for path in Path("/proc/self/task").glob("*/children")).split()
        return [each for pid in children if b"images.worker" in ((each := Path("/proc", pid)) / "cmdline").read_bytes()]

    seen = []
    layer = tar_of([member(f"{number}") for number in range(5000)])
    async with images_alone(home) as alone, trio.open_nursery() as nursery:
        nursery.start_soon(alone.upload, "watched", saved(layer))
        while not seen and nursery.child_tasks:
            await trio.sleep(0.005)
            for worker in workers():
                if "\nUid:\t0" not in (status := (worker / "status").read_text()):
                    seen = [status, os.listdir(worker / "root"), os.readlink(worker / "ns/net")]
    assert "CapPrm:\t0000000000000000" in seen[0]
    assert seen[1] == []
    assert seen[2] != os.readlink("/proc/thread-self/ns/net")


async def test_a_worker_that_stops_reading_does_not_keep_the_server_from_stopping():
    with subprocess.Popen(["sleep", "60"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:  # noqa: ASYNC220
        with trio.move_on_after(0.1):
            await in_thread(conversion._feed, worker, iter([bytes(4 << 20)]))
        assert worker.poll() is None
        worker.kill()


WHOLE = tar_of({"a": b"1" * 2000, "b": b"2"})
LONG_NAME = member("n" * 200)[0].tobuf(tarfile.GNU_FORMAT)[: -tarfile.BLOCKSIZE]


@pytest.mark.parametrize(
    ("archive", "cause"),
    [
        (saved(tar_of([symlink("a", "a"), member("a/b")])), "layer 1 of 1: 'a/b': .* loop"),
        (saved(tar_of({"a": b"", "a/b": b""})), "no directory"),
        (saved(tar_of({"n" * 256: b""})), "at most 255 bytes"),
        (saved(tar_of([member("a", pax_headers={"comment": "c" * (2 << 20)})])), "header claims"),
        (LONG_NAME * 20 + saved(), "header claims"),
        (saved(tar_of([member("a", pax_headers=xattrs({"user." + "n" * 300: b"1"}))])), "at most 255 bytes"),
        (saved(tar_of([symlink("a", "t" * 200 + "\0t")])), "target .* no NUL"),
        (lzma.compress(saved(), preset=0), "xz or bzip2"),
        (tar_of({"manifest.json": b'[{"Config": "a"}, {"Config": "b"}]'}), "2 images with no names"),
        (saved(WHOLE[:1500]), "ends in the middle"),
        (saved(WHOLE[:2560] + b"?" * 512), "damaged"),
        (saved(WHOLE, pack=lambda layer: gzip.compress(layer)[:-20]), "cannot be decompressed"),
        (saved(WHOLE, pack=lambda layer: layer.replace(b"111", b"666")), "does not match the diff id"),
        (saved(tar_of({"bomb": bytes(20 << 20)}), pack=gzip.compress), "max_size_gb"),
        (saved(tar_of([member(f"{number}/a/b/c/d/e/f/g/") for number in range(400)])), "max_size_gb"),
        (gzip.compress(tar_of({"bomb": bytes(20 << 20)})), "max_size_gb"),
        (saved(WHOLE, os="linux", architecture="arm64"), "is for linux/arm64"),
        (saved(*[b""] * 251), "251 layers"),
        (tar_of({"etc/passwd": b""}), "no manifest.json or index.json"),
        (b"FROM scratch\n", "no tar archive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_archive_is_refused_with_its_cause_and_leaves_nothing(home, archive, cause):
    async with images_alone(home, max_size_gb=0.01) as alone:
        await alone.upload("empty", saved())
        before = set(alone.layers.directory.iterdir())
        with pytest.raises((Invalid, TooLarge), match=cause):
            await alone.upload("bad", archive)
        assert set(alone.layers.directory.iterdir()) == before


async def test_layers_may_be_zstd_empty_or_unpadded(home):
    unpadded = tar_of({"a": b"short"})[: tarfile.BLOCKSIZE + 5]

    def two_frames(layer):
        return zstandard.compress(layer[:100]) + zstandard.compress(layer[100:])

    async with images_alone(home) as alone:
        await alone.upload("forms", saved(unpadded, b"", pack=two_frames))
        assert alone.checked(await alone.disk("forms"))("cat a") == b"short"


async def test_what_standard_tools_export_is_imported_for_one_team_and_outlasts_the_cache(tmp_path):
    for kind in ("oci-archive", "docker-archive"):
        copy(f"oci:{busybox_image()}:{TAG}", f"{kind}:{tmp_path / kind}:busybox")
    async with images_alone(tmp_path / "home", cache={"capacity_gb": 0}) as alone:
        await alone.upload("oci", (tmp_path / "oci-archive").read_bytes())
        await alone.upload("docker:1", gzip.compress((tmp_path / "docker-archive").read_bytes(), 1))
    async with images_alone(tmp_path / "home", resolver=NO_REGISTRY) as alone:
        for name in ("oci:latest", "docker:1"):
            assert alone.layers.leases.held() >= set(alone.images.imports.find("a", name).stack)
            assert (disk := await alone.disk(name)).context.cmd == ("sh",)
            assert alone.checked(disk)("cat etc/group") == b"root:x:0:\n"
            with pytest.raises(Forbidden):
                await alone.disk(name, team="b")


async def test_of_several_images_in_an_archive_the_name_picks_one(home):
    manifest = [{"Config": f"{name}.json", "RepoTags": [f"{name}:1"]} for name in "ab"]
    files = {f"{name}.json": b'{"config": {"User": "%s"}}' % name.encode() for name in "ab"}
    archive = tar_of(files | {"manifest.json": json.dumps(manifest).encode()})
    async with images_alone(home) as alone:
        assert (await alone.upload("b:1", archive)).context.user == "b"
        assert (await alone.upload("docker.io/library/b:1", archive)).context.user == "b"
        with pytest.raises(Invalid, match="one of theirs: a:1, b:1"):
            await alone.upload("c", archive)


async def test_a_configs_fields_may_have_any_letter_case(home):
    async with images_alone(home) as alone:
        context = (await alone.upload("nix", saved(config={"env": ["A=b"], "workingDir": "/w"}))).context
    assert (context.env["A"], context.workdir) == ("b", "/w")


async def test_knowing_a_diff_id_does_not_get_another_teams_layer(home):
    private = tar_of({"secret": b"of team a"})
    async with images_alone(home) as alone:
        own = await alone.upload("private", saved(private))
        with pytest.raises(Invalid, match="does not match the diff id"):
            await alone.upload("forged", saved(private, pack=lambda _: WHOLE), team="b")
        assert (await alone.upload("same", saved(private), team="b")).stack == own.stack


async def test_many_at_once_share_one_conversion_and_the_least_recently_used_goes_first(tmp_path):
    async with images_alone(tmp_path, cache={"capacity_gb": 6 / 1024}) as alone:

        async def cached(name):
            stack = (await alone.upload("x", saved(tar_of({name: name.encode() * (2 << 20)})))).stack
            return stack[-1]

        first = set(await gather(*[partial(cached, "a")] * 4))
        assert len(first) == 1 and len(os.listdir(alone.layers.directory)) == 2
        second = await cached("b")
        assert {await cached("a")} == first
        third = await cached("c")
        assert alone.layers.leases.held() & {*first, second, third} == {*first, third}
