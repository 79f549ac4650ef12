"""The main job's medians beside those of its references."""

import matplotlib
from matplotlib.figure import Figure

from benches.main_job import FORK

SYSTEMS = {"AgentENV": "#1565c0", "gvisor": "#ef6c00", "stock": "#6d6d6d", "bare": "#2e7d32"}
NAMES = {"gvisor": "gVisor", "stock": "stock QEMU", "bare": "bare method (the floor)"}
# Our case, and what each reference calls the nearest that it has.
CASES = {
    "create until result, warm pool": ("create until result", "restore until result", "later command"),
    "create until result, nothing pooled": ("create until result", "restore until result", "restore until result"),
    "durable pause": ("durable pause",) * 3,
    "resume until result, still frozen": ("resume until result", "restore until result", "later command"),
    "resume until result, from disk": ("resume until result", "restore until result", "restore until result"),
    f"{FORK} until all run": (f"{FORK} until all run",) * 3,
    "later command": ("later command",) * 3,
}


def draw(results, target):
    times, figure = results["main"]["times"], Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    for column, (system, colour) in enumerate(SYSTEMS.items()):
        keys = [f"{system}: {theirs[column - 1]}" if column else ours for ours, theirs in CASES.items()]
        points = [(times[key]["median"], row) for row, key in enumerate(keys) if key in times]
        marker = "|" if system == "bare" else "o"
        axes.scatter(*zip(*points, strict=True), 90, colour, marker, label=NAMES.get(system, system), zorder=4 - column)
    axes.set_yticks(range(len(CASES)), CASES)
    axes.invert_yaxis()
    axes.set(xscale="log", xlabel="median in milliseconds; left is faster")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_title(f"{results['host']}; accelerator: {results['main']['accelerator']}", fontsize="small")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=len(SYSTEMS), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "agentenv"}):
        figure.savefig(target, metadata={"Date": None, "Creator": None} if target.suffix == ".svg" else None)
