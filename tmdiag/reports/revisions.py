"""Comparison of all cases in one revision of a project with those in another."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Literal, NamedTuple

from pydantic import Field

from tmdiag.base.display import DisplayMixin
from tmdiag.base.schema import JsonModel
from tmdiag.reports import comparison
from tmdiag.reports.comparison import DEFAULT_TOLERANCE, Comparison, Difference, Verdict
from tmdiag.reports.schemas import Cause, Finding, Report

CaseVerdict = Literal[Verdict, "new", "missing", "unfinished"]
RevisionVerdict = Literal[Verdict, "incomplete"]

_MAX_NAMES = 5
_NO_BASELINE = "There is no earlier revision that passed or was accepted."
# The first key that is any case's verdict determines the revision's verdict.
_PRECEDENCE: dict[CaseVerdict, RevisionVerdict] = {
    "regressed": "regressed",
    "missing": "incomplete",
    "unfinished": "incomplete",
    "incomparable": "incomparable",
    "improved": "improved",
    "unchanged": "unchanged",
}


class CaseJob(NamedTuple):
    """The job of a case in a revision."""

    job_id: str
    status: str
    report: Report | None


class CaseComparison(JsonModel):
    """One case in both revisions."""

    case: str
    """The case's name."""
    verdict: CaseVerdict
    """`missing` if only the old revision has the case, `unfinished` if a job has no report."""
    summary: str
    """The verdict in a sentence."""
    job_before: str | None
    """The id of its job in the old revision."""
    job_after: str | None
    """The id of its job in the new revision."""
    comparison: Comparison | None = None
    """Null unless both jobs have a report."""
    cause: Cause | None = None
    """The cause of a `new` case."""
    findings: list[Finding] = Field([])
    """The findings of a `new` case."""

    @property
    def score(self) -> Difference | None:
        return self.comparison.score if self.comparison else None


class RevisionComparison(DisplayMixin, JsonModel):
    """The changes from one revision to another, over all their cases."""

    schema_version: Literal[1] = 1
    """The version of this schema."""
    project: str
    """The project's name."""
    revision: str
    """The new revision."""
    against: str | None
    """The baseline revision. Null if no earlier revision passed or was accepted."""
    verdict: RevisionVerdict
    """`regressed` if any case or their mean did, else `incomplete` if a case lacks a report."""
    summary: str
    """The verdict in a sentence."""
    mean: Difference | None
    """The machine's mean score over the compared cases, which detects a small shared loss."""
    cases: list[CaseComparison]
    """The cases of both revisions, sorted by name."""

    @property
    def title(self) -> str:
        return f"{self.project}: {self.revision}" + f" against {self.against}" * bool(self.against)

    @property
    def notable_cases(self) -> list[CaseComparison]:
        return [case for case in self.cases if case.verdict != "unchanged"]

    def _format_summary(self) -> str:
        return f"{self.verdict}. {self.summary}"


AnyReport = Report | Comparison | RevisionComparison
"""Anything that can be rendered and gated."""


def compare_revisions(
    before: Mapping[str, CaseJob],
    after: Mapping[str, CaseJob],
    tolerance: float = DEFAULT_TOLERANCE,
    *,
    project: str,
    revision: str,
    against: str | None,
) -> RevisionComparison:
    """Compare the jobs of each case name, and their mean score, with a Bonferroni correction."""
    comparison.check_tolerance(tolerance)
    shared_count = len(before.keys() & after.keys())
    test_count = shared_count + (shared_count > 1)  # the mean is one more test
    cases = [
        _compare_case(name, before.get(name), after.get(name), tolerance, test_count)
        for name in sorted(before.keys() | after.keys())
    ]
    mean = _compare_mean_scores(cases, tolerance)
    verdicts = {case.verdict for case in cases}
    if mean and mean.direction in ("worse", "better"):
        verdicts.add("regressed" if mean.direction == "worse" else "improved")
    return RevisionComparison(
        project=project,
        revision=revision,
        against=against,
        verdict=next((_PRECEDENCE[key] for key in _PRECEDENCE if key in verdicts), "incomparable"),
        summary=_summarize_cases(cases, mean) if against else _NO_BASELINE,
        mean=mean,
        cases=cases,
    )


def _compare_case(
    name: str, old: CaseJob | None, new: CaseJob | None, tolerance: float, test_count: int
) -> CaseComparison:
    old_id, new_id = (job.job_id if job else None for job in (old, new))
    build_case = partial(CaseComparison, case=name, job_before=old_id, job_after=new_id)
    if new is None:
        return build_case(verdict="missing", summary="This revision has no job for it.")
    if new.report is None:
        summary = f"Its job has no report: its status is {new.status}."
        return build_case(verdict="unfinished", summary=summary)
    if old is None:
        cause = comparison.get_cause(new.report)
        summary = "It is new in this revision" + (f", and its cause is {cause}." if cause else ".")
        return build_case(verdict="new", summary=summary, cause=cause, findings=new.report.findings)
    if old.report is None:
        summary = f"Its earlier job has no report: its status is {old.status}."
        return build_case(verdict="unfinished", summary=summary)
    result = comparison.compare(old.report, new.report, tolerance, comparison_count=test_count)
    summary = " ".join(result.notes) if result.verdict == "incomparable" else result.summary
    return build_case(verdict=result.verdict, summary=summary, comparison=result)


def _compare_mean_scores(cases: Sequence[CaseComparison], tolerance: float) -> Difference | None:
    """Test the mean machine score, taking cases as independent. None for under two scores."""
    scores = [case.score for case in cases if case.score and case.score.noise is not None]
    if len(scores) < 2:
        return None
    noise = math.hypot(*(score.noise or 0 for score in scores)) / len(scores)
    old, new = fmean(score.before for score in scores), fmean(score.after for score in scores)
    return comparison.build_difference("mean of the cases", old, new, max(noise, tolerance))


def _summarize_cases(cases: Sequence[CaseComparison], mean: Difference | None) -> str:
    parts = []
    for verdict in (*_PRECEDENCE, "new"):
        if names := [case.case for case in cases if case.verdict == verdict]:
            listing = ", ".join(names[:_MAX_NAMES] + ["…"] * (len(names) > _MAX_NAMES))
            parts.append(f"{len(names)} {verdict}" + f" ({listing})" * (verdict != "unchanged"))
    summary = f"Cases: {', '.join(parts)}."
    is_significant = mean and mean.direction != "within noise"
    return f"{summary} {mean.description.capitalize()}." if mean and is_significant else summary
