"""The layer format, and the tools that make layers."""

import itertools
import os
import random
import struct
from pathlib import Path

import numpy as np
import pytest

from agentenv import errors
from agentenv.storage import layers, lsmt
from agentenv.storage.lsmt import ZEROS, Index

MIB = 1 << 20


def index_of(*extents: tuple[int, int, int]) -> Index:
    return Index.of(*np.array(extents, np.int64).reshape(-1, 3).T)


def extents_of(index: Index) -> list[tuple[int, int, int]]:
    return list(zip(index.start.tolist(), index.end.tolist(), index.source.tolist(), strict=True))


def sectors_of(index: Index) -> dict[int, tuple[int, int]]:
    return {
        sector: (layer, ZEROS if source == ZEROS else source + sector - start)
        for (start, end, source), layer in zip(extents_of(index), index.layer.tolist(), strict=True)
        for sector in range(start, end)
    }


def content_of(path: Path) -> bytes:
    content = bytearray(layers.virtual_bytes(path))
    with layers.open_layers([path]) as (layer,):
        for start, end, source in extents_of(layer.index.stored()):
            layer.read_into(memoryview(content)[start * 512 : end * 512], source)
    return bytes(content)


@pytest.fixture
def layer(tmp_path: Path) -> Path:
    with layers.LayerWriter(tmp_path / "layer", MIB) as writer:
        source = writer.append(memoryview(b"a" * 4096))
        writer.seal(index_of((0, 4, source), (16, 20, source + 4), (20, 30, ZEROS)))
    return tmp_path / "layer"


def test_records_are_laid_out_as_in_overlaybd() -> None:
    record = bytes.fromhex("00000000000000840800000000000000")
    assert lsmt.encode_records(index_of((0, 8448, 8))) == lsmt.encode_record(0, 8448, 8) == record
    assert lsmt.encode_records(index_of((1, 2, ZEROS))).hex() == "01000000000004000800000000008000"
    padded = b"\xff" * 16 + record + bytes.fromhex("ffffffffffff03000000000000000000")
    assert extents_of(lsmt.decode_records(padded, 8 * MIB, 8 * MIB)) == [(0, 8448, 8)]


def test_long_extents_are_split_into_records_and_join_again() -> None:
    index = index_of((3, 50_000, 8), (50_000, 90_000, ZEROS))
    decoded = lsmt.decode_records(lsmt.encode_records(index), 64 * MIB, 64 * MIB)
    assert len(decoded) == 7
    assert extents_of(decoded.joined()) == extents_of(index)


@pytest.mark.parametrize("seed", range(20))
def test_the_highest_layer_that_maps_a_sector_wins(seed: int) -> None:
    rng = random.Random(seed)
    indexes = []
    expected: dict[int, tuple[int, int]] = {}
    for number in range(rng.randint(1, 6)):
        cuts = sorted(rng.sample(range(100), rng.randint(0, 30)))
        ranges = [pair for pair in itertools.pairwise(cuts) if rng.random() < 0.6]
        extents = [(start, end, rng.choice([ZEROS, start + 8, rng.randint(8, 99)])) for start, end in ranges]
        indexes.append(index_of(*extents).in_layer(number))
        expected |= sectors_of(indexes[-1])
    stacked = lsmt.stack(indexes)
    assert sectors_of(stacked) == expected
    assert (stacked.start[1:] >= stacked.end[:-1]).all()


def test_an_import_stores_neither_holes_nor_zeros(tmp_path: Path) -> None:
    raw, target = tmp_path / "raw", tmp_path / "layer"
    with raw.open("wb") as file:
        file.write(os.urandom(9 * MIB) + bytes(8192) + b"x")
        file.seek(20 * MIB)
        file.write(b"y" * 512)
    layers.import_raw(raw, target)
    assert content_of(target) == raw.read_bytes()
    assert layers.stored_bytes(target) == 9 * MIB + 4096 + 512
    assert target.stat().st_mode & 0o777 == 0o444
    assert sorted(os.listdir(tmp_path)) == ["layer", "raw"]


def test_an_image_of_holes_makes_an_empty_layer(tmp_path: Path) -> None:
    with (tmp_path / "raw").open("wb") as file:
        file.truncate(MIB)
    layers.import_raw(tmp_path / "raw", tmp_path / "layer")
    assert (layers.stored_bytes(tmp_path / "layer"), layers.virtual_bytes(tmp_path / "layer")) == (0, MIB)


def test_a_merge_keeps_zero_extents_and_gaps(layer: Path, tmp_path: Path) -> None:
    with layers.LayerWriter(tmp_path / "top", MIB) as writer:
        writer.seal(index_of((2, 6, ZEROS)))
    layers.merge([layer, tmp_path / "top"], tmp_path / "merged")
    with layers.open_layers([tmp_path / "merged"]) as (merged,):
        assert extents_of(merged.index) == [(0, 2, 8), (2, 6, ZEROS), (16, 20, 10), (20, 30, ZEROS)]


def test_a_layer_is_never_replaced(layer: Path) -> None:
    with pytest.raises(errors.Conflict, match="already exists"):
        layers.merge([layer], layer)


INDEX_AT, TRAILER_AT = 8192, 12288


@pytest.mark.parametrize(
    ("offset", "damage", "cause"),
    [
        (0, b"X", "no LSMT header"),
        (TRAILER_AT + 8, b"X", "no LSMT trailer"),
        (TRAILER_AT + 28, b"\x02", "flags"),
        (TRAILER_AT + 132, b"\x02", "version 2"),
        (TRAILER_AT + 32, struct.pack("<Q", 1 << 63), "outside the file"),
        (TRAILER_AT + 40, struct.pack("<Q", 1 << 60), "limit"),
        (TRAILER_AT + 48, struct.pack("<Q", 512), "past its virtual size"),
        (INDEX_AT, lsmt.encode_record(0, 4, 7), "outside its data"),
        (INDEX_AT, lsmt.encode_record(0, 4, 13), "outside its data"),
        (INDEX_AT, lsmt.encode_record(14, 4, 8), "overlap"),
    ],
)
def test_damage_is_named(layer: Path, offset: int, damage: bytes, cause: str) -> None:
    content = bytearray(layer.read_bytes())
    content[offset : offset + len(damage)] = damage
    (damaged := layer.with_name("bad")).write_bytes(content)
    with pytest.raises(errors.Damaged, match=f"layer bad is damaged: .*{cause}"):
        layers.stored_bytes(damaged)


@pytest.mark.parametrize("size", [0, 100, 4096, 8192, 16383])
def test_a_truncated_layer_is_damaged(layer: Path, size: int) -> None:
    (damaged := layer.with_name("bad")).write_bytes(layer.read_bytes()[:size])
    with pytest.raises(errors.Damaged):
        layers.stored_bytes(damaged)


def test_random_damage_raises_nothing_but_damaged_and_leaks_no_descriptor(layer: Path) -> None:
    rng = random.Random(1)
    whole, refused, descriptors = layer.read_bytes(), 0, len(os.listdir("/proc/self/fd"))
    for attempt in range(300):
        content = bytearray(whole)
        content[rng.choice([INDEX_AT, TRAILER_AT + 8]) + rng.randrange(48)] = rng.randrange(256)
        (damaged := layer.with_name(f"bad{attempt}")).write_bytes(content)
        try:
            layers.merge([damaged], layer.with_name(f"merged{attempt}"))
        except errors.Damaged:
            refused += 1
    assert refused > 100
    assert len(os.listdir("/proc/self/fd")) <= descriptors
