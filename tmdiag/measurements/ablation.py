"""Group 6: drop-column and permutation importance of the inputs, measured by retraining."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tmdiag.base.arrays import Floats, Labels, Scores, find_top_indices
from tmdiag.base.schema import JsonModel
from tmdiag.evaluation import trials
from tmdiag.evaluation.statistics import Z_SIGNIFICANT, ScoreTable
from tmdiag.evaluation.study import Study
from tmdiag.evaluation.task_runner import Deferred, TaskRunner

_NamedBits = tuple[str, Sequence[int]]

_BUDGET_SECONDS = 0.6
_N_SEEDS = 3  # runs with all inputs
_RERUN_BELOW = 3  # a significant delta under this multiple of its noise is run with another seed
_MAX_BLOCKS, _MAX_BITS = 64, 24
_N_TOP_GROUPS, _N_RANGES, _N_SCRAMBLED_BITS = 12, 8, 4


class AblationResult(JsonModel):
    """The machine retrained without some bits."""

    name: str
    """Name of the block, bit or range."""
    first_bit: int
    """Index of its first bit."""
    n_bits: int
    """Number of bits."""
    acc: float
    """Held-out score without these bits."""
    delta: float
    """`acc` minus `baselineAcc`. A negative value means that the bits improve the score."""
    noise: float
    """Three standard errors of `delta`, from the sampling of rows and seeds."""
    is_real: bool
    """Whether the magnitude of `delta` exceeds `noise`."""


class Ablation(JsonModel):
    """The importance of the inputs."""

    baseline_acc: float
    """Held-out score with all inputs, averaged over three seeds."""
    seed_spread: float
    """Standard deviation of that score over the three seeds."""
    dropped: list[AblationResult]
    """Results of removing each block or, without a spec, each bit. Image bits are set to 0."""
    scrambled: list[AblationResult]
    """Results of permuting single bits across the rows."""
    is_complete: bool
    """False past 64 blocks or 24 unnamed bits: the top 12 are dropped singly, and all in ranges."""
    held_out: bool = True
    """The scored rows were not trained on."""
    training: trials.TrainingSize
    """Training size of each variant."""


def start_ablation(
    runner: TaskRunner, table: ScoreTable, contributions: Floats | None
) -> Deferred[Ablation]:
    """Submit the ablation trials. `contributions` (n_bits,), if known, rank the bits to ablate."""
    study = runner.study
    groups, is_complete = _select_groups_to_drop(study, contributions)
    bits = study.options.scramble_bits or ()
    if study.options.scramble_bits is None and contributions is not None:
        top_bits = find_top_indices(contributions, _N_SCRAMBLED_BITS)
        bits = tuple(int(bit) for bit in top_bits if contributions[bit] > 0)
    seconds = study.scale_budget(_BUDGET_SECONDS) / (_N_SEEDS + len(groups) + len(bits))
    trial = trials.shrink_to_budget(study, trials.make_full_trial(study, study.candidate), seconds)
    variants = [replace(trial, dropped_bits=tuple(group)) for _, group in groups]
    variants += [replace(trial, scrambled_bit=bit) for bit in bits]
    targets = groups + [(study.spec.describe(bit), [bit]) for bit in bits]

    def build_ablation(runs: list[Labels]) -> Ablation:
        baselines, variant_scores = np.split(table.score_samples(*runs), [_N_SEEDS])
        results = [
            _compare_with_baselines(table, target, scores, baselines)
            for target, scores in zip(targets, variant_scores, strict=True)
        ]
        # One run can be an outlier, so a marginal delta is replicated, and the weaker one is kept.
        indices = [k for k, r in enumerate(results) if 1 < abs(r.delta) / r.noise < _RERUN_BELOW]
        reruns = [replace(variants[k], run_index=_N_SEEDS) for k in indices]
        for k, run in zip(indices, trials.submit_trials(runner, "ablation", reruns)(), strict=True):
            rerun = _compare_with_baselines(table, targets[k], table.score_samples(run), baselines)
            results[k] = min(results[k], rerun, key=lambda result: result.delta * results[k].delta)
        return Ablation(
            baseline_acc=baselines.mean(),
            seed_spread=baselines.mean(axis=1).std(ddof=1),
            dropped=results[: len(groups)],
            scrambled=results[len(groups) :],
            is_complete=is_complete,
            training=trials.describe_training(study, trial),
        )

    baseline_trials = [replace(trial, run_index=index) for index in range(_N_SEEDS)]
    return trials.submit_trials(runner, "ablation", baseline_trials + variants).map(build_ablation)


def _select_groups_to_drop(study: Study, weights: Floats | None) -> tuple[list[_NamedBits], bool]:
    """Return every block or bit and True, or else the top ones by `weights`, ranges and False."""
    groups: list[_NamedBits] = [(name, [bit]) for bit, name in enumerate(study.spec.names)]
    if study.has_spec:
        groups = list(study.spec.list_block_ranges())
    if len(groups) <= (_MAX_BLOCKS if study.has_spec else _MAX_BITS):
        return groups, True
    ranking = [] if weights is None else sorted(groups, key=lambda group: -weights[group[1]].sum())
    selection = ranking[:_N_TOP_GROUPS]
    for indices in np.array_split(np.arange(len(groups)), _N_RANGES):
        (first_name, first_bits), (last_name, last_bits) = groups[indices[0]], groups[indices[-1]]
        selection.append((f"{first_name} to {last_name}", range(first_bits[0], last_bits[-1] + 1)))
    return selection, False


def _compare_with_baselines(
    table: ScoreTable, group: _NamedBits, scores: Scores, baselines: Scores
) -> AblationResult:
    """Test one ablated run's `scores` (n_rows,) against `baselines` (n_seeds, n_rows), paired."""
    score = table.estimate_mean(scores).with_seed_variance(baselines)
    delta = score - table.estimate_mean(baselines)
    noise, (name, bits) = Z_SIGNIFICANT * delta.standard_error, group
    return AblationResult(
        name=name,
        first_bit=bits[0],
        n_bits=len(bits),
        acc=scores.mean(),
        delta=delta.value,
        noise=noise,
        is_real=abs(delta.value) > noise,
    )
