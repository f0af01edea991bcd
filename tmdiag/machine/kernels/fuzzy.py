"""The fuzzy-pattern machine, whose clauses vote LF minus their included literals that are false.

False literals are counted for a tile of 512 rows at once, by summing literal columns in bit-sliced
counters. So a clause's cost is proportional to its length, and not to the width of the input.

In training, most feedback changes a few automata of a non-voting clause. `VoteCache` therefore
updates a clause's counts when a literal flips, and gives exactly the votes of a full evaluation.
"""

from typing import NamedTuple

from tmdiag.base.arrays import Indices, Integers, PackedBits, Scores
from tmdiag.base.jit import compile_inline, compile_kernel
from tmdiag.machine.kernels import simd
from tmdiag.machine.kernels.clauses import locate_includes
from tmdiag.machine.kernels.feedback import FUZZY_GROW, FUZZY_TRIM, TYPE_II, update_states
from tmdiag.machine.kernels.packing import mask_valid_bits
from tmdiag.machine.kernels.rng import RandomTables, draw_bits, draw_mask, to_index
from tmdiag.machine.kernels.simd import TILE_BITS, TILE_WORDS, WORD_BITS, Pointer, Tile, locate
from tmdiag.machine.kernels.structs import NO_FORGETTING, NO_TYPE_II, ClauseBanks, LearningRules
from tmdiag.machine.kernels.training import TrainingBatch, TrainingSchedule, compute_error

_CACHE_BYTES = 2**20
_BATCH_SIZE, _QUEUE_SIZE, _MAX_PLANES = 16, 128, 16
SCRATCH_WORDS = _MAX_PLANES * TILE_WORDS + _QUEUE_SIZE + WORD_BITS + _BATCH_SIZE
"""The scratch size of `_compute_tile_votes`: the counters' bit planes, and a queue of literals."""
_NO_OVERFLOW, _PARTIAL_OVERFLOW, _FULL_OVERFLOW = range(3)
# Beyond this many newly included literals, recounting a clause is cheaper than updating its lanes.
_MAX_INCREMENTAL_LITERALS = 32


@compile_inline
def _add_carry_save(plane: Tile, a: Tile, b: Tile) -> tuple[Tile, Tile]:
    """Add three tiles bitwise with a carry-save adder. Return (carry, sum)."""
    parity = a ^ b
    return (a & b) | (parity & plane), parity ^ plane


@compile_inline
def _load_indexed(tiles: Pointer, index: int) -> Tile:
    """Load tile number `index` of an array of tiles."""
    return simd.load_tile(locate(tiles, index * TILE_WORDS))


@compile_inline
def _add_four(table: Pointer, queue: Pointer, ones: Tile, twos: Tile) -> tuple[Tile, Tile, Tile]:
    """Add four queued literals' columns to the two lowest planes. Return (carry, ones, twos)."""
    a, ones = _add_carry_save(ones, _load_indexed(table, queue[0]), _load_indexed(table, queue[1]))
    b, ones = _add_carry_save(ones, _load_indexed(table, queue[2]), _load_indexed(table, queue[3]))
    carry, twos = _add_carry_save(twos, a, b)
    return carry, ones, twos


@compile_inline
def _enqueue_three(bits: int, base: int, queue: Pointer) -> int:
    """Write `base` + the indices of the three lowest set bits to `queue`. Return the other bits."""
    second = simd.clear_lowest_bit(bits)
    third = simd.clear_lowest_bit(second)
    queue[0], queue[1] = base + simd.find_lowest_bit(bits), base + simd.find_lowest_bit(second)
    queue[2] = base + simd.find_lowest_bit(third)
    return int(simd.clear_lowest_bit(third))


@compile_inline
def _enqueue_set_bits(bits: int, base: int, queue: Pointer) -> None:
    """Write `base` + each set bit's index to `queue`. Overrunning avoids mispredicted branches."""
    bits = _enqueue_three(bits, base, queue)
    while bits:
        bits = _enqueue_three(bits, base, locate(queue, 3))
        bits = _enqueue_three(bits, base, locate(queue, 6))
        bits = _enqueue_three(bits, base, locate(queue, 9))
        queue = locate(queue, 9)


@compile_inline
def _is_all_ones(tile: Tile) -> bool:
    return bool(simd.mask_zero_words(tile ^ simd.broadcast(-1)) == simd.ALL_WORDS)


