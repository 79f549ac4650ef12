"""Small ways to wait that keep an expected error plain, so that it can be a reply."""

import select
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar, TypeVarTuple

import trio

from agentenv import full_disk
from agentenv.errors import AgentEnvError

ITEMS_PER_TURN = 128

T = TypeVar("T")
R = TypeVar("R")
Ts = TypeVarTuple("Ts")


async def gather(*jobs: Callable[[], Awaitable[Any]]) -> list[Any]:
    """Run jobs side by side, each to its end. Return their results, or raise the first one's error."""
    if len(jobs) == 1:
        return [await jobs[0]()]
    results: list[Any] = [None] * len(jobs)
    errors: dict[int, Exception] = {}  # Apart, since a job may also return an error as its result.

    async def run(index: int) -> None:
        try:
            results[index] = await jobs[index]()
        except Exception as error:
            errors[index] = error

    async with trio.open_nursery() as nursery:
        for index in range(len(jobs)):
            nursery.start_soon(run, index)
    if errors:
        raise errors[min(errors)]
    return results


async def for_each(items: Iterable[T], job: Callable[[T], Awaitable[object]], *, at_once: int) -> None:
    """Each item is taken only when its turn comes. After an error the others go on, and one is raised at the end."""
    waiting = iter(items)

    async def work() -> None:
        for item in waiting:
            await job(item)

    await gather(*[work] * at_once)


async def end_of_process(pidfd: int) -> None:
    """A wake-up proves nothing: it can be meant for an earlier user of the descriptor's number."""
    try:
        await trio.lowlevel.wait_readable(pidfd)
        while not is_readable(pidfd):
            await trio.lowlevel.wait_readable(pidfd)
    finally:
        trio.lowlevel.notify_closing(pidfd)  # Or epoll would watch it for as long as any copy is open.


def is_readable(fd: int, within_seconds: float = 0) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(within_seconds * 1000))


async def in_thread(function: Callable[[*Ts], T], *arguments: *Ts) -> T:
    """Run blocking work. Once begun it finishes, even if the caller is cancelled."""
    try:
        with full_disk.reporting():
            return await trio.to_thread.run_sync(_holding_nothing_on_failure, function, *arguments)
    except OSError as error:
        raise AgentEnvError(f"the host refused: {error}") from error


def _holding_nothing_on_failure(function: Callable[[*Ts], T], *arguments: *Ts) -> T:
    """An error lives until the next collection, and its frames would keep deleted layers mapped, on a full disk."""
    try:
        return function(*arguments)
    except Exception as error:
        link: BaseException | None = error
        while link:
            traceback.clear_frames(link.__traceback__)
            link = link.__context__
        raise


@contextmanager
def within(seconds: float, otherwise: Callable[[], AgentEnvError]) -> Iterator[None]:
    with trio.move_on_after(seconds) as scope:
        yield
    if scope.cancelled_caught:
        raise otherwise()


async def while_running(service: Callable[..., Awaitable[None]], job: Callable[[], Awaitable[T]]) -> T:
    """Start a service as `nursery.start` does, do a job, and stop the service."""
    with ungrouped():
        async with trio.open_nursery() as nursery:
            await nursery.start(service)
            result = await job()
            nursery.cancel_scope.cancel()
    return result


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


@contextmanager
def ungrouped() -> Iterator[None]:
    """Raise the lone error that nurseries have wrapped in groups."""
    try:
        yield
    except ExceptionGroup as group:
        error: Exception = group
        while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        raise error from error.__cause__
