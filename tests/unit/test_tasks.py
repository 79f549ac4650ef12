import errno
import mmap
import weakref

import pytest

from agentenv import full_disk
from agentenv.errors import NoSpace
from agentenv.tasks import gather, in_thread


async def test_an_error_that_a_job_returns_is_a_result_like_any_other():
    error = NoSpace("one child of a fork")

    async def returns():
        return error

    assert await gather(returns, returns) == [error, error]


async def test_an_error_from_a_thread_keeps_none_of_its_mappings_open():
    mappings = weakref.WeakSet()

    def copy():
        mapping = mmap.mmap(-1, 4096)
        mappings.add(mapping)
        raise OSError(errno.ENOSPC, "full")

    def capture():
        with full_disk.reporting():
            copy()

    with pytest.raises(NoSpace) as kept:
        await in_thread(capture)
    assert (kept.value.status, list(mappings)) == (507, [])