@compile_inline
def _compute_tile_votes(
    includes: Pointer, columns: PackedBits, tile: int, lanes: Pointer, top: int, scratch: Pointer
) -> int:
    """Set 512 `lanes` to `max(0, top - false included literals)`, by a Harley-Seal count.

    Returns whether the counters overflowed on none, some or all of the tile's rows.
    """
    table, queue = locate(columns, tile), locate(scratch, _MAX_PLANES * TILE_WORDS)
    n_words = (columns.shape[1] + 62) >> 6
    n_planes = 4 * (1 + (top >= 2**4) + (top >= 2**8) + (top >= 2**12))
    ones = twos = fours = eights = overflow = simd.broadcast(0)
    for plane in range(4, n_planes):
        simd.store_tile(locate(scratch, plane * TILE_WORDS), overflow)
    word = n_queued = 0
    while word < n_words and not _is_all_ones(overflow):
        while n_queued < _QUEUE_SIZE and word < n_words:
            included = includes[word * TILE_WORDS]
            _enqueue_set_bits(included, word * WORD_BITS, locate(queue, n_queued))
            n_queued, word = n_queued + simd.count_ones(included), word + 1
        if word == n_words:
            padding = simd.broadcast(columns.shape[1] - 1)  # the last column is never false
            simd.store_tile(locate(queue, n_queued), padding)
            simd.store_tile(locate(queue, n_queued + TILE_WORDS), padding)
            n_queued = (n_queued + _BATCH_SIZE - 1) & -_BATCH_SIZE
        while n_queued >= _BATCH_SIZE:
            n_queued -= _BATCH_SIZE
            fours_a, ones, twos = _add_four(table, locate(queue, n_queued), ones, twos)
            fours_b, ones, twos = _add_four(table, locate(queue, n_queued + 4), ones, twos)
            eights_a, fours = _add_carry_save(fours, fours_a, fours_b)
            fours_a, ones, twos = _add_four(table, locate(queue, n_queued + 8), ones, twos)
            fours_b, ones, twos = _add_four(table, locate(queue, n_queued + 12), ones, twos)
            eights_b, fours = _add_carry_save(fours, fours_a, fours_b)
            carry, eights = _add_carry_save(eights, eights_a, eights_b)
            for plane in range(4, n_planes):
                plane_bits = _load_indexed(scratch, plane)
                simd.store_tile(locate(scratch, plane * TILE_WORDS), plane_bits ^ carry)
                carry = plane_bits & carry
            overflow = overflow | carry

    is_saturated = _is_all_ones(overflow)
    for word in range(TILE_WORDS):
        simd.fill_lanes(locate(lanes, word * WORD_BITS), 0 if is_saturated else top)
    if is_saturated:
        return _FULL_OVERFLOW
    simd.store_tile(scratch, ones)
    simd.store_tile(locate(scratch, TILE_WORDS), twos)
    simd.store_tile(locate(scratch, 2 * TILE_WORDS), fours)
    simd.store_tile(locate(scratch, 3 * TILE_WORDS), eights)
    for plane in range(n_planes):
        plane_bits = _load_indexed(scratch, plane) | overflow
        simd.store_tile(locate(scratch, plane * TILE_WORDS), plane_bits)
    for plane in range(0, n_planes, 4):
        for word in range(TILE_WORDS):
            bits = locate(scratch, plane * TILE_WORDS + word)
            planes = bits[0], bits[TILE_WORDS], bits[2 * TILE_WORDS], bits[3 * TILE_WORDS]
            simd.subtract_planes(locate(lanes, word * WORD_BITS), 1 << plane, *planes)
    return _NO_OVERFLOW if simd.mask_zero_words(overflow) == simd.ALL_WORDS else _PARTIAL_OVERFLOW


@compile_kernel
def compute_votes(
    includes: PackedBits, columns: PackedBits, max_vote: int, votes: Integers, scratch: Integers
) -> None:
    """Fill the fuzzy `votes` (banks, clauses, rows) from tiled columns of false literals."""
    for tile in range(len(columns)):
        for bank in range(votes.shape[0]):
            for clause in range(votes.shape[1]):
                lanes = locate(votes, bank, clause, tile * TILE_BITS)
                words = locate_includes(includes, bank, clause)
                _compute_tile_votes(words, columns, tile, lanes, max_vote, locate(scratch))


@compile_kernel
def accumulate_votes(votes: Integers, weights: Integers, sums: Scores) -> None:
    """Add each clause's fuzzy votes, times its weight, to the class `sums` (outputs, rows)."""
    for output in range(len(weights)):
        for clause in range(votes.shape[1]):
            lanes, weight = locate(votes, output, clause), weights[output, clause]
            for start in range(0, votes.shape[2], WORD_BITS):
                simd.add_scaled(locate(sums, output, start), locate(lanes, start), weight)


