"""Bounds that a suite checks. Each function gives a row for the `targets` of its result."""

import operator
from functools import partial

PEER = "peer"
_HOLDS = {"≤": operator.le, "<": operator.lt, "≥": operator.ge}


def _target(sign, case, ours, bound, rule, kind="must"):
    figures = {"ours": round(ours, 2), "sign": sign, "bound": round(bound, 2)}
    return {"case": case, "kind": kind, **figures, "rule": rule, "met": bool(_HOLDS[sign](ours, bound))}


at_most, under, at_least = (partial(_target, sign) for sign in _HOLDS)


def beside(peer, case, ours, theirs, holds=at_most):
    """No promise, but a case that we lose if it is not met."""
    return holds(case, ours, theirs, peer, PEER)
