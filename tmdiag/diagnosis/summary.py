"""The summary of a diagnosis: a few sentences on what was measured, and what to do."""

from dataclasses import dataclass

from tmdiag.diagnosis import constants as const
from tmdiag.diagnosis.checks.base import CheckResults
from tmdiag.diagnosis.decision import Decision, Evidence
from tmdiag.evaluation.metrics import TITLES, Metric
from tmdiag.evaluation.study import Study
from tmdiag.reports.schemas import Diagnosis, Interpretation

_OPENING_BY_BASIS = {
    "picked": "The machine that the search picked scores",
    "retrained": "A machine with your settings scores",
    "twin": "A fresh machine with your settings scores",
    "exported": "Your machine scores",
    "exported, may have seen the rows": "On rows that it may have seen, your machine scores only",
    "predictions": "Your machine really scored",
}
# Advice by finding id for when the data is blamed, in order of priority.
_DATA_ADVICE = {
    "eval-drift": "The evaluation rows differ from the training rows: see eval-drift.",
    "constant-inputs": "Some inputs never change, so check first that they are being written.",
}


@dataclass(frozen=True)
class SummaryWriter:
    study: Study
    metric: Metric
    diagnosis: Diagnosis
    evidence: Evidence
    decision: Decision
    trusted_decision: Decision  # the decision if no finding inflated the scores
    results: CheckResults

    def write(self) -> str:
        """Describe the decisive finding if there is one, and otherwise the cause."""
        diagnosis, results, scores = self.diagnosis, self.results, self._describe_scores()
        if (row := diagnosis.changed_at) is not None:
            text = f"The rule changes at row {row:,}, so older rows teach the wrong thing."
            after = self._describe_alternative("From there on", "after the change")
            text += after or " Too few rows follow to diagnose them."
            return f"{text} {results['behind-twin'].message}" if "behind-twin" in results else text
        if shift := results.get("label-shift"):
            realigned = self._describe_alternative("With the labels realigned,", "labels realigned")
            return shift.message + realigned
        if leak := results.get("label-leak"):
            return (
                f"{leak.message} If it is known when you predict, the cause is "
                f"{self.trusted_decision.cause}: {scores[0].lower()}{scores[1:]}."
                + self._describe_alternative("If it is a leak, then without it", "without the leak")
                + f" {leak.remedy}"
            )
        if mismatch := results.get("layout-mismatch"):
            return f"{mismatch.message} {mismatch.remedy}"
        if bug := results.get("behind-twin"):
            return f"{scores}. It is behind its twin, so the fault is in its code. {bug.remedy}"
        if diagnosis.cause == "inconclusive":
            prefix = "If the rows are no ticks but merely sorted, set `independent`:"
            independent = self._describe_alternative(prefix, "independent rows")
            return self._describe_doubt(scores) + independent
        if diagnosis.cause == "healthy":
            return self._describe_healthy(scores)
        if diagnosis.cause == "data":
            return f"{scores}. {self._write_data_advice()}"
        if (target := self.study.options.target_accuracy) is not None:
            scores += f" (your target is {self._format(target)})"
        if diagnosis.cause == "both":
            return f"{scores}. {self._write_model_advice()} {self._write_data_advice()}"
        scores += f", but the same data allows {self._best}" * (not self.study.split.is_prequential)
        return f"{scores}, so the fault is in the model. {self._write_model_advice()}"

    @property
    def _best(self) -> str:
        return self._format(self.diagnosis.best_accuracy)

    @property
    def _best_fix_summary(self) -> str:
        return self.diagnosis.best_fix.summary if self.diagnosis.best_fix else ""

    def _format(self, score: float | None) -> str:
        return self.metric.format_score(score or 0)

    def _describe_scores(self) -> str:
        """Compare the machine's score with the baseline's and, if live, the twin's and the best."""
        diagnosis, baseline = self.diagnosis, self._format(self.diagnosis.baseline_accuracy)
        text = _OPENING_BY_BASIS[diagnosis.machine_basis or "retrained"]
        text += f" {self._format(diagnosis.machine_accuracy)}"
        text += f" ({TITLES[self.metric.name]})" * (self.metric.name in ("balanced", "hit"))
        if not self.study.split.is_prequential:
            return f"{text}, against {baseline} for a guess that ignores the inputs"
        text += " live" + ", worse than a fixed aim" * ("below-fixed-aim" in self.results)
        has_twin = diagnosis.machine_basis == "predictions" and self.study.has_machine
        text += ", against " + f"{self._format(diagnosis.twin_accuracy)} for its twin, " * has_twin
        return f"{text}{baseline} for the best fixed aim and {self._best} for the best live learner"

    def _describe_alternative(self, prefix: str, reading: Interpretation) -> str:
        """Describe the alternative for `reading`; after several changes, that after the last."""
        other = self.diagnosis
        while nested := [entry for entry in other.alternatives if entry.reading == reading]:
            other = nested[0].diagnosis
            if reading != "after the change":
                break
        if other is self.diagnosis:
            return ""
        scores = other.machine_accuracy, other.best_accuracy, other.baseline_accuracy
        machine, best, baseline = map(self._format, scores)
        text = f"the machine scores {machine}, the best learner {best} and a blind guess {baseline}"
        fix = f" {other.fix.summary}" if other.fix and other.cause in ("model", "both") else ""
        return f" {prefix} the cause is {other.cause}: {text}.{fix}"

    def _describe_healthy(self, scores: str) -> str:
        budget, fix = self.diagnosis.budget, self.diagnosis.fix or self.diagnosis.best_fix
        assert budget
        text = f"{scores}, and no learner did much better"
        if budget.in_other_inputs >= const.NOTABLE_GAIN:
            text += f" on its bits. Other inputs allow {self._best}. {self._best_fix_summary}"
            return text.strip()
        remainder = "next to nothing unexplained"
        if (residual := budget.left_by_data - budget.in_other_inputs) >= const.NEGLIGIBLE_LOSS:
            remainder = f"{residual:.0%} of that guess's errors, which no learner removed"
        text += f" (the best: {self._best}). The data leaves {remainder}."
        return f"{text} A little more can be had. {fix.summary}" if fix else text

    def _write_model_advice(self) -> str:
        study, diagnosis = self.study, self.diagnosis
        best_fix = None if self.decision.blames_data else diagnosis.best_fix
        if bug := self.results.get("exported-underperforms"):
            return f"{bug.message} Check your learning code."
        if diagnosis.machine_basis == "predictions" and not study.has_machine:
            return "Send its settings as `machine`, to have its code checked and to get a fix."
        if (fix := diagnosis.fix) and best_fix:
            return f"{fix.summary} With bestFix it reaches {self._format(best_fix.accuracy)}."
        if fix:
            return fix.summary
        is_below_twin = (diagnosis.twin_accuracy or 0) > (diagnosis.machine_accuracy or 0)
        if study.exported_machine and is_below_twin:
            return "A fresh machine with the same settings does better, so train yours for longer."
        if other := diagnosis.weighted_fix or best_fix:
            return f"No machine of your kind that was tried does clearly better. {other.summary}"
        if diagnosis.best_fix:
            return "No other settings that were tried do clearly better on these bits."
        efforts = ["`tune`"] * (not study.is_tuning)
        efforts += ['effort "thorough"'] * (study.options.effort != "thorough")
        longer = f", or a longer search with {' or '.join(efforts)}" * bool(efforts)
        return (
            "No machine that was tried reaches the reference learner, or does better than this "
            f"one. Try inputs that spell out the combinations that matter{longer}."
        )

    def _write_data_advice(self) -> str:
        options, evidence, balanced = self.study.options, self.evidence, self.diagnosis.balanced
        derived_gain, target = evidence.derived_gain, options.target_accuracy
        if derived_gain and derived_gain.is_significant_effect(options.thresholds.model_loss):
            text = "Its inputs are the limit, but better ones can be made from them."
            return f"{text} {self._best_fix_summary}"
        if balanced and balanced.has_hidden_signal and self.metric.name != "balanced":
            return (
                f"No learner does much better in this metric (the best: {self._best}). There is "
                "signal that it can't show, though: with metric=balanced, a learner reaches "
                f"{balanced.best_accuracy:.1%}."
            )
        missing = "much signal"
        if target is not None and evidence.gain.value >= options.thresholds.data_gain:
            missing = f"enough signal for your target of {self._format(target)}"
        warnings = {id for id, result in self.results.items() if result.severity != "info"}
        usual = "Add inputs that bear on the label, check how it is computed, or collect more rows."
        if "serial-dependence" in warnings and not self.study.samples.has_time_columns:
            usual = (
                "The rows look like consecutive ticks, so they were split in blocks: if they are, "
                "add inputs that bear on the label, and if they are merely sorted, set "
                "`independent`."
            )
        advice = next((text for id, text in _DATA_ADVICE.items() if id in warnings), usual)
        return f"No learner found {missing} in these inputs: the best scores {self._best}. {advice}"

    def _describe_doubt(self, scores: str) -> str:
        doubt, lossy = self.decision.doubt, self.results.get("lossy-encoding")
        request = f"Send about {self.diagnosis.rows_needed or 0:,} rows like these."
        if doubt == "one class":
            return "All rows have one label, so there is nothing to learn. Send other classes too."
        if doubt == "seen rows":
            return (
                f"{scores}, but your exported machine scores better on these rows, which it may "
                "have been trained on. Send evalSamples that it has never seen."
            )
        if doubt == "inflated":
            return (
                f"{scores}, and the best learner {self._best}, but only by remembering copies of "
                "rows. Send the rows in the order in which they happened, or without the copies."
            )
        if doubt == "encoding":
            remedy = lossy.remedy if lossy else self._best_fix_summary
            return (
                f"{scores}. The raw columns allow {self._best}, but the bits that they were cut "
                f"into here hide it, so they say little about your machine. {remedy}"
            ).strip()
        if doubt == "near target":
            return f"{scores}, which misses your target by less than these rows can show. {request}"
        return (
            f"{scores}, and the best learner {self._best}. These rows are worth "
            f"{self.diagnosis.independent_rows:,} independent ones, too few to settle it. {request}"
        )
