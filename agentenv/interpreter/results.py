"""From what IPython says of an object, by media type, to a result as E2B's clients read it."""

import base64
import datetime
import json
import math
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from agentenv.interpreter import charts, events

VALUES_MAX = 200_000  # In a result's `data`, `json` or `chart`. With more, the result comes without that field.

_DATA, _CHART = "application/vnd.agentenv.data", "application/vnd.agentenv.chart"
_FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    _DATA: "data",
    _CHART: "chart",
}


def with_structure(value: object, bundle: dict[str, Any]) -> dict[str, Any]:
    """Add the forms that a program can read."""
    with suppress(Exception):  # They are a bonus: an odd object still has its text or its picture.
        if isinstance(value, pd.DataFrame) and value.size <= VALUES_MAX:
            return bundle | {_DATA: {name: column.tolist() for name, column in value.items()}}
        if isinstance(value, Figure):
            return bundle | {_CHART: _bounded(charts.describe(value))}
        if isinstance(value, dict | list):
            return {"application/json": _bounded(value)} | bundle
        if type(value) is str:
            return bundle | {"text/plain": value}
    return bundle


def event(bundle: dict[str, Any], *, is_main: bool) -> bytes:
    fields = {_FIELDS[kind]: value for kind, value in bundle.items() if kind in _FIELDS}
    if extra := {kind: value for kind, value in bundle.items() if kind not in _FIELDS}:
        fields["extra"] = extra
    return events.encode("result", is_main_result=is_main, **_Plain(math.inf).of(fields))


def _bounded(value: object) -> Any:
    return _Plain(VALUES_MAX).of(value)


class _Plain:
    """Makes a value fit for strict JSON, which JavaScript's client needs."""

    def __init__(self, values_max: float) -> None:
        self._room = values_max

    def of(self, value: object) -> Any:
        if isinstance(value, dict):
            return {self._key(key): self.of(each) for key, each in value.items()}
        if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
            return [self.of(each) for each in value]
        self._room -= 1
        if self._room < 0:
            raise OverflowError
        if isinstance(value, np.number | np.bool_):
            value = value.item()
        if value is None or isinstance(value, str | int):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else None
        if value is pd.NaT or value is pd.NA:
            return None
        if isinstance(value, bytes):
            return base64.b64encode(value).decode()
        return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)

    @staticmethod
    def _key(key: object) -> str:
        return json.dumps(key) if key is None or isinstance(key, bool) else str(key)
