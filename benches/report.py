"""Results as Markdown.

A suite's result may have `tables` (by caption, each a heading and rows), `times` (a summary of `Samples`), `figures`
(by name), `targets`, and `failures` (what it could not measure, and why).
"""

import traceback
from contextlib import contextmanager

from benches.targets import PEER


def number(value):
    """Three digits, but all of those before the point."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(heading, *rows):
    cells = [[each if isinstance(each, str) else number(each) for each in row] for row in (heading, *rows)]
    lines = [f"| {' | '.join(row)} |" for row in cells]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])


def section(suite, result):
    blocks = [f"## `{suite}` ({result['seconds']} s)"]
    for caption, rows in result.get("tables", {}).items():
        blocks += [caption, table(*rows)]
    if times := result.get("times"):
        rows = ([case, *each.values()] for case, each in times.items())
        blocks.append(table(["Case", "Median, ms", "p95, ms", "Rounds"], *rows))
    if figures := result.get("figures"):
        blocks.append(table(["Figure", "Value"], *figures.items()))
    if targets := [each for each in result.get("targets", ()) if each["kind"] != PEER]:
        rows = ([*_compared(each), each["kind"], "yes" if each["met"] else "**no**"] for each in targets)
        blocks.append(table(["Case", "Ours", "Bound", "Rule", "Kind", "Met"], *rows))
    blocks += [f"**Failed:** {each}" for each in result.get("failures", ())]
    return "\n\n".join(blocks)


def shortfalls(results):
    rows = []
    for suite, result in results.items():
        for each in result.get("targets", ()):
            if not each["met"]:
                what = "lost" if each["kind"] == PEER else f"missed ({each['kind']})"
                rows.append([what, f"`{suite}`", *_compared(each)])
        rows += [["failed", f"`{suite}`", each, "", "", ""] for each in result.get("failures", ())]
    rows.sort(key=lambda row: row[0])
    listed = table(["What", "Suite", "Case", "Ours", "Bound", "Rule or peer"], *rows) if rows else "None."
    return f"## Missed targets, and cases that we lose\n\n{listed}"


def failure(error):
    """In one line, for a table's cell."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return " ".join(f"{type(error).__name__}: {error}".replace("|", " ").split())[:200]


@contextmanager
def noting(failures, what):
    """For a part of a suite whose failure need not lose the rest."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        failures.append(f"{what}: {failure(error)}")


def _compared(target):
    return target["case"], target["ours"], f"{target['sign']} {number(target['bound'])}", target["rule"]
