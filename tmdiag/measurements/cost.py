"""Memory and time estimates for measuring a machine, excluding the machine itself."""

from tmdiag.base.arrays import CELLS_PER_BLOCK
from tmdiag.encoding.features import MAX_DESCRIBED_LITERALS
from tmdiag.evaluation.study import Study
from tmdiag.machine.cost import MachineDimensions
from tmdiag.measurements.automata import MAX_DIVERSITY_CLAUSES, MAX_WITHIN_CLASS_PAIRS
from tmdiag.measurements.clauses import MAX_LISTED_CLAUSES, MAX_LISTED_LITERALS
from tmdiag.measurements.explanations import count_max_explanations


def estimate_health_bytes(dims: MachineDimensions, n_rows: int) -> int:
    """Estimate the health line's peak bytes: the clause table, unpacked states and class sums."""
    n_clauses, n_weights = dims.n_banks * dims.n_clauses, dims.n_outputs * dims.n_clauses
    block_size = min(dims.n_automata, max(CELLS_PER_BLOCK, dims.geometry.n_literals))
    state_bytes = 3 * dims.n_automata + 24 * block_size
    return state_bytes + 100 * n_clauses + 24 * n_weights + 40 * n_rows * dims.n_outputs


def estimate_measurement_bytes(dims: MachineDimensions, n_rows: int) -> int:
    """Estimate the peak bytes of all groups, which add per-feature and per-class lists."""
    list_bytes = (3000 + 40 * dims.n_outputs) * dims.geometry.n_features
    list_bytes += 1000 * dims.geometry.n_bits + 100 * dims.n_outputs**2
    return estimate_health_bytes(dims, n_rows) + 50 * dims.n_banks * dims.n_clauses + list_bytes


def estimate_listing_bytes(dims: MachineDimensions, study: Study) -> int:
    """Estimate the bytes of the names and rule texts in a report, including temporary copies."""
    n_clauses, n_features = dims.n_banks * dims.n_clauses, dims.geometry.n_features
    n_requested = len(study.options.explain_rows)
    n_rows, n_rules = count_max_explanations(n_requested, dims.n_clauses, dims.n_outputs)
    n_rules += min(study.options.top_clauses, n_clauses)
    # A clause with a feature and its negation never fires, so a rule has about n_features at most.
    n_literals = n_rules * min(n_features, MAX_DESCRIBED_LITERALS)
    n_literals += min(MAX_LISTED_LITERALS, n_clauses * n_features)
    n_entries = n_rules + min(n_clauses, MAX_LISTED_CLAUSES) + 4 * dims.n_outputs
    n_characters = n_literals * (10 + max(block.max_name_length for block in study.spec.blocks))
    n_characters += n_entries * max(map(len, study.space.names))
    rule_bytes = 1500 * n_entries + 70 * n_rules * n_features + 8 * n_characters
    return study.spec.report_bytes + rule_bytes + 8 * n_rows * n_clauses


def estimate_health_seconds(dims: MachineDimensions) -> float:
    """Estimate the health line's nominal CPU seconds, which the diversity's pairs dominate."""
    n_clauses, n_weights = dims.n_banks * dims.n_clauses, dims.n_outputs * dims.n_clauses
    class_pairs = dims.n_outputs * min(dims.n_clauses / 2, MAX_DIVERSITY_CLAUSES) ** 2
    n_pairs = min(n_clauses / 2, MAX_DIVERSITY_CLAUSES) ** 2
    n_pairs += min(class_pairs, MAX_WITHIN_CLASS_PAIRS)
    diversity_ns = n_pairs * (2 + dims.geometry.n_words / 2) + 3e4 * dims.n_outputs
    return 1e-9 * (5e5 + 10 * dims.n_automata + 200 * n_clauses + 100 * n_weights + diversity_ns)
