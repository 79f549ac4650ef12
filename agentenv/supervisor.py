"""The actor runtime. It knows nothing of VMs.

An actor is an async function that takes its mailbox. Its address and mailbox outlast its restarts, so nobody has to
look it up again. An actor that raises is restarted; one that returns is finished, unless mail came as it left.
"""

import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Generic, Literal, TypeGuard, TypeVar, cast

import msgspec
import structlog
import trio

from agentenv import logs, metrics
from agentenv.errors import AgentEnvError, Busy, NotFound, Unavailable

MAILBOX_MESSAGES_MAX = 1024
ASK_SECONDS = 600.0  # A backstop. Saving the memory of a large guest can take minutes.

P = TypeVar("P")
R = TypeVar("R")
log = structlog.get_logger()


class Message(msgspec.Struct, Generic[P, R], frozen=True):
    """`P` is the union of messages that the receiving actor takes, and `R` is this one's reply."""

    def discard(self, reply: R) -> None:
        """Release what a reply holds. It is called for one that comes when its asker has stopped waiting."""


Handler = Callable[[P], Awaitable[object]]


class ActorDied(Unavailable):
    pass


class _Letter:
    def __init__(self, message: Message[Any, Any]) -> None:
        self.message = message
        self.origin = logs.origin()
        self.settled = trio.Event()
        self.is_awaited = False
        self.reply: object = None
        self.error: AgentEnvError | None = None

    def settle(self, reply: object = None, error: AgentEnvError | None = None) -> None:
        if not self.settled.is_set():
            self.reply, self.error = reply, error
            self.settled.set()
        if reply is not None and not (self.is_awaited and self.reply is reply):
            self.message.discard(reply)


class Mailbox(Generic[P]):
    """The receiving end. A handler's result, or the AgentEnvError it raises, is the reply; anything else is a crash."""

    def __init__(self, name: str, capacity: int) -> None:
        self.name = name
        self._capacity = capacity
        self._waiting: deque[_Letter] = deque()
        self._in_hand: set[_Letter] = set()
        self._arrivals = trio.lowlevel.ParkingLot()
        self._ready = trio.Event()

    def __len__(self) -> int:
        return len(self._waiting) + len(self._in_hand)

    def ready(self) -> None:
        """Let the supervisor start the next child. Waiting for mail does this too."""
        self._ready.set()

    async def answer_next(self, handler: Handler[P], *, until: float = math.inf) -> bool:
        """Handle one message, or return False if none has come by the time `until`."""
        if not self._waiting:
            with trio.move_on_at(until):
                await self._wait_for_mail()
            if not self._waiting:
                return False
        await self._answer(self._take(), handler)
        return True

    async def answer_concurrently(self, handler: Handler[P]) -> None:
        """Handle each message in a task of its own, for ever. Those in hand count against the capacity."""
        async with trio.open_nursery() as nursery:
            while True:
                await self._wait_for_mail()
                nursery.start_soon(self._answer, self._take(), handler)

    async def _wait_for_mail(self) -> None:
        self.ready()
        while not self._waiting:
            await self._arrivals.park()

    def _take(self) -> _Letter:
        letter = self._waiting.popleft()
        self._in_hand.add(letter)
        return letter

    async def _answer(self, letter: _Letter, handler: Handler[P]) -> None:
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            if not letter.settled.is_set():  # Its sender has been told that it failed, so it must not happen now.
                with logs.working_for(letter.origin):
                    letter.settle(await handler(cast(P, letter.message)))
        except AgentEnvError as error:
            letter.settle(error=error)
        finally:
            self._in_hand.discard(letter)
            if not letter.settled.is_set():
                letter.settle(error=self._died())

    def _post(self, message: Message[Any, Any]) -> _Letter:
        if len(self) >= self._capacity:
            raise Busy(f"{self.name} already has {self._capacity} requests waiting; retry, or send fewer at once")
        letter = _Letter(message)
        self._waiting.append(letter)
        self._arrivals.unpark()
        return letter

    def _fail_all(self) -> None:
        for letter in (*self._in_hand, *self._waiting):
            letter.settle(error=self._died())
        self._waiting.clear()

    def _died(self) -> ActorDied:
        return ActorDied(f"{self.name} stopped before it answered; retry")


