"""Fixes: which searches run, which winners are offered, and the effect of each change."""

from dataclasses import replace
from typing import Any

import numpy as np
from pydantic.alias_generators import to_camel

from tmdiag.base.arrays import Scores
from tmdiag.diagnosis import constants as const
from tmdiag.evaluation import trials, variants
from tmdiag.evaluation.candidates import CANDIDATE_OPTIONS, Candidate
from tmdiag.evaluation.fold_encoding import fit_fold_encoding
from tmdiag.evaluation.metrics import Metric
from tmdiag.evaluation.search_budget import compute_search_seconds
from tmdiag.evaluation.statistics import InputLevel, ScoreTable, select_best_scores
from tmdiag.evaluation.study import Study
from tmdiag.machine.importers.registry import generate_training_code
from tmdiag.reports import schemas
from tmdiag.reports.formatting import format_list, format_setting
from tmdiag.reports.schemas import DerivedInput, Fix, FixChange, SearchSummary
from tmdiag.search.evaluator import (
    EQUIVALENCE_MARGIN,
    CandidateEvaluator,
    CandidateResult,
    count_clauses,
    is_within_bounds,
    resize_candidate,
)
from tmdiag.search.local_search import FullSearch, SettingsSearch
from tmdiag.search.space import get_search_space

_ABLATION_SECONDS = 0.3
_MAX_DERIVED_INPUTS = 6


class FixSearch:
    """Runs the searches. Its score table starts with the reference learners, and gets each fix."""

    def __init__(self, evaluator: CandidateEvaluator) -> None:
        self.evaluator, self._study, self._table = evaluator, evaluator.study, evaluator.score_table
        self._references = list(self._table.entries)
        self._full_search = FullSearch(evaluator)
        self.fixes: dict[str, CandidateResult] = {}  # by their field of `Diagnosis`
        self.picked: CandidateResult | None = None

    def pick_machine(self) -> None:
        """Set `picked` for a request that names no machine. It stays None if nothing learns."""
        if not self._study.samples.has_constant_label:
            self.picked = self._full_search.run(self._table.baseline_scores)

    def find_fixes(self, twin: Scores, *, is_trusted: bool) -> None:
        """Search for fixes that beat `twin`, since settings can't remedy a bug in the user's code.

        Unless the rows are trusted, the full search is skipped: it would only exploit their leak.
        """
        study, evaluator, table = self._study, self.evaluator, self._table
        floor = table.clamp_to_baseline(twin)
        if self._is_improvable(floor):
            reference = table.find_best_entry(["bits"]).scores
            target = study.options.target_accuracy
            misses_target = target is not None and twin.mean() < target <= reference.mean()
            winner = SettingsSearch(evaluator, reference).run(None if misses_target else floor)
            self._add_fix("fix", winner, floor, floor, 0)
        incumbent = self.fixes["fix"].sample_scores if self.fixes else floor
        may_gain = _can_derive_inputs(study) or evaluator.has_headroom(incumbent)
        if not is_trusted or not (study.is_tuning or (may_gain and self._is_improvable(incumbent))):
            return
        best = self._full_search.run(incumbent)
        self._add_fix("best_fix", best, floor, incumbent, EQUIVALENCE_MARGIN / 2)
        kinds = study.candidate.settings.kind, best and best.candidate.settings.kind
        if best and "best_fix" in self.fixes and kinds == ("classic", "weighted"):
            on_same_bits = replace(best.candidate.without_fitted_bits, replay=0, hit_targets=False)
            if on_same_bits != best.candidate:
                best = evaluator.confirm(on_same_bits, compute_search_seconds(study) / 5)
            self._add_fix("weighted_fix", best, incumbent, incumbent, const.CLEAR_GAIN)

    def add_twin_as_fix(self, twin: CandidateResult, own: Scores) -> None:
        """Offer the twin if it beats `own` by training without the model's unsupported options."""
        is_eligible = "fix" not in self.fixes and twin.candidate.settings.unsupported_options
        if is_eligible and self.evaluator.is_improvement(twin, own):
            self.fixes["fix"] = twin

    def select_best(self, original: CandidateResult) -> CandidateResult:
        """Return the best machine, preferring those within the request's bounds."""
        results = filter(None, [original, *self.fixes.values(), self._full_search.best])
        return max(results, key=lambda r: (is_within_bounds(self._study, r.candidate), r.score))

    def describe_fixes(self) -> dict[str, Fix]:
        """Run the ablations of each fix, and describe it."""
        entries = self._references
        on_bits = select_best_scores(*(e.scores for e in entries if e.input_level == "bits"))
        on_any = select_best_scores(*(entry.scores for entry in entries))
        return {
            name: _describe_fix(self.evaluator, result, on_any if name == "best_fix" else on_bits)
            for name, result in self.fixes.items()
        }

    def describe_search(self) -> SearchSummary:
        study, note = self._study, "No search was needed on these rows."
        tried = [
            schemas.TriedCandidate(
                machine=candidate.to_machine_json(),
                options=candidate.to_options_json(study.space),
                accuracy=result.score,
                training=trials.describe_training(study, result.trial),
            )
            for candidate, result in self.evaluator.history.items()
        ]
        if row_counts := [entry.training.rows for entry in tried]:
            span = " to ".join(f"{n:,}" for n in sorted({min(row_counts), max(row_counts)}))
            is_reduced = any(entry.training.is_reduced for entry in tried)
            source = f", a subsample of the {len(study.samples):,}" * is_reduced
            note = f"Tried {len(tried)} candidates, each trained on {span} rows{source}. "
            note += self._describe_outcome()
            note += " `tune` searches for longer, and could find more." * (not study.is_tuning)
        sizes = [
            schemas.SizeTradeoff(accuracy=result.score, **_measure_size(study, result.candidate))
            for result in self._full_search.sizes
        ]
        return SearchSummary(effort=study.options.effort, note=note, tried=tried, sizes=sizes)

    def _add_fix(
        self, name: str, result: CandidateResult | None, floor: Scores, rival: Scores, margin: float
    ) -> None:
        """Keep `result` if it is significantly above `floor`, and `margin` above `rival`."""
        is_significant = result and self.evaluator.is_improvement(result, floor)
        if result and is_significant and self.evaluator.compare(result, rival).value > margin:
            self.fixes[name], fix = result, result.candidate
            level: InputLevel = "more" if fix.derive else "columns" if fix.fitted_bits else "bits"
            self._table.add_entry(f"tuned {fix.settings.kind} machine", result.sample_scores, level)

    def _is_improvable(self, scores: Scores) -> bool:
        error = self._table.estimate_advantage(self._table.max_scores, scores)
        return error.value > EQUIVALENCE_MARGIN

    def _describe_outcome(self) -> str:
        if self.fixes:
            return "The best were then scored with fresh seeds."
        if self._study.has_machine:
            return "None did clearly better than your machine."
        if self.picked:
            return "The report is about the one that was picked."
        return "None found any signal, so the report is about the default machine."


