"""What each sandbox and snapshot must hold.

A request that gets no answer may or may not have happened, so the model keeps every possibility. A request widens
them before it is sent, and its answer, or a later look, narrows them.
"""

from dataclasses import dataclass, field

from tests.chaos.witness import SLOTS

EMPTY = (0,) * SLOTS


class Violation(AssertionError):
    """The server has broken a promise."""


def require(condition, message):
    if not condition:
        raise Violation(message)


@dataclass(eq=False)
class Box:
    """A sandbox."""

    id: str
    contents: set[tuple[int, ...]]  # Of the witness's slots.
    states: set[str] = field(default_factory=lambda: {"running"})  # Or "paused", or the reason for which it has ended.
    is_due: bool = False  # Its deadline has been set to now.
    checkpoint: tuple[int, set[tuple[int, ...]]] | None = None  # Its latest, and what that holds.
    handle: object = None  # The SDK's.

    def endanger(self, reason):
        """A fault excuses the end of a running sandbox, and never that of a paused one."""
        if "running" in self.states:
            self.states.add(reason)

    def observe_state(self, state, detail=""):
        require(state in self.states, f"sandbox {self.id} is {state}, but must be one of {self.states}: {detail}")
        self.states = {state}

    def begin_write(self, number, first, count):
        self.contents |= {_written(each, number, first, count) for each in self.contents}

    def observe_write(self, before, report, number, first, count):
        found = tuple(report["slots"])
        require(found in before, f"sandbox {self.id} holds {found}, but must hold one of {before}")
        require(not report["differs"], f"the disk and the memory of sandbox {self.id} differ: {report['differs']}")
        require(report["ballast"], f"sandbox {self.id} has lost pages of its ballast")
        self.contents = {_written(found, number, first, count)}


@dataclass(eq=False)
class Saved:
    """A snapshot."""

    name: str
    contents: set[tuple[int, ...]]
    exists: set[bool]
    opened: bool = False
    has_survived_power_loss: bool = False

    def observe(self, exists):
        require(exists in self.exists, f"snapshot {self.name} {'is back' if exists else 'is gone'}")
        self.exists = {exists}


def _written(content, number, first, count):
    return (*content[:first], *(number,) * count, *content[first + count :])
