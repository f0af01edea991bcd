"""The example requests of `/docs`. Their label is `near and not moving`."""

from typing import Any

_ROWS = [f"{number * 37 % 64:06b}" for number in range(64)]
_SAMPLES = {
    "bits": _ROWS,
    "labels": [int(row.startswith("10")) for row in _ROWS],
    "independent": True,
}
_SPEC = {
    "blocks": [
        {"name": "target", "count": 2, "bitNames": ["near", "moving"]},
        {"name": "noise", "count": 4},
    ]
}


def _build_team(*clauses: set[int]) -> list[int]:
    """Return states that include each clause's literals. Literal 6 + k negates bit k."""
    return [40 if literal in clause else -40 for clause in clauses for literal in range(12)]


_HIT, _FAR, _MOVING = {0, 7}, {6}, {1}
_TEAMS = [_build_team(_FAR, _MOVING, _HIT, _HIT), _build_team(_HIT, _HIT, _FAR, _MOVING)]

EXAMPLE_REQUESTS: dict[str, dict[str, Any]] = {
    "diagnose": {
        "samples": _SAMPLES,
        "spec": _SPEC,
        "machine": {"nClauses": 10, "nStates": 64, "s": 3.0},
    },
    "tune": {"samples": _SAMPLES, "spec": _SPEC, "options": {"effort": "quick"}},
    "inspect": {
        "samples": _SAMPLES,
        "spec": _SPEC,
        "machine": {"nClauses": 4, "nStates": 64, "s": 3.0, "teams": _TEAMS},
    },
}


def _build_report(n_clauses: int, score: float) -> dict[str, Any]:
    """Return a minimal report that can be compared."""
    scores = {"baselineAccuracy": 0.5, "machineAccuracy": score, "bestAccuracy": 0.95}
    budget = {"learned": 2 * score - 1, "lostByModel": 1.9 - 2 * score, "leftByData": 0.1}
    estimates = scores | {name: budget[name] for name in ("lostByModel", "leftByData")}
    diagnosis = {
        "cause": "healthy" if score > 0.9 else "model",
        "summary": "",
        "budget": {name: round(share, 2) for name, share in budget.items()},
        "intervals": {k: [round(v - 0.02, 2), round(v + 0.02, 2)] for k, v in estimates.items()},
    }
    machine = {"machine": {"nClauses": n_clauses}, "options": {}, "classes": ["miss", "hit"]}
    lines = {"healthLine": "", "shapeLine": ""}
    return {"diagnosis": diagnosis | scores, "subject": {"source": "trained"} | machine} | lines


EXAMPLE_REPORT_PAIR = {"before": _build_report(2, 0.7), "after": _build_report(40, 0.93)}