def build_repair_fix(
    repair: variants.DataRepair,
    repaired: schemas.Diagnosis,
    study: Study,
    best: Candidate,
    before: float,
) -> Fix:
    """Combine `repair` with the best machine on the repaired rows. `before` is the old score."""
    score = repaired.machine_accuracy
    assert repaired.intervals
    assert score is not None
    if not (fix := repaired.best_fix or repaired.fix):
        fix = Fix(
            machine=best.to_machine_json(),
            options=best.to_options_json(study.space),
            accuracy=score if repaired.twin_accuracy is None else repaired.twin_accuracy,
            interval=repaired.intervals.machine_accuracy,
            reaches_reference=repaired.cause not in ("model", "both"),
            changes=[],
            summary="",
            **_measure_size(study, best),
        )
    options = repair.options | fix.options
    gain, loss = score - before, fix.accuracy - before
    effects = {"accuracy_gained_alone": gain, "accuracy_lost_without": loss}
    changes = [
        FixChange(setting=name, old=0, new=options[name], matters=True, **effects)
        for name in repair.options
    ]
    changes += [change for change in fix.changes if change.setting not in repair.options]
    settings = format_list(f"{change.setting} {format_setting(change.new)}" for change in changes)
    score_text = Metric(repaired.metric, study.space).format_score(fix.accuracy)
    summary = f"With {settings}, a fresh machine scores {score_text}."
    update = {"options": options, "changes": changes, "summary": summary, "code": None}
    return fix.model_copy(update=update)


