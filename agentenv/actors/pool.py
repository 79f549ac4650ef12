"""An actor that keeps a stock of something slow to make. Demand sizes it, and it shrinks again when left alone."""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar, assert_never

import structlog
import trio

from agentenv import metrics
from agentenv.config import PoolConfig
from agentenv.errors import AgentEnvError
from agentenv.supervisor import Mailbox, Message

REFILL_DELAY_SECONDS = 0.2  # Whoever has just taken one is about to use it, and should not have to share the server.
RETRY_SECONDS = 10

T = TypeVar("T")
log = structlog.get_logger()


class Take(Message["PoolMessage", Any], frozen=True):
    """The reply is an item that the asker now owns, or None."""


class Prime(Message["PoolMessage", None], frozen=True):
    """Fill up, although nothing has been taken."""


class Retire(Message["PoolMessage", None], frozen=True):
    pass


class Count(Message["PoolMessage", tuple[int, int]], frozen=True):
    """The reply is how many are ready, and how many are wanted."""


PoolMessage = Take | Prime | Retire | Count


class Pool(Generic[T]):
    """A pool that is not `lasting` retires when it has been idle at its smallest size."""

    def __init__(
        self,
        config: PoolConfig,
        make: Callable[[], Awaitable[T]],
        discard: Callable[[T], Awaitable[None]],
        usable: Callable[[T], bool],
        *,
        lasting: bool,
    ) -> None:
        self._config, self._make, self._discard, self._usable, self._lasting = config, make, discard, usable, lasting
        self._stock: deque[T] = deque()
        self._spoiled: list[T] = []
        self._wanted = config.low_watermark
        self._has_stocked = False
        self._wake = trio.Event()
        self._idle_at = trio.current_time() + config.idle_secs
        self._retired = False
        self._kind = ""

    async def run(self, mailbox: Mailbox[PoolMessage]) -> None:
        self._kind = mailbox.name.partition("-")[0]
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._restock)
                while not self._retired:
                    if not await mailbox.answer_next(self._handle, until=self._idle_at):
                        self._retired = self._wanted == self._config.low_watermark and not self._lasting
                        self._want(self._config.low_watermark)
                nursery.cancel_scope.cancel()
        finally:
            with trio.CancelScope(shield=True):
                for item in (*self._stock, *self._spoiled):
                    await self._discard(item)

    async def _handle(self, message: PoolMessage) -> object:
        match message:
            case Take():
                while self._stock and not self._usable(self._stock[0]):
                    self._spoiled.append(self._stock.popleft())
                # The burst that opens a pool, such as one fork, says nothing of what will follow.
                missed = not self._stock and self._has_stocked and self._wanted < self._config.high_watermark
                self._want(self._wanted + missed)
                metrics.POOL_TAKES.labels(self._kind, "hit" if self._stock else "miss").inc()
                return self._stock.popleft() if self._stock else None
            case Prime():
                return None
            case Retire():
                self._retired = True
                return None
            case Count():
                return len(self._stock), self._wanted
            case _:
                assert_never(message)

    def _want(self, count: int) -> None:
        self._wanted = count
        self._idle_at = trio.current_time() + max(self._config.idle_secs, 1)
        self._wake.set()

    async def _restock(self) -> None:
        while True:
            await trio.sleep(REFILL_DELAY_SECONDS)
            self._wake = trio.Event()
            while self._spoiled or len(self._stock) > self._wanted:
                await self._discard((self._spoiled or self._stock).pop())
            try:
                while len(self._stock) < self._wanted:
                    self._stock.append(await self._make())
                    self._has_stocked = True
            except AgentEnvError as error:  # Takers make their own meanwhile, and see the error themselves.
                log.warning("cannot refill a pool", error=str(error))
                with trio.move_on_after(RETRY_SECONDS):
                    await self._wake.wait()
            else:
                await self._wake.wait()
