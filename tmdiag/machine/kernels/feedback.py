"""Type I and Type II feedback: which clauses receive it, and how it updates their automata.

Type Ia increments the states of true literals, and decrements those of false ones. Type Ib
decrements each state with probability 1/s. Type II increments the states of excluded false
literals. Fuzzy Type Ia decrements those, and increments true literals only while the clause is
within its budget. A *flip* is an automaton's change between exclude and include.
"""

from typing import cast

import numpy as np

from tmdiag.base.arrays import PackedBits
from tmdiag.base.jit import compile_inline, compile_kernel
from tmdiag.machine.kernels import simd, structs
from tmdiag.machine.kernels.clauses import filter_by_length, locate_includes, sample_patches
from tmdiag.machine.kernels.packing import read_mask_word
from tmdiag.machine.kernels.rng import RandomTables, draw_bits, draw_decrements, draw_mask
from tmdiag.machine.kernels.simd import TILE_WORDS, WORD_BITS, Pointer, Tile, locate
from tmdiag.machine.kernels.structs import ClauseBanks, LearningRules, PatchBuffers

# numpy integers, because numba specializes a function for each Python constant passed to it.
TYPE_IA, TYPE_IB, TYPE_II, TYPE_IB_FAULTY, FUZZY_TRIM, FUZZY_GROW = cast(list[int], np.arange(6))

# Up to this many words, checking each for flips is cheaper than branching on whether any has one.
_MAX_BRANCHLESS_WORDS = 8


@compile_inline
def _update_word(
    rules: LearningRules,
    kind: int,
    states: Pointer,
    draws: Pointer,
    literals: Pointer,
    literal_mask: Pointer,
    word: int,
) -> Tile:
    """Apply feedback `kind` to 64 automata. The result's sign bits mark those that flipped."""
    states, draws = locate(states, word * WORD_BITS), locate(draws, word * WORD_BITS)
    mask, low, high = read_mask_word(literal_mask, word), rules.min_state, rules.max_state
    if kind == TYPE_IB:
        return simd.apply_type_ib(states, draws, low, mask)
    if kind == TYPE_IB_FAULTY:  # the injected "no-forgetting" fault
        return simd.apply_type_ib(states, draws, low, mask & ~literals[word])
    if kind >= FUZZY_TRIM:
        return simd.apply_fuzzy_type_ia(states, literals[word], kind - FUZZY_TRIM, low, high)
    if kind == TYPE_IA:
        boosts = rules.boost_up, rules.boost_down
        return simd.apply_type_ia(states, draws, literals[word], *boosts, low, high, mask)
    is_last_word = word == rules.n_words - 1
    valid_bits = simd.shift_right(-1, -rules.n_literals & (WORD_BITS - 1)) if is_last_word else -1
    return simd.apply_type_ii(states, valid_bits & mask & ~literals[word])


@compile_inline
def update_states(
    rules: LearningRules,
    kind: int,
    states: Pointer,
    draws: Pointer,
    literals: Pointer,
    literal_mask: Pointer,
) -> bool:
    """Apply feedback `kind` to one clause's automata. Return whether any flipped."""
    changes = simd.broadcast(0)
    for word in range(rules.n_words):
        changes = changes | _update_word(rules, kind, states, draws, literals, literal_mask, word)
    return bool(simd.extract_signs(changes))


@compile_inline
def _update_clause(
    rules: LearningRules,
    kind: int,
    states: Pointer,
    draws: Pointer,
    literals: Pointer,
    literal_mask: Pointer,
    includes: Pointer,
) -> int:
    """Apply feedback `kind` to one clause's automata and include mask. Return the flip count."""
    n_flips = 0
    if rules.n_words <= _MAX_BRANCHLESS_WORDS:
        for word in range(rules.n_words):
            changes = _update_word(rules, kind, states, draws, literals, literal_mask, word)
            flips = simd.extract_signs(changes)
            includes[word * TILE_WORDS] ^= flips
            n_flips += simd.count_ones(flips)
        return n_flips
    if update_states(rules, kind, states, draws, literals, literal_mask):
        for word in range(rules.n_words):
            included = ~simd.mask_below(locate(states, word * WORD_BITS), 0)
            n_flips += simd.count_ones(included ^ includes[word * TILE_WORDS])
            includes[word * TILE_WORDS] = included
    return n_flips


@compile_inline
def _update_block(
    banks: ClauseBanks,
    rules: LearningRules,
    tables: RandomTables,
    key: int,
    bank: int,
    block: int,
    literals: Pointer,
    stride: int,
    literal_mask: Pointer,
    kind: int,
    clauses: int,
) -> tuple[int, int]:
    """Apply feedback `kind` to a block's clauses in the mask `clauses`.

    Clause `c` reads its literals at word `c * stride`. Returns (flips, clauses with a flip).
    """
    n_flips = n_changed = 0
    while clauses:
        clause = block * WORD_BITS + simd.find_lowest_bit(clauses)
        clauses = simd.clear_lowest_bit(clauses)
        states, row = locate(banks.states, bank, clause), locate(literals, clause * stride)
        includes = locate_includes(banks.includes, bank, clause)
        draws = draw_decrements(tables, draw_bits(key, clause), rules.n_words * WORD_BITS)
        clause_flips = _update_clause(rules, kind, states, draws, row, literal_mask, includes)
        n_flips, n_changed = n_flips + clause_flips, n_changed + (clause_flips > 0)
    return n_flips, n_changed


