"""The main job's medians beside those of its references."""

import matplotlib
from matplotlib.figure import Figure

FLOOR = "bare method"
COLOURS = {"AgentENV": "#1565c0", "gVisor": "#ef6c00", "stock QEMU": "#6d6d6d", FLOOR: "#2e7d32"}


def draw(medians, machine, target):
    """`medians` is by case, and then by system."""
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    axes = figure.subplots()
    for column, (system, colour) in enumerate(COLOURS.items()):
        points = [(each[system], row) for row, each in enumerate(medians.values()) if system in each]
        marker, label = ("|", f"{FLOOR} (the floor)") if system == FLOOR else ("o", system)
        axes.scatter(*zip(*points, strict=True), 90, colour, marker, label=label, zorder=4 - column)
    axes.set_yticks(range(len(medians)), medians)
    axes.invert_yaxis()
    axes.set(xscale="log", xlabel="median in milliseconds; left is faster")
    axes.xaxis.set_major_formatter("{x:g}")
    figure.suptitle(machine.replace("`", ""), fontsize="small")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=len(COLOURS), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "agentenv"}):
        figure.savefig(target, metadata={"Date": None, "Creator": None} if target.suffix == ".svg" else None)
