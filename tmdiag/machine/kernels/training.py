"""The training loop of classic and weighted machines."""

from typing import NamedTuple

from tmdiag.base.arrays import Floats, Indices, Integers, PackedBits, Scores
from tmdiag.base.jit import compile_inline, compile_kernel
from tmdiag.machine.kernels import clauses, structs
from tmdiag.machine.kernels.feedback import update_output
from tmdiag.machine.kernels.rng import RandomTables, draw_bits, to_index, to_uniform
from tmdiag.machine.kernels.simd import Pointer, locate
from tmdiag.machine.kernels.structs import ClauseBanks, LearningRules, PatchBuffers, SampleBuffers


class TrainingBatch(NamedTuple):
    """Packed training rows. Row `r` has the target class sums `vote_targets[target_indices[r]]`."""

    rows: PackedBits  # (rows, words): literals, or for convolution the image
    target_indices: Indices  # (rows,) int64; in multiclass tasks, the labels
    vote_targets: Floats  # (distinct targets, outputs) float64


class TrainingSchedule(NamedTuple):
    """The work of one `run_schedule` call, and its output arrays."""

    steps: Indices  # (steps,) r trains on row r, and ~r predicts it
    key: int  # the random key, with one draw per training step
    first_output: int  # only range(first_output, stop_output) is evaluated and trained
    stop_output: int
    clause_masks: PackedBits  # (banks, clauses / 64): the clauses that are not dropped
    churn: Integers  # (steps, 3) accumulates the counts that `update_output` returns
    class_sums: Scores  # (steps, outputs), written at prediction steps


@compile_inline
def _clip_sum(rules: LearningRules, class_sum: int) -> float:
    return min(max(class_sum, rules.min_vote), rules.max_vote)


@compile_inline
def compute_error(rules: LearningRules, target: float, class_sum: int) -> float:
    """Return the normalized error in [-1, 1], whose magnitude is the feedback probability."""
    error = (target - _clip_sum(rules, class_sum)) * (1 / (rules.max_vote - rules.min_vote))
    return error * abs(error) if rules.squares_error else error


@compile_inline
def _list_output_pair(outputs: Pointer, start: int, stop: int, label: int, negative: int) -> int:
    """Write those of two classes in `range(start, stop)` to `outputs`, sorted. Return the count."""
    count = 0
    for output in (min(label, negative), max(label, negative)):
        outputs[count] = output
        count += (start <= output) & (output < stop)
    return count


@compile_inline
def _sample_focused_negative(rules: LearningRules, sums: Scores, label: int, bits: int) -> int:
    """Sample a class other than `label` in proportion to its error; `len(sums)` if all are 0."""
    total = 0.0
    for output in range(len(sums)):
        total += (output != label) * (_clip_sum(rules, locate(sums)[output]) - rules.min_vote)
    threshold, total, negative = to_uniform(bits) * total, 0.0, 0
    for output in range(len(sums)):
        total += (output != label) * (_clip_sum(rules, locate(sums)[output]) - rules.min_vote)
        negative += total <= threshold
    return negative


@compile_kernel
def run_schedule(
    banks: ClauseBanks,
    rules: LearningRules,
    tables: RandomTables,
    patches: PatchBuffers | None,
    buffers: SampleBuffers,
    literal_masks: PackedBits | None,
    batch: TrainingBatch,
    schedule: TrainingSchedule,
) -> None:
    """Train on or predict one row of `batch` at each step of `schedule`.

    `literal_masks` (banks + 1, words) marks the undropped literals. Prediction uses its last row.
    """
    n_outputs, n_blocks = banks.polarities.shape
    includes, is_coalesced = banks.includes, len(banks.states) == 1
    start, stop = schedule.first_output, schedule.stop_output
    outputs, class_sums = locate(buffers.outputs), locate(buffers.class_sums)
    n_trained = 0
    for step in range(len(schedule.steps)):
        row = locate(schedule.steps)[step]
        is_training = row >= 0
        row = row if is_training else ~row
        label, literals = locate(batch.target_indices)[row], locate(batch.rows, row)
        targets, key = locate(batch.vote_targets, label), draw_bits(schedule.key, n_trained)
        n_trained += is_training

        # The sampled outputs are unpredictable, so they are listed without branches.
        if is_training and rules.negatives == structs.ONE_NEGATIVE:
            negative = to_index(key, n_outputs - 1)
            count = _list_output_pair(outputs, start, stop, label, negative + (negative >= label))
        else:
            count = 0
            for output in range(start, stop):
                outputs[count] = output
                if is_training and rules.negatives == structs.SAMPLED_NEGATIVES:
                    is_sampled = to_uniform(draw_bits(key, ~output)) < rules.negative_rate
                    count += is_sampled | (targets[output] == rules.max_vote)
                else:
                    count += 1

        if patches is not None:  # noqa: SIM102  numba prunes this branch only if it stands alone
            if count:
                clauses.extract_patches(literals, patches)
        for index in range(count):
            output, total = outputs[index], 0
            bank = 0 if is_coalesced else output
            clause_outputs = locate(buffers.clause_outputs, bank)
            clause_mask = locate(schedule.clause_masks, bank)
            mask_row = bank if is_training else len(banks.states)
            mask = clauses.locate_literal_mask(literal_masks, mask_row)
            for block in range(n_blocks):
                if index == 0 or not is_coalesced:
                    firing = clauses.evaluate_block(includes, patches, bank, literals, block, mask)
                    firing &= clause_mask[block]
                    if not is_training and not rules.empty_clause_fires:
                        firing = clauses.filter_by_length(includes, bank, block, firing, 1)
                    clause_outputs[block] = firing
                total += clauses.sum_block_votes(banks, rules, output, block, clause_outputs[block])
            class_sums[output] = total
            if not is_training:
                locate(schedule.class_sums, step)[output] = total
        if not is_training:
            continue

        if rules.negatives == structs.FOCUSED_NEGATIVE:
            negative = _sample_focused_negative(rules, buffers.class_sums, label, key)
            count = _list_output_pair(outputs, start, stop, label, negative)
        churn = locate(schedule.churn, step)
        for index in range(count):
            output = outputs[index]
            bank = 0 if is_coalesced else output
            error = compute_error(rules, targets[output], class_sums[output])
            if error != 0:
                clause_outputs = locate(buffers.clause_outputs, bank)
                mask = clauses.locate_literal_mask(literal_masks, bank)
                sample = clause_outputs, locate(schedule.clause_masks, bank), literals, 0, mask
                counts = update_output(banks, rules, tables, patches, key, output, error, *sample)
                churn[0] += counts[0]
                churn[1] += counts[1]
                churn[2] += counts[2]
