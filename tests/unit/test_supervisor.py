from contextlib import asynccontextmanager, suppress

import pytest
import trio
import trio.testing

from agentenv.errors import Busy, Invalid, NotFound, Unavailable
from agentenv.supervisor import ActorDied, Exit, Message, Restarts, Supervisor


class Do(Message, frozen=True):
    what: str
    seconds: float = 0


def worker(name, events):
    async def handle(message):
        await trio.sleep(message.seconds)
        events.append(f"{name} did {message.what}")
        if message.what == "crash":
            raise RuntimeError("a bug")
        if message.what == "refuse":
            raise Invalid("no")
        return message.what

    async def run(mailbox):
        events.append(f"{name} up")
        try:
            while True:
                await mailbox.answer_next(handle)
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(1)
            events.append(f"{name} down")

    return run


@asynccontextmanager
async def running(supervisor):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(supervisor)
        await trio.testing.wait_all_tasks_blocked()
        yield nursery
        nursery.cancel_scope.cancel()


def tree_of(names, *arguments):
    supervisor, events = Supervisor(*arguments), []
    return supervisor, events, *(supervisor.child(name, worker(name, events)) for name in names)


async def test_an_expected_error_is_a_reply_and_not_a_crash(autojump_clock):
    supervisor, events, a = tree_of("a")
    async with running(supervisor):
        with pytest.raises(Invalid, match="no"):
            await a.ask(Do("refuse"))
        assert await a.ask(Do("work")) == "work"
    assert events == ["a up", "a did refuse", "a did work", "a down"]


async def test_an_ask_to_an_actor_that_dies_fails_at_once_and_the_address_works_again(autojump_clock):
    supervisor, _, a = tree_of("a")
    async with running(supervisor):
        with pytest.raises(ActorDied):
            await a.ask(Do("crash", 5))
        assert trio.current_time() == 5  # Before its clean-up, which takes a second.
        await trio.sleep(2)
        assert await a.ask(Do("work")) == "work"


async def test_killing_fails_the_request_in_hand_and_those_that_wait(autojump_clock):
    supervisor, events, a = tree_of("a")
    failed_at = []

    async def ask():
        with pytest.raises(ActorDied):
            await a.ask(Do("slow", 100))
        failed_at.append(trio.current_time())

    async with running(supervisor) as nursery:
        nursery.start_soon(ask)
        nursery.start_soon(ask)
        await trio.sleep(3)
        supervisor.kill("a")
        await trio.sleep(200)
    assert failed_at == [3, 3]
    assert events == ["a up", "a down", "a up", "a down"]


async def test_a_request_whose_deadline_passed_in_the_queue_is_never_done(autojump_clock):
    supervisor, events, a = tree_of("a")
    async with running(supervisor):
        a.tell(Do("slow", 10))
        with pytest.raises(Unavailable, match="a did not answer Do within 2 s"):
            await a.ask(Do("late"), seconds=2)
        await a.ask(Do("last"))
    assert "a did late" not in events


async def test_a_request_whose_asker_left_is_still_done(autojump_clock):
    supervisor, events, a = tree_of("a")
    async with running(supervisor):
        with trio.move_on_after(1):
            await a.ask(Do("slow", 10))
        await trio.sleep(10)
    assert "a did slow" in events


async def test_a_full_mailbox_refuses_at_once(autojump_clock):
    supervisor = Supervisor()
    a = supervisor.child("a", worker("a", []), capacity=2)
    a.tell(Do("one"))
    a.tell(Do("two"))
    with pytest.raises(Busy, match="a already has 2 requests waiting"):
        await a.ask(Do("three"))


async def test_one_for_one_restarts_only_the_failed_child(autojump_clock):
    supervisor, events, _, b, _ = tree_of("abc")
    async with running(supervisor):
        events.clear()
        b.tell(Do("crash"))
        await trio.sleep(10)
        assert events == ["b did crash", "b down", "b up"]
        assert [(each.name, each.restarts) for each in supervisor.tree()] == [("a", 0), ("b", 1), ("c", 0)]


async def test_rest_for_one_restarts_the_later_children_in_order(autojump_clock):
    supervisor, events, _, b, _, _ = tree_of("abcd", "rest_for_one")
    async with running(supervisor):
        assert events == ["a up", "b up", "c up", "d up"]
        events.clear()
        b.tell(Do("crash"))
        await trio.sleep(10)
        assert events == ["b did crash", "b down", "d down", "c down", "b up", "c up", "d up"]