class VoteCache(NamedTuple):
    """One bank's votes on the current tile of 512 training steps.

    A lane that saturates at 0 overestimates its value. Its vote is still exact until more than
    `slack` literals have been excluded, and then the clause is recounted.
    """

    max_vote: int
    slack: int
    lanes: Integers  # (clauses, >= 512) max_vote + slack - false included literals
    remaining_slack: Integers  # (clauses,) how many more literals may be excluded before a recount
    is_saturated: Integers  # (clauses,) all of the clause's lanes are 0, and need no updates
    stale_clauses: Indices  # (1 + clauses,) a count, then the list of clauses to recount
    excluded_literals: Indices  # the input list of `_exclude_literals`
    scratch: Integers


@compile_inline
def _invalidate_if(cache: VoteCache, clause: int, is_stale: bool) -> None:
    """Queue `clause` for a recount if `is_stale`, without a branch."""
    stale_clauses = locate(cache.stale_clauses)
    stale_clauses[1 + stale_clauses[0]] = clause
    stale_clauses[0] += is_stale


@compile_inline
def _refresh_stale_clauses(
    cache: VoteCache, includes: PackedBits, bank: int, mask: Pointer, columns: PackedBits, tile: int
) -> None:
    """Recount the votes of the queued clauses on `tile`. Clauses outside `mask` vote 0."""
    for entry in range(locate(cache.stale_clauses)[0]):
        clause = locate(cache.stale_clauses)[1 + entry]
        top = (cache.max_vote + cache.slack) * (mask[clause >> 6] >> (clause & 63) & 1)
        words, lanes = locate_includes(includes, bank, clause), locate(cache.lanes, clause)
        status = _compute_tile_votes(words, columns, tile, lanes, top, locate(cache.scratch))
        locate(cache.is_saturated)[clause] = status == _FULL_OVERFLOW
        slack = columns.shape[1] if status == _NO_OVERFLOW else cache.slack
        locate(cache.remaining_slack)[clause] = slack
    locate(cache.stale_clauses)[0] = 0


@compile_inline
def _read_vote(cache: VoteCache, clause: int, offset: int) -> int:
    """Return a clause's cached vote at step `offset` of the current tile."""
    return int(max(0, locate(cache.lanes, clause)[offset] - cache.slack))


@compile_inline
def _exclude_literals(
    cache: VoteCache, clause: int, includes: Pointer, table: Pointer, offset: int, count: int
) -> None:
    """Exclude `cache.excluded_literals[:count]`, and update the votes from step `offset` on."""
    literals, lanes = locate(cache.excluded_literals), locate(cache.lanes, clause)
    for entry in range(count):
        includes[(literals[entry] >> 6) * TILE_WORDS] ^= 1 << (literals[entry] & 63)
    locate(cache.remaining_slack)[clause] -= count
    if locate(cache.remaining_slack)[clause] < 0:
        _invalidate_if(cache, clause, True)
    elif not locate(cache.is_saturated)[clause]:
        for entry in range(count):
            for row_word in range(offset >> 6, TILE_WORDS):
                false_rows = table[literals[entry] * TILE_WORDS + row_word]
                simd.add_masked(locate(lanes, row_word * WORD_BITS), false_rows, 1)


@compile_inline
def _sync_includes(
    cache: VoteCache,
    clause: int,
    includes: Pointer,
    table: Pointer,
    offset: int,
    states: Pointer,
    n_words: int,
) -> int:
    """Include the literals whose `states` flipped, and update the votes. Return the flip count."""
    n_flips = 0
    for word in range(n_words):
        flips = ~simd.mask_below(locate(states, word * WORD_BITS), 0) ^ includes[word * TILE_WORDS]
        if flips:
            includes[word * TILE_WORDS] ^= flips
            n_flips += simd.count_ones(flips)
            while flips and n_flips <= _MAX_INCREMENTAL_LITERALS:
                literal = word * WORD_BITS + simd.find_lowest_bit(flips)
                column, flips = locate(table, literal * TILE_WORDS), simd.clear_lowest_bit(flips)
                for row_word in range(offset >> 6, TILE_WORDS):
                    lanes = locate(cache.lanes, clause, row_word * WORD_BITS)
                    simd.subtract_planes(lanes, 1, column[row_word])
    locate(cache.remaining_slack)[clause] = min(locate(cache.remaining_slack)[clause], cache.slack)
    _invalidate_if(cache, clause, n_flips > _MAX_INCREMENTAL_LITERALS)
    return n_flips


