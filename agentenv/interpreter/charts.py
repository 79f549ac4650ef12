"""What a matplotlib figure shows, in the shape of the clients' `Chart` classes."""

import re
from itertools import takewhile
from typing import Any

from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.category import StrCategoryConverter
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.figure import Figure
from matplotlib.patches import Wedge

POINTS_MAX = 50_000  # A chart with more is of the type `unknown`.

Chart = dict[str, Any]

_UNIT = re.compile(r"\s\((.+)\)|\[(.+)\]")  # As in "Time (s)".


def describe(figure: Figure) -> Chart:
    charts = [_chart(axes) for axes in figure.axes]
    if len(charts) == 1:
        return charts[0]
    return {"type": "superchart", "title": figure.get_suptitle() or None, "elements": charts}


def _chart(axes: Axes) -> Chart:
    found = _pie(axes) or _boxes(axes) or _bars(axes) or _points(axes) or {"type": "unknown", "elements": []}
    return {"title": axes.get_title() or None} | found


def _pie(axes: Axes) -> Chart | None:
    elements = [
        {"label": each.get_label(), "angle": abs(each.theta2 - each.theta1), "radius": each.r}
        for each in axes.patches
        if isinstance(each, Wedge)
    ]
    return {"type": "pie", "elements": elements} if elements else None


def _bars(axes: Axes) -> Chart | None:
    groups = [each for each in axes.containers if isinstance(each, BarContainer)]
    if not groups:
        return None
    # Clients take x for the categories, whichever way the bars lie.
    lying = groups[0].orientation == "horizontal"
    categories, values = (axes.yaxis, axes.xaxis) if lying else (axes.xaxis, axes.yaxis)
    ticks = dict(zip(categories.get_ticklocs(), _tick_labels(categories), strict=True))
    elements = []
    for index, group in enumerate(groups):
        for bar, value in zip(group, group.datavalues, strict=True):
            middle = bar.get_center()[int(lying)]
            label = _nearest(ticks, middle) if len(ticks) == len(group) else str(_value(categories, middle))
            elements.append({"label": label, "group": _name(group, "Group", index), "value": value})
    return {"type": "bar", "elements": elements} | _title("x", categories) | _title("y", values)


def _boxes(axes: Axes) -> Chart | None:
    """matplotlib keeps no record of a box plot, so it is known by the lines that it is drawn with."""
    lines = list(axes.lines)
    for categories, values, order in ((axes.xaxis, axes.yaxis, 1), (axes.yaxis, axes.xaxis, -1)):
        points = [line.get_xydata()[:, ::order] for line in lines]  # Position, then value.
        elements = []
        for index in range(len(lines) - 4):
            if _is_box(*points[index : index + 5]):
                low, high, _, _, median = points[index : index + 5]
                marks = list(takewhile(lambda line: line.get_linestyle() == "None", lines[index + 5 :]))
                ticks = dict(zip(categories.get_ticklocs(), _tick_labels(categories), strict=True))
                elements.append({
                    "label": _nearest(ticks, low[0, 0]) if ticks else "",
                    "min": low[1, 1], "first_quartile": low[0, 1], "median": median[0, 1],
                    "third_quartile": high[0, 1], "max": high[1, 1],
                    "outliers": points[index + 4 + len(marks)][:, 1] if marks else [],
                })  # fmt: skip
        if elements:
            return {"type": "box_and_whisker", "elements": elements} | _title("x", categories) | _title("y", values)
    return None


def _is_box(*lines: Any) -> bool:
    """Two whiskers at one position, a cap at the end of each, and a median."""
    if any(len(line) != 2 for line in lines):
        return False
    low, high, low_cap, high_cap, median = lines
    levels = ({*low[:, 0], *high[:, 0]}, {low[1, 1], *low_cap[:, 1]}, {high[1, 1], *high_cap[:, 1]}, {*median[:, 1]})
    return all(len(level) == 1 for level in levels)


def _nearest(ticks: dict[float, str], position: float) -> str:
    return ticks[min(ticks, key=lambda tick: abs(tick - position))]


def _points(axes: Axes) -> Chart | None:
    lines = [(each, each.get_xydata()) for each in axes.lines if each.get_transform() == axes.transData]
    dots = [(each, each.get_offsets()) for each in axes.collections if isinstance(each, PathCollection)]
    series = [(artist, points) for artist, points in (dots or lines) if len(points)]
    if not 0 < sum(len(points) for _, points in series) <= POINTS_MAX:
        return None
    elements = [
        {
            "label": _name(artist, "Group" if dots else "Line", index),
            "points": list(zip(_values(axes.xaxis, points[:, 0]), _values(axes.yaxis, points[:, 1]), strict=True)),
        }
        for index, (artist, points) in enumerate(series)
    ]
    return (
        {"type": "scatter" if dots else "line", "elements": elements} | _axis("x", axes.xaxis) | _axis("y", axes.yaxis)
    )


def _name(artist: Any, kind: str, index: int) -> str:
    label: str = artist.get_label() or "_"
    return f"{kind} {index}" if label.startswith("_") else label


def _title(name: str, axis: Axis) -> Chart:
    label = axis.get_label_text()
    unit = _UNIT.search(label)
    return {f"{name}_label": label or None, f"{name}_unit": unit and (unit[1] or unit[2])}


def _axis(name: str, axis: Axis) -> Chart:
    return _title(name, axis) | {
        f"{name}_scale": _scale(axis),
        f"{name}_ticks": _values(axis, axis.get_ticklocs()),
        f"{name}_tick_labels": _tick_labels(axis),
    }


def _tick_labels(axis: Axis) -> list[str]:
    return [label.get_text() for label in axis.get_ticklabels()]


def _scale(axis: Axis) -> str:
    if isinstance(axis.get_major_locator(), dates.DateLocator):
        return "datetime"
    return "categorical" if isinstance(axis.get_converter(), StrCategoryConverter) else str(axis.get_scale())


def _values(axis: Axis, positions: Any) -> list[Any]:
    return list(dates.num2date(positions) if _scale(axis) == "datetime" else map(float, positions))


def _value(axis: Axis, position: float) -> object:
    return dates.num2date(position).isoformat() if _scale(axis) == "datetime" else f"{position:g}"