def ablate_derived_inputs(evaluator: CandidateEvaluator, machine: Candidate) -> list[DerivedInput]:
    """Measure the top derived inputs of one fold, by training a small machine without each."""
    if not machine.derive:
        return []
    fold = variants.select_report_fold(evaluator.study)
    encoder, gains = evaluator.runner.submit("encoding", fit_fold_encoding, machine, fold)()
    shares = {e.format_name(encoder.sources): gain for e, gain in gains.items() if e.op != "column"}
    blocks = [(name, bits) for name, bits in encoder.spec.list_block_ranges() if name in shares]
    blocks = sorted(blocks, key=lambda block: -shares[block[0]])[:_MAX_DERIVED_INPUTS]
    small = resize_candidate(machine, min(40, machine.settings.n_clauses))
    runner = variants.VariantTaskRunner(evaluator.runner, variants.CandidateView(small, encoder))
    study = runner.study
    seconds = study.scale_budget(2 * _ABLATION_SECONDS) / (1 + len(blocks))
    trial = trials.shrink_to_budget(study, trials.make_full_trial(study, study.candidate), seconds)
    ablations = [trial, *(replace(trial, dropped_bits=tuple(bits)) for _, bits in blocks)]
    table = study.create_score_table(evaluator.score_table.metric)
    runs = trials.submit_trials(runner, "inputs", ablations)()
    full_score, *scores = (table.score_samples(run).mean() for run in runs)
    inputs = [
        DerivedInput(name=name, n_bits=len(bits), share=shares[name], accuracy_lost_without=loss)
        for (name, bits), loss in zip(blocks, full_score - np.array(scores), strict=True)
    ]
    return sorted(inputs, key=lambda entry: -entry.accuracy_lost_without)


def _describe_fix(evaluator: CandidateEvaluator, winner: CandidateResult, reference: Scores) -> Fix:
    """Describe `winner` by its score on the test rows, its changes and its derived inputs."""
    study, table, candidate = evaluator.study, evaluator.score_table, winner.candidate
    metric, score = table.metric, table.estimate_mean(winner.sample_scores, table.test_rows)
    changes = _ablate_changes(evaluator, study.candidate, candidate)
    deficit = table.estimate_advantage(reference, winner.sample_scores, table.test_rows)
    reaches_reference = not deficit.is_significant_effect(const.CLEAR_GAIN)
    machine, options = candidate.to_machine_json(), candidate.to_options_json(study.space)
    # A change back to a default is explicit, or the user's value would survive a merge.
    for change in changes:
        is_option = change.setting in map(to_camel, CANDIDATE_OPTIONS)
        (options if is_option else machine)[change.setting] = change.new
    if study.candidate.settings.clause_drop_p:
        machine["clauseDropP"] = candidate.settings.clause_drop_p
    if unsupported := study.candidate.settings.unsupported_options:
        machine |= {"notReproduced": []} if "notReproduced" in machine else {}
    if metric.name != study.metric.name:
        options["metric"] = metric.name

    parts = [f"{c.setting} {format_setting(c.new)}" for c in changes if c.setting != "kind"]
    size = _measure_size(study, candidate)
    if len(parts) < len(changes):
        parts.insert(0, f"a {machine['kind']} machine of {size['clauses']:,} clauses")
    disabled = unsupported if candidate.settings.origin else []
    parts += [f"{name} off" for name in disabled]
    score_text, is_live = metric.format_score(score.value), study.split.is_prequential
    summary = f"With {format_list(parts)}, a fresh machine scores {score_text} on "
    summary += "the later rows, played live" if is_live else "rows that didn't choose it"
    if (training := trials.describe_training(study, winner.trial)).is_reduced:
        summary += f", from a subsample of {training.rows:,} rows"
    causes = [*unsupported] if unsupported and _is_below_twin(table) else []
    causes += [change.setting for change in changes if change.matters]
    if causes:
        summary += f"; what matters is {format_list(causes)}"
    if disabled:
        summary += f"; the twin can't follow {format_list(disabled)}, so the fix does without"
    inputs = ablate_derived_inputs(evaluator, candidate)
    if useful_inputs := [entry.name for entry in inputs if entry.accuracy_lost_without > 0][:3]:
        summary += f"; the new inputs that pay most are {format_list(useful_inputs)}"
    if not reaches_reference:
        reference_text = metric.format_score(table.estimate_mean(reference, table.test_rows).value)
        summary += f"; this stays below the reference learner's {reference_text} there"
    return Fix(
        machine=machine,
        options=options,
        accuracy=score.value,
        interval=table.compute_interval(score),
        reaches_reference=reaches_reference,
        changes=changes,
        summary=f"{summary}.",
        derived_inputs=inputs,
        code=_generate_code(candidate),
        **size,
    )


def _measure_size(study: Study, candidate: Candidate) -> dict[str, Any]:
    microseconds = study.estimate_tick_microseconds(candidate)
    return {"clauses": count_clauses(study, candidate), "tick_microseconds": microseconds}


def _can_derive_inputs(study: Study) -> bool:
    """Return whether inputs can be derived that no reference learner has seen."""
    inputs = study.table.inputs if study.table else ()
    return study.samples.has_time_columns or sum(column.is_numeric for column in inputs) > 1