@compile_inline
def _update_weights(rules: LearningRules, weights: Pointer, clauses: int, step: int) -> int:
    """Add `step` (+1 or -1) to the weights in the mask `clauses`. Return a mask of sign changes."""
    sign_changes, may_change_sign = 0, rules.allow_polarity_change
    while clauses:
        lane, clauses = simd.find_lowest_bit(clauses), simd.clear_lowest_bit(clauses)
        old_weight = weights[lane]
        new_weight = old_weight + step
        if new_weight == 0:
            new_weight = step * (not rules.allows_zero_weights) if may_change_sign else old_weight
        elif old_weight == 0 and new_weight < 0 and not may_change_sign:
            new_weight = 1
        weights[lane] = new_weight
        sign_changes |= ((old_weight < 0) != (new_weight < 0)) << lane
    return sign_changes


@compile_inline
def update_output(
    banks: ClauseBanks,
    rules: LearningRules,
    tables: RandomTables,
    patches: PatchBuffers | None,
    step_key: int,
    output: int,
    error: float,
    clause_outputs: Pointer,
    clause_mask: Pointer,
    literals: Pointer,
    stride: int,
    literal_mask: Pointer,
) -> tuple[int, int, int]:
    """Give feedback that moves one output's class sum in the direction of `error`'s sign.

    Each clause in `clause_mask` is selected with probability `abs(error)`. It gets Type I feedback
    if its polarity has that sign, else Type II. Returns (flips, changed clauses, polarity changes).
    """
    bank = output if len(banks.states) > 1 else 0
    key, polarities = draw_bits(step_key, 2 * output), locate(banks.polarities, output)
    direction, probability = 1 if error > 0 else -1, abs(error)
    n_flips = n_changed = n_sign_changes = 0
    for block in range(banks.polarities.shape[1]):
        random_bits, type_i = draw_bits(key, ~block), polarities[block] ^ (direction >> 1)
        selected = draw_mask(tables, random_bits, probability * rules.type_i_rate)
        if rules.type_i_rate != rules.type_ii_rate:
            selected_ii = draw_mask(tables, random_bits, probability * rules.type_ii_rate)
            selected = (selected & type_i) | (selected_ii & ~type_i)
        selected &= clause_mask[block]
        firing = selected & clause_outputs[block]
        if rules.max_includes > 0:
            budgeted = firing & (type_i | -rules.budget_blocks_type_ii)
            firing ^= filter_by_length(banks.includes, bank, block, budgeted, rules.max_includes)
        if patches is not None:
            # Keyed by bank, so that a coalesced clause samples one patch for all outputs.
            sample_patches(patches, draw_bits(step_key, 2 * bank + 1), bank, block, firing)
            literals, stride = locate(patches.sampled_literals), patches.sampled_literals.shape[1]
        context = banks, rules, tables, key, bank, block, literals, stride, literal_mask
        type_ib = selected & type_i & ~firing
        # A convolutional clause that does not fire has no patch, and so no false literals.
        if rules.fault == structs.NO_FORGETTING and patches is None:
            ib = _update_block(*context, TYPE_IB_FAULTY, type_ib)
        else:
            ib = _update_block(*context, TYPE_IB, type_ib)
        ia = _update_block(*context, TYPE_IA, firing & type_i)
        type_ii = firing & ~type_i & -(rules.fault != structs.NO_TYPE_II)
        ii = _update_block(*context, TYPE_II, type_ii)
        n_flips, n_changed = n_flips + ib[0] + ia[0] + ii[0], n_changed + ib[1] + ia[1] + ii[1]
        if rules.learn_weights:
            weights = locate(banks.weights, output, block * WORD_BITS)
            if rules.resamples_weight_updates:
                selected = draw_mask(tables, draw_bits(random_bits, 0), probability)
                firing = selected & clause_mask[block] & clause_outputs[block]
            sign_changes = _update_weights(rules, weights, firing, direction)
            if sign_changes:  # avoids false sharing: other threads read this cache line
                polarities[block] ^= sign_changes
                n_sign_changes += simd.count_ones(sign_changes)
    return n_flips, n_changed, n_sign_changes


@compile_kernel
def apply_output_feedback(
    banks: ClauseBanks,
    rules: LearningRules,
    tables: RandomTables,
    key: int,
    output: int,
    error: float,
    clause_outputs: PackedBits,
    clause_mask: PackedBits,
    literals: PackedBits,
) -> None:
    """The Python entry point of `update_output`. `literals` is (clauses, words)."""
    inputs = locate(clause_outputs), locate(clause_mask), locate(literals), literals.shape[1]
    update_output(banks, rules, tables, None, draw_bits(key, 0), output, error, *inputs, None)


@compile_kernel
def apply_clause_feedback(
    banks: ClauseBanks,
    rules: LearningRules,
    tables: RandomTables,
    key: int,
    kind: int,
    bank: int,
    clause_mask: PackedBits,
    literals: PackedBits,
) -> None:
    """Apply feedback `kind` to a bank's clauses in `clause_mask`. `literals`: (clauses, words)."""
    for block in range(len(clause_mask)):
        context = banks, rules, tables, draw_bits(key, 0), bank, block
        _update_block(*context, locate(literals), literals.shape[1], None, kind, clause_mask[block])
