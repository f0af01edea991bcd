import pytest

from tmdiag import InputError
from tmdiag.encoding.features import FeatureSpec, draft_tm_spec, tm_pattern_spec


def test_the_draft_preset_renders_as_the_nim_kit_does():
    spec = draft_tm_spec()
    assert spec.n_bits == 49
    assert spec.describe_literal(49 + 45) == "NOT lat DEAD-ON -18..+18"
    assert spec.describe_clause([0, 45], 2) == (
        "IF dist-wall<50 AND lat DEAD-ON -18..+18 THEN class=2"
    )
    assert spec.describe_clause([], 1) == "IF TRUE (empty clause) THEN class=1"


def test_the_pattern_preset_ends_in_its_two_unused_bits():
    assert tm_pattern_spec().names[38:] == ["UNUSED-38", "UNUSED-39"]


def test_the_pattern_preset_marks_every_other_name_as_a_guess():
    spec = tm_pattern_spec()
    names = spec.names[:38] + [block.name for block in spec.blocks[:-1]]
    assert all(name.endswith(" (guessed)") for name in names)


def test_bits_without_names_are_named_after_their_block():
    spec = FeatureSpec().add_block("wall", 3, ["near"]).add_block("closing", 1)
    assert spec.names == ["near", "wall[1]", "wall[2]", "closing"]


def test_block_rejects_more_names_than_bits():
    with pytest.raises(InputError, match="2 names for 1 bits"):
        FeatureSpec().add_block("wall", 1, ["near", "far"])
