"""What the host has open in the guest."""

from typing import TypeVar

from agentenv.guest import wire
from agentenv.guest.failures import Refused, Reply

HANDLES_MAX = 8192


class Handle:
    """A request that a kind of handle does not serve is refused."""

    def read(self, size: int, reply: Reply) -> None:
        raise Refused("invalid_argument", "this handle cannot be read")

    def write(self, data: bytes, reply: Reply) -> None:
        raise Refused("invalid_argument", "this handle cannot be written")

    def close(self) -> None:
        """Answer what still waits, and let go of everything."""
        raise NotImplementedError

    def outlive_session(self) -> bool:
        """The host that opened it is gone. Return whether to stay open."""
        return False


H = TypeVar("H", bound=Handle)


class Handles:
    def __init__(self) -> None:
        self._open: dict[wire.Handle, Handle] = {}

    def __len__(self) -> int:
        return len(self._open)

    def check_free(self, number: wire.Handle) -> None:
        """Comes before the thing is made, so that a refusal has no effect."""
        if number in self._open:
            raise Refused("already_exists", f"handle {number} is already open")
        if len(self._open) >= HANDLES_MAX:
            raise Refused("resource_exhausted", f"the sandbox already has {HANDLES_MAX} streams and watchers open")

    def add(self, number: wire.Handle, handle: Handle) -> None:
        self._open[number] = handle

    def get(self, number: wire.Handle, kind: type[H]) -> H:
        handle = self._open.get(number)
        if not isinstance(handle, kind):
            raise Refused("not_found", f"no {kind.__name__.lower()} {number} is open")
        return handle

    def pop(self, number: wire.Handle) -> Handle | None:
        return self._open.pop(number, None)

    def end_session(self) -> None:
        for number, handle in list(self._open.items()):
            if not handle.outlive_session():
                self._open.pop(number).close()
