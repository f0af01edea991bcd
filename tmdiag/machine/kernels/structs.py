"""The structs that kernels take as arguments. Literals are padded to whole words."""

from typing import NamedTuple

from tmdiag.base.arrays import Indices, Integers, PackedBits, Scores

NEGATIVE_SAMPLING_MODES = "all", "one", "sampled", "focused"
ALL_NEGATIVES, ONE_NEGATIVE, SAMPLED_NEGATIVES, FOCUSED_NEGATIVE = range(4)
FAULTS = None, "no-type-ii", "no-forgetting"
NO_FAULT, NO_TYPE_II, NO_FORGETTING = range(len(FAULTS))


class ClauseBanks(NamedTuple):
    """A machine's learned parameters. `includes` and `polarities` cache the others' sign bits."""

    states: Integers  # (banks, clauses, literals) int8 or int16; a state >= 0 includes its literal
    includes: PackedBits  # (banks, clauses / 8, words, 8): a tile has one word of eight clauses
    weights: Integers  # (outputs, padded clauses) int32
    polarities: PackedBits  # (outputs, clauses / 64): the clauses whose weight is >= 0


class LearningRules(NamedTuple):
    """A machine's settings, in the form that kernels read."""

    n_literals: int
    n_words: int
    min_state: int
    max_state: int
    min_vote: float
    max_vote: float
    negatives: int  # an index into NEGATIVE_SAMPLING_MODES
    empty_clause_fires: bool  # in prediction; in training an empty clause always fires
    negative_rate: float = 1.0
    max_includes: int = 0
    boost_up: bool = False
    boost_down: bool = False
    learn_weights: bool = False
    has_unit_weights: bool = False
    allow_polarity_change: bool = False
    type_i_rate: float = 1.0
    type_ii_rate: float = 1.0
    squares_error: bool = False  # this and the next three are documented in `LibraryProfile`
    resamples_weight_updates: bool = False
    allows_zero_weights: bool = False
    budget_blocks_type_ii: bool = False
    fault: int = NO_FAULT


class SampleBuffers(NamedTuple):
    """Per-thread scratch buffers for the current sample."""

    outputs: Indices  # (outputs + 1,) a list of the outputs to evaluate or train
    class_sums: Scores  # (outputs,)
    clause_outputs: PackedBits  # (banks, clauses / 64)


class PatchBuffers(NamedTuple):
    """The convolution geometry and its per-thread scratch buffers. A flat machine passes None."""

    height: int
    width: int
    channels: int
    patch_height: int
    patch_width: int
    n_patches: int
    n_position_bits: int  # these features precede the pixels
    n_features: int
    columns: PackedBits  # (literals + 1, patch words), a bit per patch; the last row is all ones
    matches: PackedBits  # (banks, clauses, patch words): the patches that each clause matches
    strip: PackedBits  # (words,) one channel of the image, cropped to one x offset
    sampled_literals: PackedBits  # (clauses, words): the patch that each clause is trained on
