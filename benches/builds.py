"""Time template builds through the stock client, whose polling every 0.2 s is part of each figure."""

import tempfile
from pathlib import Path

from benches.targets import at_most, under
from benches.timing import Samples
from tests.building import executed, on_base, write_tree
from tests.running_server import running_server

UNCHANGED_MS_MAX = 1000
FILES = 200
STEPS = 8


def template(context, first, last):
    built = on_base(context).run_cmd(f"echo ran first {first}").copy("app", "app").set_workdir("app")
    for number in range(STEPS):
        built = built.run_cmd(f"echo ran {number}; head -c 1M /dev/urandom > made-{number}")
    return built.run_cmd(f"echo ran last {last}")


def measure(rounds):
    samples, reruns = Samples(), {"unchanged": 0, "last step changed": 0}
    with running_server() as server, tempfile.TemporaryDirectory() as directory:
        server.wait_for_pools()
        context = Path(directory)
        write_tree(context, {f"app/{number}.py": "pass\n" * 1000 for number in range(FILES)})
        for number in range(rounds):
            with samples.timing(f"build of {STEPS + 4} steps, none cached"):
                assert len(executed(template(context, number, "a"), "bench")) == STEPS + 2
            for case in reruns:
                with samples.timing(f"rebuild, {case}"):
                    ran = executed(template(context, number, "a" if case == "unchanged" else "b"), "bench")
                reruns[case] = max(reruns[case], len(ran))
            assert ran[-1] == "last b"
    times = samples.summary()
    targets = [
        under("rebuild, unchanged, ms", times["rebuild, unchanged"]["median"], UNCHANGED_MS_MAX, "1 s"),
        at_most("rebuild, unchanged: steps rerun", reruns["unchanged"], 0, "none"),
        at_most("rebuild, last step changed: steps rerun", reruns["last step changed"], 1, "only that one"),
    ]
    return {"times": times, "targets": targets}
