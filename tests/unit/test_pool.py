import itertools

import pytest
import trio

from agentenv.actors.pool import Count, Pool, Retire, Take
from agentenv.config import PoolConfig
from agentenv.errors import Unavailable
from agentenv.supervisor import Supervisor


class Shop:
    def __init__(self, nursery, lasting):
        self.discarded, self.spoiled, numbers = [], set(), itertools.count()

        async def make():
            await trio.sleep(1)
            return next(numbers)

        async def discard(item):
            self.discarded.append(item)

        config = PoolConfig(low_watermark=2, high_watermark=5, idle_secs=100)
        pool = Pool(config, make, discard, lambda item: item not in self.spoiled, lasting=lasting)
        self.supervisor = Supervisor()
        self.ask = self.supervisor.child("pool", pool.run).ask
        nursery.start_soon(self.supervisor)


@pytest.fixture
async def shop(nursery):
    return Shop(nursery, lasting=False)


async def test_misses_grow_a_pool_to_its_limit_and_idleness_shrinks_and_then_retires_it(shop, autojump_clock):
    await trio.sleep(10)
    assert [await shop.ask(Take()) for _ in range(10)] == [0, 1, *[None] * 8]
    await trio.sleep(10)
    assert await shop.ask(Count()) == (5, 5)
    await trio.sleep(100)
    assert await shop.ask(Count()) == (2, 2)
    await trio.sleep(100)
    assert "pool" not in shop.supervisor
    assert sorted(shop.discarded) == [2, 3, 4, 5, 6]


async def test_the_burst_that_opens_a_pool_does_not_grow_it(shop, autojump_clock):
    assert [await shop.ask(Take()) for _ in range(10)] == [None] * 10
    await trio.sleep(10)
    assert await shop.ask(Count()) == (2, 2)


async def test_a_spoiled_item_is_discarded_and_never_handed_out(shop, autojump_clock):
    await trio.sleep(10)
    shop.spoiled.add(0)
    assert await shop.ask(Take()) == 1
    await trio.sleep(10)
    assert shop.discarded == [0]


async def test_a_lasting_pool_stays_until_it_is_retired(nursery, autojump_clock):
    shop = Shop(nursery, lasting=True)
    await trio.sleep(1000)
    await shop.ask(Retire())
    await trio.sleep(1)
    assert shop.discarded == [0, 1]


async def test_a_pool_that_could_not_be_filled_tries_again_unasked(nursery, autojump_clock):
    async def make():
        if trio.current_time() < 5:
            raise Unavailable("the VMM was killed")
        return 0

    supervisor = Supervisor()
    pool = supervisor.child("pool", Pool(PoolConfig(), make, trio.sleep, bool, lasting=True).run)
    nursery.start_soon(supervisor)
    await trio.sleep(60)
    assert await pool.ask(Count()) == (2, 2)