Actor = Callable[[Mailbox[P]], Awaitable[None]]


class Exit(msgspec.Struct, frozen=True):
    name: str
    failure: str | None  # None if it returned or was shut down.
    final: bool  # It will not be restarted.


class Address(Generic[P]):
    """The sending end."""

    def __init__(self, mailbox: Mailbox[P]) -> None:
        self._mailbox = mailbox
        self._monitors: list[Callable[[Exit], None]] = []
        self._finished = False

    def tell(self, message: Message[P, Any]) -> None:
        """Post a message without waiting. Raises Busy if the mailbox is full."""
        self._post(message)

    async def ask(self, message: Message[P, R], *, seconds: float = ASK_SECONDS) -> R:
        """Post a message and wait for its reply. Cancelling stops the wait, not the work."""
        letter = self._post(message)
        letter.is_awaited = True
        try:
            with trio.move_on_after(seconds):
                await letter.settled.wait()
        except trio.Cancelled:
            letter.is_awaited = False
            if letter.reply is not None:
                message.discard(cast(R, letter.reply))
            raise
        if not letter.settled.is_set():
            late = f"{self._mailbox.name} did not answer {type(message).__name__} within {seconds:g} s"
            letter.settle(error=Unavailable(late))
        if letter.error:
            raise letter.error
        return cast(R, letter.reply)

    def monitor(self, on_exit: Callable[[Exit], None]) -> None:
        """Have `on_exit` called each time the actor ends. It only reports: it must not block or raise."""
        self._monitors.append(on_exit)

    def _post(self, message: Message[Any, Any]) -> _Letter:
        if self._finished:
            raise self._mailbox._died()
        return self._mailbox._post(message)


class Restarts(msgspec.Struct, frozen=True):
    """A child may fail `most` times in `within_seconds`. The first restart is immediate, and later ones back off."""

    most: int = 10
    within_seconds: float = 10.0
    backoff_seconds: float = 0.005
    backoff_seconds_max: float = 1.0
    then: Literal["escalate", "abandon"] = "escalate"  # Whether one child's failing for good ends the supervisor.