@pytest.mark.parametrize("strategy", ["one_for_one", "rest_for_one"])
async def test_children_stop_one_at_a_time_in_reverse_order(autojump_clock, strategy):
    supervisor, events, *_ = tree_of("abc", strategy)
    async with running(supervisor):
        events.clear()
    assert events == ["c down", "b down", "a down"]
    assert trio.current_time() == 3


@pytest.mark.parametrize("strategy", ["one_for_one", "rest_for_one"])
async def test_restarts_back_off_and_too_many_end_the_supervisor(autojump_clock, strategy):
    starts = []

    async def broken(_):
        starts.append(trio.current_time())
        raise RuntimeError("a bug")

    supervisor = Supervisor(strategy, Restarts(most=4, within_seconds=100, backoff_seconds=1, backoff_seconds_max=10))
    supervisor.child("broken", broken)
    with pytest.RaisesGroup(pytest.RaisesExc(ActorDied, match="broken keeps failing")):
        await supervisor()
    assert starts == [0, 0, 4, 12, 22]


async def test_failures_far_apart_never_reach_the_limit(autojump_clock):
    supervisor, _, a = tree_of("a", "one_for_one", Restarts(most=1, within_seconds=5))
    async with running(supervisor):
        for _ in range(5):
            a.tell(Do("crash"))
            await trio.sleep(10)
        assert await a.ask(Do("work")) == "work"


async def test_an_abandoned_child_is_reported_to_its_monitors_and_harms_no_other(autojump_clock):
    supervisor, _, a, b = tree_of("ab", "one_for_one", Restarts(most=1, within_seconds=100, then="abandon"))
    exits = []
    a.monitor(exits.append)
    async with running(supervisor):
        for _ in range(2):
            a.tell(Do("crash"))
            await trio.sleep(5)
        assert exits == [Exit("a", "RuntimeError('a bug')", final) for final in (False, True)]
        with pytest.raises(ActorDied):
            await a.ask(Do("work"))
        assert await b.ask(Do("work")) == "work"


async def test_an_actor_that_returns_is_run_again_only_if_mail_came_as_it_left(autojump_clock):
    async def echo(message):
        return message.what

    async def once(mailbox):
        await mailbox.answer_next(echo)
        await trio.sleep(1)

    supervisor = Supervisor()
    async with running(supervisor):
        assert await supervisor.child("a", once).ask(Do("first")) == "first"
        assert await supervisor.child("a", once).ask(Do("second")) == "second"
        await trio.sleep(5)
        assert supervisor.tree() == []


async def test_a_nested_tree_is_listed_and_reached_by_path(autojump_clock):
    inner, events, _ = tree_of("a")
    root = Supervisor("rest_for_one")
    root.child("inner", inner)
    async with running(root):
        root.kill("inner/a")
        await trio.sleep(5)
        root.kill("inner")
        await trio.sleep(5)
        (listed,) = root.tree()
        assert (listed.name, listed.restarts, listed.children[0].name, listed.children[0].restarts) == (
            "inner",
            1,
            "a",
            1,
        )
        assert events.count("a up") == 3
        with pytest.raises(NotFound):
            root.kill("inner/b")


@pytest.mark.parametrize("asker", ["waits", "is cancelled", "runs out of time", "is told of a kill"])
async def test_a_reply_that_nobody_takes_is_discarded(autojump_clock, asker):
    discarded = []

    class Lend(Message, frozen=True):
        def discard(self, reply):
            discarded.append(reply)

    async def lend(_):
        with trio.CancelScope(shield=True):  # As work in a thread is.
            if asker == "is told of a kill":
                supervisor.kill("lender")
            await trio.sleep(2)
        return "a descriptor"

    supervisor = Supervisor()
    lender = supervisor.child("lender", lambda mailbox: mailbox.answer_concurrently(lend))
    async with running(supervisor):
        with trio.move_on_after(1 if asker == "is cancelled" else 9), suppress(Unavailable):
            await lender.ask(Lend(), seconds=1 if asker == "runs out of time" else 9)
        await trio.sleep(9)
    assert discarded == ([] if asker == "waits" else ["a descriptor"])


async def test_an_actor_that_fails_while_it_is_being_killed_takes_no_other_with_it(autojump_clock):
    async def clumsy(mailbox):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            with trio.CancelScope(shield=True):
                await trio.sleep(2)
            if trio.current_time() == 2:
                raise RuntimeError("a bug in its last steps")

    supervisor, events, _ = tree_of("a")
    supervisor.child("clumsy", clumsy)
    async with running(supervisor):
        supervisor.kill("clumsy")
        await trio.sleep(9)
        assert (events, [each.restarts for each in supervisor.tree()]) == (["a up"], [0, 1])
