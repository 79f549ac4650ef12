from structlog.testing import capture_logs

from agentenv.actors.rounds import Rounds
from agentenv.errors import Unavailable


async def test_a_failure_is_logged_only_when_it_is_new():
    async def job():
        if cause := next(causes):
            raise Unavailable(cause)

    causes, rounds = iter(["a", "a", "b", "", "b"]), Rounds(job, "it failed")
    with capture_logs() as logged:
        assert [await rounds.try_one() for _ in range(5)] == [False, False, False, True, False]
    assert [each["error"] for each in logged] == ["a", "b", "b"]
