from datetime import date

import pytest

from tmdiag.base.errors import InputError, locate_errors
from tmdiag.data.request import JobMetadata

DAY = date(2026, 3, 1)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("walls.csv", "walls"),
        ("sample.Walls.csv.gz", "sample.Walls"),
        ("sample.Walls", "sample.Walls"),
        ("DrussGT 3.1", "DrussGT 3.1"),
        (None, "default"),
    ],
)
def test_project_gets_default_case_and_revision(name, case):
    metadata = JobMetadata(name=name, project="gun", revision="").with_defaults(DAY)
    assert (metadata.case, metadata.revision) == (case, "2026-03-01")


def test_revision_accepts_an_integer_or_a_branch_name():
    assert JobMetadata(project="gun", revision=17).revision == "17"
    assert (
        JobMetadata(project="gun", revision="fix/argmax").with_defaults(DAY).revision
        == "fix/argmax"
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"case": "walls"}, "project: is needed"),
        ({"project": "a/b"}, "project: can't have a slash"),
        ({"project": "gun", "revision": ".."}, "revision: must be printable"),
        ({"project": "gun", "case": "a\nb"}, "case: must be printable"),
        ({"project": "g" * 201}, "at most 200"),
    ],
)
def test_identifiers_unusable_in_a_url_are_rejected(fields, message):
    with pytest.raises(InputError, match=message), locate_errors():
        JobMetadata.model_validate(fields)
