"""The CI gate: which reports fail a build. A term that could never fail is rejected."""

import difflib
import re
import reprlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal, Self, get_args

from tmdiag.base.errors import InputError
from tmdiag.diagnosis.checks import CHECKS, FINDING_IDS
from tmdiag.diagnosis.checks.base import list_satisfied_needs
from tmdiag.evaluation.study import Study
from tmdiag.reports.comparison import Comparison, get_cause, has_run_checks
from tmdiag.reports.revisions import AnyReport, CaseComparison, RevisionComparison
from tmdiag.reports.schemas import SEVERITIES, Cause, Finding

CAUSES: tuple[Cause, ...] = get_args(Cause)
REPORT_TERMS: tuple[str, ...] = (*CAUSES, *SEVERITIES, *FINDING_IDS)
REGRESSION = "regression"
COMPARISON_TERMS: tuple[str, ...] = (REGRESSION, *REPORT_TERMS)

_REQUIREMENT_DESCRIPTIONS = {
    "diagnosis": "the group 'diagnosis', which options.groups leaves out",
    "retraining": "retraining, which an inspection doesn't do; use diagnose",
    "samples": "samples, and there are none",
    "table": "samples that come as a table",
    "evaluation": "evalSamples, and there are none",
    "predictions": "your machine's predictions among the samples",
    "exported": "an exported machine",
}
_TERM_REQUIREMENTS: dict[str, Collection[str]] = {
    **dict.fromkeys(SEVERITIES, ("diagnosis",)),
    **dict.fromkeys(CAUSES, ("diagnosis", "retraining", "samples")),
    **{check.id: ("diagnosis", *check.needs) for check in CHECKS},
}
_TERMS_BY_CAUSE = {"both": ("both", "model", "data"), "inconclusive": CAUSES}
"""The terms that match a cause, where its own name is not the only one."""


@dataclass(frozen=True)
class GateFailure:
    on: Literal["cause", "finding", "regression", "case"]
    subject: str
    """The cause, the finding's id, or the verdict of the comparison or case."""
    reason: str
    """A short phrase without user-supplied text, which is safe in an HTTP header."""


@dataclass(frozen=True)
class Gate:
    """The causes, severities and finding ids to fail on. An empty gate passes everything."""

    terms: tuple[str, ...] = ()

    @classmethod
    def parse(
        cls, values: str | Iterable[str] | None, valid_terms: Collection[str] = REPORT_TERMS
    ) -> Self:
        """Parse comma-separated terms. For comparisons, pass `COMPARISON_TERMS`."""
        values = [values] if isinstance(values, str) else list(values or ())
        tokens = re.findall(r"[^,\s]+", ",".join(values))
        if values and not tokens:  # an unset variable in a script must not disable the gate
            raise InputError("failOn", f"is empty. {_format_choices(valid_terms)}")
        return cls(tuple(dict.fromkeys(_parse_term(token, valid_terms) for token in tokens)))

    def __bool__(self) -> bool:
        return bool(self.terms)

    def check_applicable(self, study: Study) -> None:
        """Raise InputError if a term needs a result that `study` will not compute."""
        available = {*list_satisfied_needs(study), *study.options.groups}
        self._check_requirements(**{name: name in available for name in _REQUIREMENT_DESCRIPTIONS})

    def failures(self, result: AnyReport) -> list[GateFailure]:
        """Return why `result` fails. In a comparison, only new causes and findings match."""
        if isinstance(result, RevisionComparison):
            failures = [failure for case in result.cases for failure in self.match_case(case)]
            return list(dict.fromkeys(self.match_verdict(result.verdict) + failures))
        if isinstance(result, Comparison):
            return self._match_comparison(result)
        self._check_requirements(
            diagnosis=has_run_checks(result),
            retraining=result.diagnosis is not None,
            samples="data" not in result.unavailable,
            table=result.table is not None,
            evaluation="evalSamples" in result.subject.given,
            predictions="predictions" in result.subject.given,
            exported=result.subject.source == "exported",
        )
        return self.match_diagnosis(get_cause(result), result.findings)

    def match_diagnosis(self, cause: Cause | None, findings: list[Finding]) -> list[GateFailure]:
        """Return a failure for `cause` and each finding that a term matches."""
        failures, terms = [], set(self.terms)
        if cause and terms.intersection(_TERMS_BY_CAUSE.get(cause, [cause])):
            failures.append(GateFailure("cause", cause, f"the cause is {cause}"))
        for finding in findings:
            # A severity also matches the findings that are more severe.
            if terms & {finding.id, *SEVERITIES[: SEVERITIES.index(finding.severity) + 1]}:
                reason = f"{finding.severity} finding {finding.id}"
                failures.append(GateFailure("finding", finding.id, reason))
        return failures

    def match_case(self, case: CaseComparison) -> list[GateFailure]:
        """Return the failures of a case. A missing or unfinished one fails any nonempty gate."""
        if case.comparison:
            return self._match_comparison(case.comparison)
        if case.verdict == "new":
            return self.match_diagnosis(case.cause, case.findings)
        return [GateFailure("case", case.verdict, f"a case is {case.verdict}")] if self else []

    def match_verdict(self, verdict: str) -> list[GateFailure]:
        fails = REGRESSION in self.terms and verdict in ("regressed", "incomparable")
        return [GateFailure("regression", verdict, f"the verdict is {verdict}")] if fails else []

    def _match_comparison(self, comparison: Comparison) -> list[GateFailure]:
        if not comparison.compares_findings and set(self.terms) - {REGRESSION}:
            need = "two diagnoses or two inspections, each with the group 'diagnosis'"
            raise InputError("failOn", f"all but 'regression' could never fail: they need {need}")
        old, new = comparison.cause_before, comparison.cause_after
        self._check_requirements(retraining=None not in (old, new))
        failures = self.match_diagnosis(new if new != old else None, comparison.new_findings)
        return self.match_verdict(comparison.verdict) + failures

    def _check_requirements(self, **is_available: bool) -> None:
        """Raise InputError if a term has a requirement that is passed as False."""
        for name, description in _REQUIREMENT_DESCRIPTIONS.items():
            for term in self.terms:
                if name in _TERM_REQUIREMENTS.get(term, ()) and not is_available.get(name, True):
                    message = f"{term!r} could never fail, as it needs {description}"
                    raise InputError("failOn", message)


NO_GATE = Gate()


def _parse_term(token: str, valid_terms: Collection[str]) -> str:
    if (term := token.lower().replace("_", "-")) in valid_terms:
        return term
    matches = difflib.get_close_matches(term[:50], valid_terms, n=1)
    hint = f"Did you mean {matches[0]!r}?" if matches else _format_choices(valid_terms)
    raise InputError("failOn", f"{reprlib.repr(token)} is unknown. {hint}")


def _format_choices(valid_terms: Collection[str]) -> str:
    general_terms = ", ".join(term for term in valid_terms if term not in FINDING_IDS)
    return f"Use {general_terms}, or a finding's id such as {FINDING_IDS[0]}"
