"""Small data sets with a known rule, and helpers that diagnose them at low effort."""

import numpy as np

import tmdiag

GOOD_MACHINE = {"nClauses": 40, "T": 8, "s": 3.0}


def make_xor(n_rows=1200, n_bits=20, noise=0.0, seed=0):
    """Return random bits, and labels bit 0 XOR bit 1 that are flipped with probability `noise`."""
    rng = np.random.RandomState(seed)
    bits = rng.randint(2, size=(n_rows, n_bits), dtype=np.uint8)
    return bits, bits[:, 0] ^ bits[:, 1] ^ (rng.rand(n_rows) < noise)


def run_diagnosis(bits, labels, machine=GOOD_MACHINE, /, **keywords):
    return tmdiag.diagnose(
        bits, labels, machine, **{"groups": ["diagnosis"], "effort": "quick"} | keywords
    )


def find_finding(report, id):
    """Return the report's finding `id`, and assert that it occurs exactly once."""
    matches = [finding for finding in report.findings if finding.id == id]
    assert len(matches) == 1, list_finding_ids(report)
    return matches[0]


def list_finding_ids(report):
    return [finding.id for finding in report.findings]


def list_warning_ids(report):
    """Return the ids of the findings that are warnings or critical."""
    return {finding.id for finding in report.findings if finding.severity != "info"}
