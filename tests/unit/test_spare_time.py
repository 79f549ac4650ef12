from types import SimpleNamespace

import pytest
import trio

from agentenv.actors import spare_time
from agentenv.guest import wire


@pytest.mark.parametrize(
    ("busy_seconds", "has_memory", "is_stopped", "expected"),
    [
        (5, True, False, [(wire.Prime(), 5)]),
        (spare_time.PRIMING_WAIT_SECONDS_MAX + 1, True, False, []),
        (0, False, False, []),
        (0, True, True, []),
    ],
)
async def test_a_running_vm_is_primed_once_a_core_is_free(
    autojump_clock, monkeypatch, busy_seconds, has_memory, is_stopped, expected
):
    told = []
    channel = SimpleNamespace(tell=lambda request: told.append((request, round(trio.current_time()))))
    monkeypatch.setattr(spare_time, "_runnable_threads", lambda: 10_000 if trio.current_time() < busy_seconds else 1)
    await spare_time.Primer(lambda: has_memory).prime(SimpleNamespace(channel=channel, is_stopped=is_stopped))
    assert told == expected