class FuzzyRules(NamedTuple):
    max_features: int  # L: Type Ia stops including literals in a clause with this many features
    n_decrements: int  # Type Ib decrements this many positive and this many negated literals


@compile_inline
def _is_within_budget(includes: Pointer, rules: LearningRules, max_features: int) -> bool:
    """Return whether a clause includes literals of fewer than `max_features` distinct features."""
    n_bits, n_features = rules.n_literals >> 1, 0
    n_full_words, offset = n_bits >> 6, n_bits & 63
    for word in range((n_bits + 63) >> 6):
        positive = includes[word * TILE_WORDS] & mask_valid_bits(word, n_bits)
        negated = simd.shift_right(includes[(n_full_words + word) * TILE_WORDS], offset)
        if n_full_words + word + 1 < rules.n_words:
            negated |= includes[(n_full_words + word + 1) * TILE_WORDS] << 1 << (63 - offset)
        n_features += simd.count_ones(positive | negated)
    return n_features < max_features


@compile_inline
def _decrement_state(states: Pointer, literal: int, min_state: int) -> bool:
    """Decrement one automaton, saturating at `min_state`. Return whether it flipped to exclude."""
    state = states[literal]
    states[literal] = state - (state != min_state)
    return bool(state == 0)


@compile_inline
def _sample_literal_pair(key: int, index: int, n_bits: int) -> tuple[int, int]:
    """Return the indices of a random positive literal and of an independent negated one."""
    random_bits = draw_bits(key, index)
    return to_index(random_bits, n_bits), n_bits + to_index(random_bits << 32, n_bits)


@compile_inline
def _prefetch_states(
    n_bits: int, n_decrements: int, key: int, states: Integers, bank: int, block: int, clauses: int
) -> None:
    """Prefetch the states that Type Ib will decrement: in a large bank each is a cache miss."""
    while clauses:
        clause = block * WORD_BITS + simd.find_lowest_bit(clauses)
        clauses = simd.clear_lowest_bit(clauses)
        for index in range(n_decrements):
            positive, negated = _sample_literal_pair(draw_bits(key, clause), index, n_bits)
            simd.prefetch(locate(states, bank, clause, positive))
            simd.prefetch(locate(states, bank, clause, negated))


@compile_inline
def _prefetch_columns(columns: PackedBits, tile: int, offset: int) -> None:
    """Prefetch slice `offset` of 512 of a tile's columns, if the whole tile fits in the cache."""
    n_lines = columns.shape[1] >> 9
    if n_lines * TILE_BITS * WORD_BITS < _CACHE_BYTES // 2:
        for line in range(offset * (n_lines + 1), (offset + 1) * (n_lines + 1)):
            simd.prefetch(locate(columns, tile, line))


@compile_inline
def _decrement_random_literals(
    rules: LearningRules, n_pairs: int, key: int, states: Pointer, row: Pointer, out: Pointer
) -> int:
    """Apply fuzzy Type Ib. List the literals that flip to exclude in `out`; return their count."""
    n_bits, min_state, count = rules.n_literals >> 1, rules.min_state, 0
    if rules.fault == NO_FORGETTING:
        for index in range(2 * n_pairs):
            out[count] = literal = to_index(draw_bits(key, index), n_bits) + n_bits * (index & 1)
            if not row[literal >> 6] >> (literal & 63) & 1:
                count += _decrement_state(states, literal, min_state)
        return count
    for index in range(n_pairs):
        positive, negated = _sample_literal_pair(key, index, n_bits)
        out[count] = positive
        count += _decrement_state(states, positive, min_state)
        out[count] = negated
        count += _decrement_state(states, negated, min_state)
    return count


@compile_inline
def _update_voting_clause(
    rules: LearningRules, budget: int, type_i: int, states: Pointer, includes: Pointer, row: Pointer
) -> bool:
    """Apply fuzzy Type Ia if `type_i`, else Type II. Return whether any automaton flipped."""
    # These kinds read no random draws, so `states` is passed as a placeholder for them.
    if not type_i:
        return update_states(rules, TYPE_II, states, states, row, None)
    if _is_within_budget(includes, rules, budget):
        return update_states(rules, FUZZY_GROW, states, states, row, None)
    return update_states(rules, FUZZY_TRIM, states, states, row, None)


