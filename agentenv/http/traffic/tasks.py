"""Two ways of sharing the event loop."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

import trio

from agentenv.tasks import ungrouped

ITEMS_PER_TURN = 128

T = TypeVar("T")
R = TypeVar("R")


@asynccontextmanager
async def alongside(task: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
    """Run `task` until the block ends. An error in either ends both, and comes out ungrouped."""
    with ungrouped():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(task)
            yield
            nursery.cancel_scope.cancel()


async def map_in_turns(convert: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """For lists whose length someone else picks: other requests get a turn now and then."""
    results: list[R] = []
    for start in range(0, len(items), ITEMS_PER_TURN):
        if start:
            await trio.lowlevel.checkpoint()
        results += map(convert, items[start : start + ITEMS_PER_TURN])
    return results
