"""Project history, baseline selection and retention, on a job store without a service."""

from contextlib import closing
from datetime import UTC, datetime
from unittest.mock import Mock

import pytest

from service.errors import NotFoundError
from service.jobs.store import JobStore
from service.projects.baselines import Baselines
from service.projects.history import ProjectHistory
from testing.job_stores import store_job
from testing.reports import make_diagnosed_report, make_finding


@pytest.fixture
def store(tmp_path):
    with closing(JobStore(tmp_path / "jobs.sqlite")) as job_store:
        yield job_store


def add_job(store, revision, case="walls", score=0.8, finding_ids=()):
    report = make_diagnosed_report(machine=score, findings=map(make_finding, finding_ids))
    return store_job(store, report, project="gun", case=case, revision=revision)


def test_revisions_are_ordered_by_their_first_job_and_paginated(store):
    for revision in ("z", "10", "9", "z"):
        add_job(store, revision)
    store_job(store, make_diagnosed_report(), project="another", revision="8")
    last = ProjectHistory(store).load_project("gun", 2)
    first = ProjectHistory(store).load_project("gun", 2, last.next)
    assert [item.revision for item in first.revisions + last.revisions] == ["z", "10", "9"]
    assert first.next is None
    assert Baselines(store).pair_revisions("gun", "9").against == "10"
    projects = ProjectHistory(store).list_projects().projects
    assert [(item.project, item.revisions) for item in projects] == [("another", 1), ("gun", 3)]


def test_the_newest_job_of_a_case_counts_until_it_is_deleted(store):
    def list_scores():
        return [
            result.score and result.score.value
            for result in ProjectHistory(store).load_project("gun", 9).cases[0].history
        ]

    first, second = add_job(store, "a", score=0.7), add_job(store, "a", score=0.9)
    assert list_scores() == [0.9]
    queued = store_job(store, None, project="gun", case="walls", revision="a")
    assert list_scores() == [None]
    store.delete(queued)
    store.delete(second)
    assert list_scores() == [0.7]
    store.delete(first)
    with pytest.raises(NotFoundError, match="no project 'gun'"):
        list_scores()


def test_a_cancelled_job_replaces_no_finished_one(store):
    finished = add_job(store, "a", finding_ids=["drift"])
    for case in ("walls", "crazy"):
        job = store.get(store_job(store, None, project="gun", case=case, revision="a"))
        store.finish(
            job.model_copy(update={"status": "cancelled", "finished_at": datetime.now(UTC)})
        )
    crazy, walls = ProjectHistory(store).load_project("gun", 9).cases
    assert (crazy.history[0].status, walls.history[0].job) == ("cancelled", finished)
    assert walls.findings[0].first_job == finished


def test_the_baseline_is_the_last_revision_that_passed_or_was_accepted(store):
    def get_baselines():
        return [baselines.pair_revisions("gun", name).against for name in "abcde"]

    baselines = Baselines(store)
    for revision, score in zip("abcde", (0.8, 0.9, 0.5, 0.5, 0.5), strict=True):
        add_job(store, revision, score=score)
    assert get_baselines() == [None, "a", "b", "b", "b"]
    baselines.set_accepted("gun", "d", True)
    assert get_baselines() == [None, "a", "b", "b", "d"]
    baselines.set_accepted("gun", "d", False)
    add_job(store, "c", score=0.9)
    assert get_baselines() == [None, "a", "b", "c", "c"]


def test_revoking_an_acceptance_invalidates_the_passes_that_depended_on_it(store):
    baselines = Baselines(store)
    for revision, score in zip("abcd", (0.9, 0.5, 0.5, 0.5), strict=True):
        add_job(store, revision, score=score)
    baselines.set_accepted("gun", "b", True)
    assert baselines.pair_revisions("gun", "d").against == "c"
    baselines.set_accepted("gun", "b", False)
    assert baselines.pair_revisions("gun", "d").against == "a"