class Listing(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    restarts: int
    mail: int
    children: list["Listing"] = []


class _Child:
    def __init__(self, name: str, actor: Actor[Any], capacity: int) -> None:
        self.name, self.actor = name, actor
        self.mailbox: Mailbox[Any] = Mailbox(name, capacity)
        self.address = Address(self.mailbox)
        self.restarts = 0
        self.failed_at: deque[float] = deque()
        self.scope = trio.CancelScope()
        self.killed = False
        self.task_ended: trio.Event | None = None  # None while it has no task.


class Supervisor:
    """Starts children in order, restarts those that fail, and stops them in reverse order. Itself an actor.

    With `rest_for_one`, the children after a failed one are stopped, and started again after it.
    """

    def __init__(
        self, strategy: Literal["one_for_one", "rest_for_one"] = "one_for_one", restarts: Restarts | None = None
    ) -> None:
        self._name = ""
        self._strategy = strategy
        self._restarts = restarts or Restarts()
        self._children: dict[str, _Child] = {}
        self._nursery: trio.Nursery | None = None
        self._changed = trio.Event()

    def child(self, name: str, actor: Actor[P], *, capacity: int = MAILBOX_MESSAGES_MAX) -> Address[P]:
        """The address of the child of that name, which is added if there is none."""
        if name not in self._children:
            self._children[name] = child = _Child(name, actor, capacity)
            if self._strategy == "rest_for_one":
                self._changed.set()
            elif self._nursery is not None:
                self._launch(self._nursery, child)
        return self._children[name].address

    def __contains__(self, name: str) -> bool:
        return name in self._children

    def tree(self) -> list[Listing]:
        return [
            Listing(name, child.restarts, len(child.mailbox), child.actor.tree() if _supervises(child.actor) else [])
            for name, child in self._children.items()
        ]

    def kill(self, path: str) -> None:
        """Make the descendant at `a/b/c` fail wherever it is waiting."""
        name, _, rest = path.partition("/")
        child = self._children.get(name)
        if child and rest and _supervises(child.actor):
            child.actor.kill(rest)
        elif child and not rest:
            child.killed = True
            child.scope.cancel()
            child.mailbox._fail_all()
        else:
            raise NotFound(f"there is no actor {path!r}")

    async def __call__(self, mailbox: Mailbox[None] | None = None) -> None:
        self._name = "" if mailbox is None else mailbox.name
        async with trio.open_nursery() as nursery:
            self._nursery = nursery
            try:
                while True:
                    await trio.lowlevel.checkpoint_if_cancelled()
                    self._changed = trio.Event()
                    if await self._start_missing(nursery):
                        if mailbox is not None:
                            mailbox.ready()
                        await self._changed.wait()
            finally:
                self._nursery = None
                with trio.CancelScope(shield=True):
                    await self._stop(self._children.values())

    async def _start_missing(self, nursery: trio.Nursery) -> bool:
        """Take a step towards all children running, and say whether they do."""
        if self._strategy == "one_for_one":  # Each keeps itself going from here on, and `child` launches new ones.
            for child in self._children.values():
                if child.task_ended is None:
                    self._launch(nursery, child)
            return True
        children = list(self._children.values())
        for index, child in enumerate(children):
            if child.task_ended is None:
                await self._stop(children[index + 1 :])
                self._launch(nursery, child)
                await child.mailbox._ready.wait()
                return False
        return True

    def _launch(self, nursery: trio.Nursery, child: _Child) -> None:
        child.task_ended, child.mailbox._ready = trio.Event(), trio.Event()
        # Shielded, so that only `_stop` ends children, in its order.
        child.scope, child.killed = trio.CancelScope(shield=True), False
        nursery.start_soon(self._keep, child, child.task_ended, name=child.name)

    async def _stop(self, children: Iterable[_Child]) -> None:
        for child in reversed(list(children)):
            if (ended := child.task_ended) is not None:
                child.killed = False
                child.scope.cancel()
                await ended.wait()

    async def _keep(self, child: _Child, task_ended: trio.Event) -> None:
        logs.start_afresh()
        try:
            while await self._live_once(child):
                child.scope, child.killed = trio.CancelScope(shield=True), False
        finally:
            child.task_ended = None
            child.mailbox.ready()
            task_ended.set()
            if self._strategy == "rest_for_one":
                self._changed.set()

    async def _live_once(self, child: _Child) -> bool:
        """Run a child until it ends, and say whether to run it again right here."""
        failure: Exception | None = None
        try:  # Around the scope, which takes the cancellation out of a group that has both it and a failure.
            with child.scope:
                if len(child.failed_at) > 1:
                    backoff = self._restarts.backoff_seconds * 2 ** len(child.failed_at)
                    await trio.sleep(min(backoff, self._restarts.backoff_seconds_max))
                await child.actor(child.mailbox)
        except Exception as error:
            failure = error
        if child.killed:
            failure = failure or ActorDied(f"{child.name} was killed")
        elif child.scope.cancel_called:
            self._report(child, failure, final=False)
            return False
        if failure is None and len(child.mailbox):
            return True
        if failure is None or not self._may_restart(child):
            escalate = failure is not None and self._restarts.then == "escalate"
            self._report(child, failure, final=not escalate)
            if escalate:
                child.failed_at.clear()
                raise ActorDied(f"{child.name} keeps failing") from failure
            return False
        child.restarts += 1
        self._report(child, failure, final=False)
        return self._strategy == "one_for_one" and self._nursery is not None

    def _may_restart(self, child: _Child) -> bool:
        now = trio.current_time()
        child.failed_at.append(now)
        while child.failed_at[0] < now - self._restarts.within_seconds:
            child.failed_at.popleft()
        return len(child.failed_at) <= self._restarts.most

    def _report(self, child: _Child, failure: Exception | None, *, final: bool) -> None:
        if failure:
            is_one_of_many = self._restarts.then == "abandon"  # Their names are ids, which must not become labels.
            metrics.ACTOR_RESTARTS.labels(self._name if is_one_of_many else child.name).inc()
            log.error("actor failed", actor=child.name, final=final, exc_info=failure)
        child.mailbox._fail_all()
        if final:
            child.address._finished = True
            del self._children[child.name]
        for on_exit in child.address._monitors:
            on_exit(Exit(child.name, repr(failure) if failure else None, final))


def _supervises(actor: object) -> TypeGuard[Supervisor]:
    return isinstance(actor, Supervisor)