def _is_below_twin(table: ScoreTable) -> bool:
    scores = {entry.name: entry.scores for entry in table.entries}
    if not {"twin", "machine"} <= scores.keys():
        return False
    deficit = table.estimate_advantage(scores["twin"], scores["machine"])
    return deficit.is_significant_effect(const.CLEAR_GAIN)


def _generate_code(fix: Candidate) -> str | None:
    """Return training code, if the model's library can train `fix` on the user's own rows."""
    if fix.n_bins or fix.replay or fix.hit_targets or fix.drop_suspects or fix.fitted_bits:
        return None
    training = fix.epochs, fix.shuffle, fix.clause_drop_p, fix.balance_classes
    return generate_training_code(fix.settings, *training)


def _ablate_changes(
    evaluator: CandidateEvaluator, original: Candidate, fix: Candidate
) -> list[FixChange]:
    """Test each difference twice: applied alone to `original`, and reverted in `fix`."""
    old, new = _flatten_settings(original), _flatten_settings(fix)
    is_same_kind = all(old[name] == new[name] for name in ("kind", "task"))
    names = [*dict(original.settings), "n_bins"] if is_same_kind else []
    names = [name for name in dict.fromkeys([*names, *CANDIDATE_OPTIONS]) if old[name] != new[name]]
    names = ["kind"] * (not is_same_kind) + [name for name in names if name != "not_reproduced"]
    if not names:
        return []
    applied = {name: _copy_setting(original, fix, name) for name in names}
    reverted = {name: _copy_setting(fix, original, name) for name in names}
    candidates = [fix, original, *applied.values(), *reverted.values()]
    results = evaluator.evaluate(candidates, evaluator.study.scale_budget(_ABLATION_SECONDS))
    scores = {result.candidate: result.score for result in results}
    gains = {name: scores[applied[name]] - scores[original] for name in names}
    losses = {name: scores[fix] - scores[reverted[name]] for name in names}
    # A change matters if it suffices alone. If none does, those with the largest effects matter.
    sufficient_gain = const.SUFFICIENT_CHANGE_SHARE * (scores[fix] - scores[original])
    largest = max(*gains.values(), *losses.values())
    min_effect = min(largest, largest / const.CHANGE_EFFECT_DIVISOR)
    sufficient = [name for name in names if gains[name] >= sufficient_gain > 0]
    influential = [name for name in names if max(gains[name], losses[name]) >= min_effect]
    changes = [
        FixChange(
            setting=_get_request_name(fix, name),
            old=old[name],
            new=new[name],
            accuracy_lost_without=losses[name],
            accuracy_gained_alone=gains[name],
            matters=name in (sufficient or influential),
        )
        for name in names
    ]
    changes.sort(key=lambda c: (not c.matters, -c.accuracy_lost_without - c.accuracy_gained_alone))
    return changes


def _copy_setting(target: Candidate, source: Candidate, name: str) -> Candidate:
    """Return `target` with the setting `name` of `source`, and the settings that it requires."""
    if name == "kind":
        fields = ("settings", "n_bins", "hit_targets")
        return replace(target, **{field: getattr(source, field) for field in fields})
    if name == "derive" and source.derive:
        return replace(target, derive=source.derive, fitted_bits=source.fitted_bits)
    if name == "fitted_bits" and not source.fitted_bits:
        return target.without_fitted_bits
    if name in CANDIDATE_OPTIONS and name in dict(target.settings).keys() & dict(source.settings):
        target = target.with_settings(**{name: getattr(source.settings, name)})
    if name in (*CANDIDATE_OPTIONS, "n_bins"):
        return replace(target, **{name: getattr(source, name)})
    space = get_search_space(target.settings)
    return replace(target, settings=space.copy_setting(target.settings, source.settings, name))


def _flatten_settings(candidate: Candidate) -> dict[str, Any]:
    """Return every setting and option by its Python name, with its value in a request."""
    values = candidate.settings.model_dump(mode="json", by_alias=False)
    values |= {"T": candidate.to_machine_json()["T"], "task": candidate.settings.task}
    clause_drop_p = candidate.clause_drop_p or values.get("clause_drop_p", 0.0)
    values |= {name: getattr(candidate, name) for name in ("n_bins", *CANDIDATE_OPTIONS)}
    return values | {"clause_drop_p": clause_drop_p, "derive": list(candidate.derive)}


def _get_request_name(candidate: Candidate, name: str) -> str:
    field = type(candidate.settings).model_fields.get(name)
    alias = field.alias if field and field.alias else to_camel(name)
    return {"T": "T", "n_bins": "nClasses"}.get(name, alias)