def test_an_acceptance_does_not_cover_later_jobs(store):
    baselines = Baselines(store)
    for revision, score in zip("abc", (0.9, 0.7, 0.3), strict=True):
        add_job(store, revision, score=score)
    baselines.set_accepted("gun", "b", True)
    add_job(store, "b", score=0.3)
    assert baselines.pair_revisions("gun", "c").against == "a"


@pytest.mark.parametrize(("status", "expected_baseline"), [("cancelled", "b"), ("failed", "a")])
def test_no_revision_passes_while_its_baseline_runs_again(store, status, expected_baseline):
    baselines = Baselines(store)
    for revision, score in zip("abcd", (0.7, 0.9, 0.3, 0.3), strict=True):
        add_job(store, revision, score=score)
    rerun = store.get(store_job(store, None, project="gun", case="walls", revision="b"))
    assert [baselines.pair_revisions("gun", name).against for name in "cd"] == ["b", "b"]
    baselines.delete_expired_jobs(datetime.now(UTC))
    store.finish(rerun.model_copy(update={"status": status, "finished_at": datetime.now(UTC)}))
    assert baselines.pair_revisions("gun", "d").against == expected_baseline


def test_finding_the_baseline_queries_each_revisions_jobs_once(store, monkeypatch):
    baselines = Baselines(store)
    for revision, score in zip("abc", (0.9, 0.5, 0.5), strict=True):
        add_job(store, revision, score=score)
    baselines.pair_revisions("gun", "c")  # stores the outcomes of a and b
    spy = Mock(wraps=ProjectHistory(store).list_effective_jobs)
    monkeypatch.setattr(ProjectHistory, "list_effective_jobs", spy)
    assert baselines.pair_revisions("gun", "c").against == "a"
    assert [call.args[1] for call in spy.call_args_list].count("b") == 1


def test_only_a_projects_first_revision_passes_without_a_baseline(store):
    first = add_job(store, "a", score=0.9)
    for revision in "bc":
        add_job(store, revision, score=0.5)
    store.delete(first)
    assert Baselines(store).pair_revisions("gun", "c").against is None


def test_a_failed_outcome_persists_until_the_revisions_jobs_change(store):
    baselines = Baselines(store)
    for revision in "abc":
        add_job(store, revision)
    for outcome in ("failed", "passed"):
        baselines.record_outcome(baselines.pair_revisions("gun", "b"), outcome)
        assert baselines.pair_revisions("gun", "c").against == "a"
    add_job(store, "b")
    assert baselines.pair_revisions("gun", "c").against == "b"


def test_retention_keeps_baselines_in_use_and_expires_other_revisions_whole(store):
    def list_job_ids():
        return {job.id for job in store.list_jobs(None, None, 100).jobs}

    baselines = Baselines(store)
    add_job(store, "old")
    explicit_baseline = {add_job(store, "release")}
    add_job(store, "good", score=0.7)  # which the next job replaces
    good = {add_job(store, "good"), add_job(store, "good", case="crazy")}
    bad = {add_job(store, "bad", score=0.5)}
    cutoff = datetime.now(UTC)
    bad.add(add_job(store, "bad", case="crazy"))
    baselines.pair_revisions("gun", "bad", against="release")
    baselines.delete_expired_jobs(cutoff)
    assert list_job_ids() == explicit_baseline | good | bad
    baselines.delete_expired_jobs(datetime.now(UTC))
    assert list_job_ids() == good


def test_a_finding_is_traced_to_where_it_first_appeared_beyond_the_page(store):
    add_job(store, "a", finding_ids=["drift"])
    add_job(store, "a", finding_ids=["overfitted"])  # it replaces the job that had the drift
    add_job(store, "a", case="crazy", finding_ids=["drift"])
    first = add_job(store, "b", finding_ids=["drift"])
    add_job(store, "c", finding_ids=["drift", "id-column"])
    (walls,) = ProjectHistory(store).load_project("gun", 1).cases
    assert [(finding.id, finding.first_revision) for finding in walls.findings] == [
        ("drift", "b"),
        ("id-column", "c"),
    ]
    assert walls.findings[0].first_job == first
