import random

import pytest

from agentenv.guest import wire
from agentenv.guest.output_log import CHUNK_OVERHEAD_BYTES, OutputLog


def flat(chunks):
    return [(stream, byte) for stream, data in chunks for byte in data]


@pytest.mark.parametrize("seed", range(20))
def test_the_log_is_a_suffix_of_all_that_was_written(seed):
    generator = random.Random(seed)
    log, written = OutputLog(), []
    for _ in range(120):
        chunk = (generator.choice(["stdout", "stderr"]), generator.randbytes(generator.choice([1, 30, 3000])))
        log.append(*chunk)
        written += flat([chunk])

        if generator.random() < 0.2:
            cost_max, keep_from, before = generator.randrange(9000), generator.randint(0, log.end), log.start
            log.shed(cost_max, keep_from)
            assert before <= log.start <= max(before, keep_from)
            assert log.cost <= cost_max or log.start >= keep_from

        offset, cost_max = generator.randint(0, log.end), generator.randint(1, 5000)
        start, end, chunks = log.read(offset, cost_max)
        assert (start, log.end) == (max(offset, log.start), len(written))
        assert flat(chunks) == written[start:end]
        assert start < end <= start + cost_max or start == end == log.end

    _, _, kept = log.read(0, 2**40)
    assert log.cost == sum(len(data) + CHUNK_OVERHEAD_BYTES for _, data in kept)


def test_a_run_of_tiny_chunks_fits_in_a_frame():
    log = OutputLog()
    for number in range(200_000):
        log.append("stdout" if number % 2 else "stderr", b"x")
    start, _, chunks = log.read(0, wire.CHUNK_BYTES_MAX)
    assert len(wire.frame(1, wire.Output(start, chunks))) < wire.CHUNK_BYTES_MAX
