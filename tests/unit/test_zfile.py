"""ZFile, the tar wrapper, and packing a layer into a blob."""

import hashlib
import random
import tarfile
import tracemalloc

import msgspec
import pytest
import zstandard

from agentenv import errors
from agentenv.storage import layers, settings, zfile
from agentenv.storage.packing import pack
from tests.layer_formats import DATA, SAMPLES, in_tar, in_zfile, needs_samples, small_layer, stored_data, unwrapped
from tests.remote_layers import new_content

MIB = 1 << 20
LAYER = small_layer()
OURS = b"".join(zfile.encode([LAYER]))


def changed(blob, offset, new):
    offset %= len(blob)
    return blob[:offset] + new + blob[offset + len(new) :]


def tar_with_size(size):
    member = tarfile.TarInfo("overlaybd.pax")
    member.type, member.size = tarfile.XHDTYPE, size
    return member.tobuf(tarfile.GNU_FORMAT) + LAYER


def test_the_crc_is_overlaybds():
    assert (zfile.crc(b"123456789"), zfile.crc(b"123456789", 100007)) == (0x58E3FA20, 0x3C9BD4E0)


def test_the_headers_are_laid_out_as_in_overlaybd():
    header, trailer = OURS[:512], OURS[-512:]
    assert (header[24], header[32], trailer[32]) == (96, 19, 22)
    assert int.from_bytes(trailer[56:64], "little") == len(LAYER)
    assert (trailer[72:77], trailer[88]) == (b"\0\0\1\0\2", 1)


@needs_samples
def test_a_real_layer_expands_to_its_hash():
    content, digest = unwrapped((SAMPLES / "hello-world.layer.tar").read_bytes()), hashlib.sha256()
    for offset in range(0, content.size, MIB):
        digest.update(content.read(offset, min(MIB, content.size - offset)))
    assert digest.hexdigest() == "39195424aa10572fe002262190877b4306a66be9c62c8f1594141b01dc79c2ea"


@pytest.mark.parametrize("pax", [None, False, True])
@pytest.mark.parametrize("blob", [LAYER, OURS, in_zfile(LAYER), in_zfile(LAYER, codec=zfile.ZSTD)], ids=len)
def test_every_nesting_is_read(blob, pax):
    assert stored_data(blob if pax is None else in_tar(blob, pax=pax)) == DATA


def test_any_range_comes_back_however_the_stream_was_cut():
    rng, content = random.Random(0), new_content(MIB)[:-1000]
    blob = b"".join(zfile.encode([content]))
    assert blob == b"".join(zfile.encode(content[start : start + 50_001] for start in range(0, MIB, 50_001)))
    for _ in range(50):
        start, end = sorted(rng.sample([*rng.sample(range(len(content)), 3), 0, 65536, len(content)], 2))
        assert unwrapped(blob).read(start, end - start) == content[start:end]


@pytest.mark.parametrize(
    ("cause", "blob"),
    {
        "too short": OURS[:600],
        "no ZFile trailer": OURS[:-1],
        "header fails its CRC": changed(OURS, 100, b"x"),
        "trailer fails its CRC": changed(OURS, -400, b"x"),
        "jump table fails its CRC": changed(OURS, -513, b"x"),
        "block 0 fails its CRC": changed(OURS, 530, b"x"),
        "codec 7": in_zfile(LAYER, codec=7),
        "blocks have 0 bytes": in_zfile(LAYER, block_bytes=0),
        "claims 1099511627776 blocks": in_zfile(LAYER, count=1 << 40, size=1 << 52),
        "do not make up": in_zfile(LAYER, size=1 << 40),
        "lies outside": in_zfile(LAYER, table_offset=1 << 63),
        "impossible length": changed(in_zfile(LAYER), -516, b"\xff" * 4),
        "outside its blocks": changed(in_zfile(LAYER), -516, b"\0\x10"),
        "block 0 does not expand": in_zfile(LAYER[:4096], blocks=[b"not lz4"]),
        "does not expand to 4096": in_zfile(LAYER[:4096], codec=2, blocks=[zstandard.compress(bytes(64 * MIB))]),
        "cut short": in_tar(OURS, pax=True)[:2000],
        "bad tar header": changed(in_tar(OURS, pax=False), 0, b"x"),
        "bad tar header: empty": tar_with_size(1 << 60),
        "unfinished": tar_with_size(-512),
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named_in_little_memory(cause, blob):
    tracemalloc.start()
    try:
        with pytest.raises(errors.Damaged, match=cause):
            stored_data(blob)
        assert tracemalloc.get_traced_memory()[1] < MIB
    finally:
        tracemalloc.stop()


def test_packing_keeps_only_live_data_and_takes_little_memory(tmp_path):
    (tmp_path / "raw").write_bytes(content := new_content(16 * MIB))
    layers.import_raw(tmp_path / "raw", tmp_path / "tidy")
    with (
        layers.open_layers([tmp_path / "tidy"]) as (tidy,),
        layers.LayerWriter(tmp_path / "untidy", 16 * MIB) as writer,
    ):
        shift = writer.append(memoryview(b"dead" * 1024 + content))
        writer.seal(msgspec.structs.replace(tidy.index, source=tidy.index.source + shift))
    tracemalloc.start()
    try:
        made = pack(tmp_path / "untidy", tmp_path / "blob")
        assert tracemalloc.get_traced_memory()[1] < 4 * MIB
    finally:
        tracemalloc.stop()
    blob, uncopied = (tmp_path / "blob").read_bytes(), pack(tmp_path / "tidy")
    assert (uncopied.digest, b"".join(uncopied.pieces())) == (made.digest, blob)
    assert (made.digest, made.size) == (f"sha256:{hashlib.sha256(blob).hexdigest()}", len(blob))
    assert made.size < 9 * MIB
    assert stored_data(blob) == content


def test_a_stores_secret_is_not_shown():
    config = settings.OssConfig("https://store.example", "b", "r", access_key_id="id", access_key_secret="hush")
    assert "hush" not in repr(settings.Sources(config))


def test_a_store_without_credentials_is_refused():
    with pytest.raises(msgspec.ValidationError, match="set credential_process"):
        msgspec.convert({"endpoint": "https://store.example", "bucket": "b", "region": "r"}, settings.OssConfig)
