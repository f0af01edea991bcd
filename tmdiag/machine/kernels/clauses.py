"""Clause outputs and class sums, for one sample in training and for many rows in prediction.

A literal's *column* has a bit per row, or in convolution a bit per patch. A clause is matched
against all of those at once, by ANDing the columns of its included literals.
"""

from tmdiag.base.arrays import Integers, PackedBits, Scores
from tmdiag.base.jit import compile_inline, compile_kernel
from tmdiag.machine.kernels import simd
from tmdiag.machine.kernels.packing import mask_valid_bits, read_mask_word
from tmdiag.machine.kernels.rng import draw_bits, to_index
from tmdiag.machine.kernels.simd import TILE_WORDS, WORD_BITS, Pointer, Tile, locate, shift_right
from tmdiag.machine.kernels.structs import ClauseBanks, LearningRules, PatchBuffers


@compile_inline
def locate_includes(includes: PackedBits, bank: int, clause: int) -> Pointer:
    """Return a pointer to a clause's include mask, whose words have a stride of `TILE_WORDS`."""
    return locate(includes, bank, clause >> 3, 0, clause & 7)


@compile_inline
def locate_literal_mask(literal_masks: PackedBits | None, bank: int) -> Pointer:
    """Return a pointer to a bank's mask of undropped literals. None is compiled away."""
    if literal_masks is None:
        return None
    return locate(literal_masks, bank)


@compile_inline
def filter_by_length(includes: PackedBits, bank: int, block: int, clauses: int, length: int) -> int:
    """Return the subset of the mask `clauses` that includes at least `length` literals."""
    long_clauses = 0
    while clauses:
        lane, clauses = simd.find_lowest_bit(clauses), simd.clear_lowest_bit(clauses)
        words, n_included = locate_includes(includes, bank, block * WORD_BITS + lane), 0
        for word in range(includes.shape[2]):
            n_included += simd.count_ones(words[word * TILE_WORDS])
        long_clauses |= (n_included >= length) << lane
    return long_clauses


@compile_inline
def _match_columns(
    includes: PackedBits, bank: int, clause: int, columns: PackedBits, start: int, mask: Pointer
) -> Tile:
    """AND the columns of a clause's included literals in `mask`, on the tile at word `start`."""
    words = locate_includes(includes, bank, clause)
    matches = simd.load_tile(locate(columns, len(columns) - 1, start))
    for word in range(includes.shape[2]):
        included = words[word * TILE_WORDS] & read_mask_word(mask, word)
        while included:
            literal = word * WORD_BITS + simd.find_lowest_bit(included)
            matches = matches & simd.load_tile(locate(columns, literal, start))
            included = simd.clear_lowest_bit(included)
    return matches


@compile_inline
def _match_row(
    includes: PackedBits, bank: int, group: int, literals: Pointer, literal_mask: Pointer
) -> int:
    """Return a mask of those of a group's eight clauses that include no false literal."""
    tiles, violations = locate(includes, bank, group), simd.broadcast(0)
    for word in range(includes.shape[2]):
        is_false = simd.broadcast(~literals[word] & read_mask_word(literal_mask, word))
        violations = violations | (simd.load_tile(locate(tiles, word * TILE_WORDS)) & is_false)
    return int(simd.mask_zero_words(violations))


@compile_inline
def _match_patches(
    includes: PackedBits, bank: int, group: int, patches: PatchBuffers, literal_mask: Pointer
) -> int:
    """Fill `patches.matches` for a group's eight clauses. Return a mask of those with a match."""
    outputs = 0
    for lane in range(TILE_WORDS):
        clause = group * TILE_WORDS + lane
        for start in range(0, patches.matches.shape[2], TILE_WORDS):
            matches = _match_columns(includes, bank, clause, patches.columns, start, literal_mask)
            simd.store_tile(locate(patches.matches, bank, clause, start), matches)
            outputs |= (simd.mask_zero_words(matches) != simd.ALL_WORDS) << lane
    return outputs


@compile_inline
def evaluate_block(
    includes: PackedBits,
    patches: PatchBuffers | None,
    bank: int,
    literals: Pointer,
    block: int,
    literal_mask: Pointer,
) -> int:
    """Return the outputs of a block of 64 clauses on one sample. Empty clauses output 1."""
    outputs = 0
    for group in range(block * TILE_WORDS, min(includes.shape[1], (block + 1) * TILE_WORDS)):
        if patches is None:
            group_outputs = _match_row(includes, bank, group, literals, literal_mask)
        else:
            group_outputs = _match_patches(includes, bank, group, patches, literal_mask)
        outputs |= group_outputs << (group & 7) * TILE_WORDS
    return outputs


@compile_inline
def sum_block_votes(
    banks: ClauseBanks, rules: LearningRules, output: int, block: int, clauses: int
) -> int:
    """Return the sum of the weights for `output` of a block's clauses in the mask `clauses`."""
    if rules.has_unit_weights:
        n_positive = simd.count_ones(clauses & locate(banks.polarities, output)[block])
        return int(2 * n_positive - simd.count_ones(clauses))
    return int(simd.sum_masked(locate(banks.weights, output, block * WORD_BITS), clauses))


@compile_inline
def _read_unaligned_word(words: Pointer, start_bit: int) -> int:
    """Read 64 bits from any bit offset. `words` must end in a padding word."""
    index, offset = start_bit >> 6, start_bit & 63
    return int(shift_right(words[index], offset) | (words[index + 1] << 1 << (63 - offset)))


