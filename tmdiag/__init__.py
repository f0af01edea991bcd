"""Diagnostics for Tsetlin Machines: is the machine learning badly, or is the data bad?"""

from tmdiag.api import diagnose, inspect, tune
from tmdiag.base.errors import InputError, TmdiagError
from tmdiag.data.features import FeatureSpec, draft_tm_spec, tm_pattern_spec
from tmdiag.data.options import Options, Thresholds
from tmdiag.kit.reading import (
    accuracy_diagnostics,
    block_length_contributions,
    clause_balance_by_class,
    clause_coverage,
    clause_diversity,
    clause_info,
    clause_shape_diagnostics,
    clause_summary,
    commitment,
    constant_inputs,
    data_checks,
    feature_contributions,
    necessary_literals,
    per_input_confidence,
    settledness,
    top_clauses,
    vote_disagreement,
)
from tmdiag.kit.retraining import (
    ablate_baseline,
    ablate_drop_all_blocks,
    ablate_scramble_feature,
    automata_diagnostics,
    automata_verdict,
    churn_trace,
    format_automata_report,
    health_line,
    learning_curve,
    shuffled_label_control,
)
from tmdiag.kit.samples import make_sample
from tmdiag.machine.classic import ClassicTM, machine_from_teams
from tmdiag.machine.files import load_machine, save_machine
from tmdiag.machine.fuzzy import FuzzyTM
from tmdiag.machine.importing import import_machine
from tmdiag.machine.weighted import BaseTM, BinaryTM, MultiClassTM, MultiOutputTM, RegressionTM
from tmdiag.measurements.commitment import (
    ranked_input_confidence,
    settledness_trend,
    state_histogram,
)
from tmdiag.measurements.diversity import jaccard
from tmdiag.measurements.inputs import dead_inputs, never_used_inputs, ranked_inputs
from tmdiag.measurements.shape import clause_shape_verdict, length_stats, percentile, shape_line
from tmdiag.render import notebook as _  # noqa: F401
from tmdiag.render.text import format_report
from tmdiag.render.text_groups import format_clause_shape_report, histogram_text
from tmdiag.reports.comparison import compare
from tmdiag.reports.report import Report
from tmdiag.tuning.model import TunedModel, load_model

__all__ = [
    "BaseTM",
    "BinaryTM",
    "ClassicTM",
    "FeatureSpec",
    "FuzzyTM",
    "InputError",
    "MultiClassTM",
    "MultiOutputTM",
    "Options",
    "RegressionTM",
    "Report",
    "Thresholds",
    "TmdiagError",
    "TunedModel",
    "ablate_baseline",
    "ablate_drop_all_blocks",
    "ablate_scramble_feature",
    "accuracy_diagnostics",
    "automata_diagnostics",
    "automata_verdict",
    "block_length_contributions",
    "churn_trace",
    "clause_balance_by_class",
    "clause_coverage",
    "clause_diversity",
    "clause_info",
    "clause_shape_diagnostics",
    "clause_shape_verdict",
    "clause_summary",
    "commitment",
    "compare",
    "constant_inputs",
    "data_checks",
    "dead_inputs",
    "diagnose",
    "draft_tm_spec",
    "feature_contributions",
    "format_automata_report",
    "format_clause_shape_report",
    "format_report",
    "health_line",
    "histogram_text",
    "import_machine",
    "inspect",
    "jaccard",
    "learning_curve",
    "length_stats",
    "load_machine",
    "load_model",
    "machine_from_teams",
    "make_sample",
    "necessary_literals",
    "never_used_inputs",
    "per_input_confidence",
    "percentile",
    "ranked_input_confidence",
    "ranked_inputs",
    "save_machine",
    "settledness",
    "settledness_trend",
    "shape_line",
    "shuffled_label_control",
    "state_histogram",
    "tm_pattern_spec",
    "top_clauses",
    "tune",
    "vote_disagreement",
]