@compile_inline
def _update_bank(
    banks: ClauseBanks,
    rules: LearningRules,
    tables: RandomTables,
    fuzzy: FuzzyRules,
    cache: VoteCache,
    key: int,
    bank: int,
    error: float,
    clause_mask: Pointer,
    row: Pointer,
    table: Pointer,
    offset: int,
) -> tuple[int, int]:
    """Give feedback to each clause with probability `abs(error)`. Return (flips, changed clauses).

    `row` has the sample's literals, `table` the tile's columns, and `offset` the step in the tile.
    """
    for word in range(0, min(rules.n_words, WORD_BITS), TILE_WORDS):
        simd.prefetch(locate(row, word))
    n_flips = n_changed = 0
    for block in range(banks.polarities.shape[1]):
        selected = draw_mask(tables, draw_bits(key, ~block), abs(error)) & clause_mask[block]
        type_i = locate(banks.polarities, bank)[block] ^ -(error < 0)
        voting, pending = 0, selected
        while pending:
            lane, pending = simd.find_lowest_bit(pending), simd.clear_lowest_bit(pending)
            voting |= (_read_vote(cache, block * WORD_BITS + lane, offset) > 0) << lane

        type_ib, n_pairs = selected & type_i & ~voting, fuzzy.n_decrements
        if len(cache.lanes) * rules.n_literals > _CACHE_BYTES:
            n_bits = rules.n_literals >> 1
            _prefetch_states(n_bits, n_pairs, key, banks.states, bank, block, type_ib)
        while type_ib:
            lane, type_ib = simd.find_lowest_bit(type_ib), simd.clear_lowest_bit(type_ib)
            clause, out = block * WORD_BITS + lane, locate(cache.excluded_literals)
            states, clause_key = locate(banks.states, bank, clause), draw_bits(key, clause)
            count = _decrement_random_literals(rules, n_pairs, clause_key, states, row, out)
            if count:
                includes = locate_includes(banks.includes, bank, clause)
                _exclude_literals(cache, clause, includes, table, offset, count)
                n_flips, n_changed = n_flips + count, n_changed + 1

        voting &= type_i | -(rules.fault != NO_TYPE_II)
        while voting:
            lane, voting = simd.find_lowest_bit(voting), simd.clear_lowest_bit(voting)
            clause, is_type_i = block * WORD_BITS + lane, type_i >> lane & 1
            states = locate(banks.states, bank, clause)
            includes = locate_includes(banks.includes, bank, clause)
            if _update_voting_clause(rules, fuzzy.max_features, is_type_i, states, includes, row):
                n_flips += _sync_includes(
                    cache, clause, includes, table, offset, states, rules.n_words
                )
                n_changed += 1
    return n_flips, n_changed


@compile_kernel
def run_schedule(
    banks: ClauseBanks,
    rules: LearningRules,
    tables: RandomTables,
    fuzzy: FuzzyRules,
    cache: VoteCache,
    columns: PackedBits,
    batch: TrainingBatch,
    schedule: TrainingSchedule,
) -> None:
    """Train on or predict one row per step. `columns` and `batch.target_indices` are per step."""
    for bank in range(schedule.first_output, schedule.stop_output):
        weights, mask = locate(banks.weights, bank), locate(schedule.clause_masks, bank)
        n_trained = 0
        for step in range(len(schedule.steps)):
            tile, offset = step >> 9, step & (TILE_BITS - 1)
            if offset == 0:
                locate(cache.stale_clauses)[0] = 0
                for clause in range(len(cache.lanes)):
                    _invalidate_if(cache, clause, True)
            _refresh_stale_clauses(cache, banks.includes, bank, mask, columns, tile)
            _prefetch_columns(columns, tile + 1, offset)
            class_sum, row = 0, locate(schedule.steps)[step]
            for clause in range(len(cache.lanes)):
                class_sum += weights[clause] * _read_vote(cache, clause, offset)
            if row < 0:
                locate(schedule.class_sums, step)[bank] = class_sum
                continue

            target = locate(batch.vote_targets, locate(batch.target_indices)[step])[bank]
            error = compute_error(rules, target, class_sum)
            if error != 0:
                key = draw_bits(draw_bits(schedule.key, n_trained), bank)
                sample = mask, locate(batch.rows, row), locate(columns, tile), offset
                counts = _update_bank(banks, rules, tables, fuzzy, cache, key, bank, error, *sample)
                locate(schedule.churn, step)[0] += counts[0]
                locate(schedule.churn, step)[1] += counts[1]
            n_trained += 1