@compile_inline
def _copy_bits(source: Pointer, from_bit: int, target: Pointer, to_bit: int, n_bits: int) -> None:
    """OR a run of `n_bits` bits into `target`, which must end in a padding word."""
    for start in range(0, n_bits, WORD_BITS):
        word = _read_unaligned_word(source, from_bit + start) & mask_valid_bits(0, n_bits - start)
        index, offset = (to_bit + start) >> 6, to_bit & 63
        target[index] |= word << offset
        target[index + 1] |= shift_right(shift_right(word, 1), 63 - offset)


@compile_inline
def extract_patches(image: Pointer, patches: PatchBuffers) -> None:
    """Fill the pixel literals of `patches.columns` (im2col) from a packed (C, H, W) image."""
    columns, strip = patches.columns, locate(patches.strip)
    grid_width = patches.width - patches.patch_width + 1
    patch_mask = locate(columns, len(columns) - 1)
    has_negations = len(columns) - 1 > patches.n_features
    for channel in range(patches.channels):
        for x in range(patches.patch_width):
            for word in range(len(patches.strip)):
                strip[word] = 0
            for y in range(patches.height):
                start = (channel * patches.height + y) * patches.width + x
                _copy_bits(image, start, strip, y * grid_width, grid_width)
            for y in range(patches.patch_height):
                pixel = (y * patches.patch_width + x) * patches.channels + channel
                feature = patches.n_position_bits + pixel
                for word in range((patches.n_patches + 63) >> 6):
                    bits = _read_unaligned_word(strip, y * grid_width + word * WORD_BITS)
                    locate(columns, feature)[word] = bits & patch_mask[word]
                    if has_negations:
                        negation = patches.n_features + feature
                        locate(columns, negation)[word] = ~bits & patch_mask[word]


@compile_inline
def _sample_set_bit(words: Pointer, n_words: int, random_bits: int) -> int:
    """Return the index of a uniformly chosen set bit of `words`."""
    n_set_bits = 0
    for word in range(n_words):
        n_set_bits += simd.count_ones(words[word])
    rank, word = to_index(random_bits, n_set_bits), 0
    while rank >= simd.count_ones(words[word]):
        rank -= simd.count_ones(words[word])
        word += 1
    bits = words[word]
    for _ in range(rank):
        bits = simd.clear_lowest_bit(bits)
    return int(word * WORD_BITS + simd.find_lowest_bit(bits))


@compile_inline
def sample_patches(patches: PatchBuffers, key: int, bank: int, block: int, clauses: int) -> None:
    """Copy a random matching patch of each clause in the mask to `patches.sampled_literals`."""
    n_literals, n_words = len(patches.columns) - 1, patches.columns.shape[1]
    while clauses:
        clause = block * WORD_BITS + simd.find_lowest_bit(clauses)
        clauses = simd.clear_lowest_bit(clauses)
        matches = locate(patches.matches, bank, clause)
        patch = _sample_set_bit(matches, n_words, draw_bits(key, clause))
        for start in range(0, n_literals, WORD_BITS):
            literals = 0
            for literal in range(min(start + WORD_BITS, n_literals) - 1, start - 1, -1):
                bit = locate(patches.columns, literal)[patch >> 6] >> (patch & 63)
                literals = literals << 1 | bit & 1
            locate(patches.sampled_literals, clause)[start >> 6] = literals


@compile_kernel
def evaluate_columns(includes: PackedBits, columns: PackedBits, outputs: PackedBits) -> None:
    """Fill the clause `outputs` (banks, clauses, row words) from literal columns."""
    for bank in range(outputs.shape[0]):
        for clause in range(outputs.shape[1]):
            for start in range(0, outputs.shape[2], TILE_WORDS):
                matches = _match_columns(includes, bank, clause, columns, start, None)
                simd.store_tile(locate(outputs, bank, clause, start), matches)


@compile_kernel
def evaluate_images(
    includes: PackedBits, patches: PatchBuffers, images: PackedBits, outputs: PackedBits
) -> None:
    """Fill the zeroed clause `outputs` (banks, clauses, row words) from packed images."""
    for row in range(len(images)):
        extract_patches(locate(images, row), patches)
        for bank in range(outputs.shape[0]):
            for group in range(includes.shape[1]):
                group_outputs = _match_patches(includes, bank, group, patches, None)
                for lane in range(min(TILE_WORDS, outputs.shape[1] - group * TILE_WORDS)):
                    bit = (group_outputs >> lane) & 1
                    locate(outputs, bank, group * TILE_WORDS + lane)[row >> 6] |= bit << (row & 63)


@compile_kernel
def clear_empty_clauses(includes: PackedBits, outputs: PackedBits) -> None:
    """Zero the `outputs` (banks, clauses, row words) of clauses that include no literal."""
    for bank in range(outputs.shape[0]):
        for clause in range(outputs.shape[1]):
            words, word = locate_includes(includes, bank, clause), 0
            while word < includes.shape[2] and not words[word * TILE_WORDS]:
                word += 1
            if word == includes.shape[2]:
                for row_word in range(outputs.shape[2]):
                    outputs[bank, clause, row_word] = 0


@compile_kernel
def accumulate_votes(clause_outputs: PackedBits, weights: Integers, sums: Scores) -> None:
    """Add each clause's weight to the class `sums` (outputs, rows) on the rows where it fires."""
    for output in range(len(weights)):
        bank = output if len(clause_outputs) > 1 else 0
        for clause in range(clause_outputs.shape[1]):
            row_mask, weight = locate(clause_outputs, bank, clause), weights[output, clause]
            for word in range(clause_outputs.shape[2]):
                simd.add_masked(locate(sums, output, word * WORD_BITS), row_mask[word], weight)
