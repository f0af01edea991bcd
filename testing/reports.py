"""Small reports of every kind, and builders for reports with a given diagnosis."""

from functools import cache

import numpy as np
import pandas

import tmdiag
from tmdiag.reports.schemas import Diagnosis, Finding

HOSTILE_TEXT = (
    "</style><script>alert(1)</script><img src=//x.invalid>\"'|*[a](b) @me {{1}}\x1b\u202e"
)
MEASURING = ["data", "clauses", "features", "accuracy", "curve", "ablation", "automata", "shape"]
QUICK = {"epochs": 3, "effort": "quick", "curvePoints": 3, "groups": MEASURING}

_BITS = np.random.default_rng(0).integers(0, 2, (200, 6))
_HITS = _BITS[:, 0] & _BITS[:, 1]


def _diagnose(labels, bits=_BITS, options=QUICK, spec=None, **machine):
    machine = {"nClauses": 6} | machine
    return tmdiag.diagnose(bits, labels, machine, options=options, spec=spec, independent=True)


def _build_hostile_report():
    names = [f"{HOSTILE_TEXT}{k}" + "w" * 150 * (k == 1) for k in range(6)]
    blocks = [
        {"name": f"{HOSTILE_TEXT}{k}", "count": 3, "bitNames": names[3 * k : 3 * k + 3]}
        for k in (0, 1)
    ]
    labels = [HOSTILE_TEXT if hit else "miss" for hit in _HITS]
    return _diagnose(labels, options=QUICK | {"explainRows": [0]}, spec={"blocks": blocks})


def _build_convolutional_report():
    images = np.random.default_rng(1).integers(0, 2, (120, 16))
    labels = images[:, 5] & images[:, 6]
    return _diagnose(labels, images, kind="weighted", dim=[4, 4], patchDim=[2, 2])


def _build_inspection_report():
    machine = tmdiag.ClassicTM(6, 2, 6, 64, 3.0, seed=0)
    machine.fit(_BITS, _HITS, epochs=3)
    return tmdiag.inspect(machine, _BITS, _HITS)


def _build_wide_table_report():
    """Diagnose a table that has more columns than the HTML page lists, with the label last."""
    bits = np.random.default_rng(2).integers(0, 2, (30, 251))
    table = pandas.DataFrame(bits, columns=[*(f"<b>{k}" for k in range(250)), "the label"])
    return tmdiag.diagnose(table, machine={"nClauses": 2}, epochs=1, groups=["data", "shape"])


REPORT_BUILDERS = {
    "classic": lambda: _diagnose(
        _HITS, options=QUICK | {"sSweep": [1, 3, 8], "inertiaSweep": [16]}
    ),
    "weighted": lambda: _diagnose(_HITS + _BITS[:, 2], kind="weighted"),
    "binary": lambda: _diagnose(_HITS, kind="weighted", task="binary"),
    "convolutional": _build_convolutional_report,
    "multi-label": lambda: _diagnose(_BITS[:, :3], kind="weighted", task="multilabel"),
    "regression": lambda: _diagnose(_BITS @ np.arange(6.0), kind="weighted", task="regression"),
    "many classes": lambda: _diagnose(_BITS[:, :4] @ [1, 2, 4, 8]),
    "five classes": lambda: _diagnose([f"class_{k + 1}" for k in _BITS[:, :4].sum(axis=1)]),
    "hostile names": _build_hostile_report,
    "one row": lambda: _diagnose(_HITS[:1], _BITS[:1], options={"sSweep": [2]}),
    "no groups": lambda: _diagnose(_HITS, options={"groups": []}),
    "inspection": _build_inspection_report,
    "wide table": _build_wide_table_report,
    "untrained, without samples": lambda: tmdiag.inspect({"nBits": 2, "teams": [[0] * 8] * 2}),
}


@cache
def build_report(kind):
    return REPORT_BUILDERS[kind]()


def make_finding(id, severity="warning", text="Some bits never change."):
    return Finding(id=id, severity=severity, message=text, meaning=text, remedy=text)


def make_diagnosed_report(
    cause="healthy", findings=(), machine=0.9, best=0.95, reach=0.02, spread=0.0, **fields
):
    """Return the classic report with this diagnosis, a baseline of 0.5, and ± `reach` intervals."""
    budget = {"learned": 2 * machine - 1, "lostByModel": 2 * (best - machine)}
    budget["leftByData"] = 2 * (1 - best)
    scores = {"baselineAccuracy": 0.5, "machineAccuracy": machine, "bestAccuracy": best}
    intervals = {name: (value - reach, value + reach) for name, value in scores.items()}
    for name in ("lostByModel", "leftByData"):
        intervals[name] = budget[name] - 2 * reach, budget[name] + 2 * reach
    defaults = {"summary": f"It is {cause}.", "machineBasis": "retrained"} | scores | fields
    diagnosis = Diagnosis(cause=cause, budget=budget, intervals=intervals, **defaults)
    report = build_report("classic")
    ablation = report.ablation.model_copy(update={"seed_spread": spread})
    changes = {"diagnosis": diagnosis, "findings": list(findings), "ablation": ablation}
    return report.model_copy(update=changes)


def make_fix(text="Raise s to 6."):
    effect = {"accuracyLostWithout": 0.2, "accuracyGainedAlone": 0.2, "matters": True}
    return {
        "machine": {"nClauses": 40, "s": 6.0},
        "options": {"epochs": 15},
        "accuracy": 0.94,
        "interval": (0.92, 0.96),
        "reachesReference": True,
        "changes": [{"setting": "s", "old": 3.0, "new": 6.0} | effect],
        "summary": text,
    }
