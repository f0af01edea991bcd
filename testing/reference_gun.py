"""A classic Tsetlin gun as a bot's author would write one, optionally with a common fault.

It shares no code with tmdiag's engine, so that fixes are verified on an independent machine.
"""

import numba
import numpy as np

GUN_FAULTS = (
    *("argmax-from-zero", "no-forgetting", "no-type-ii"),
    *("reset-each-round", "swapped-polarity", "wrong-tick"),
)


class ReferenceGun:
    """Takes the `machine` of a request. Its clauses vote for their class in the first half."""

    def __init__(self, n_bits, machine, fault=None, seed=0):
        settings = {"kind": "classic", "nClauses": 40, "nStates": 64, "s": 3.0} | machine
        if unknown := settings.keys() - {"kind", "nClasses", "nClauses", "nStates", "s", "T"}:
            raise ValueError(f"unsupported machine settings: {sorted(unknown)}")
        assert settings["kind"] == "classic"
        assert fault in (None, *GUN_FAULTS)
        self.fault, self.n_bins = fault, settings["nClasses"]
        threshold = settings.get("T") or settings["nClauses"] / 2
        self._parameters = settings["nStates"], float(settings["s"]), float(threshold)
        self.states = np.zeros((self.n_bins, settings["nClauses"], 2 * n_bits), np.int16)
        _set_seed(seed)

    def predict_and_train(self, samples):
        """Return each tick's guess factor. Train on a wave once it resolves or its round ends."""
        literals = np.hstack([samples["bits"], 1 - samples["bits"]]).astype(np.int16)
        bins = np.minimum(self.n_bins - 1, (samples["labels"] + 1) * self.n_bins // 2).astype(int)
        aims, pending_waves = [], []
        for row, (round_index, tick) in enumerate(
            zip(samples["rounds"], samples["order"], strict=True)
        ):
            is_new_round = row and round_index != samples["rounds"][row - 1]
            resolved_waves = [
                wave
                for wave in pending_waves
                if is_new_round or samples["resolvedAt"][wave] <= tick
            ]
            pending_waves = [wave for wave in pending_waves if wave not in resolved_waves] + [row]
            for wave in resolved_waves:
                self._train_sample(
                    literals[row if self.fault == "wrong-tick" else wave], bins[wave]
                )
            if is_new_round and self.fault == "reset-each-round":
                self.states[:] = 0
            aims.append(self._predict_bin(literals[row]))
        return (2 * np.array(aims) + 1) / self.n_bins - 1

    def _predict_bin(self, literals):
        votes = _compute_class_sums(self.states, literals)
        if self.fault == "argmax-from-zero":
            return votes.argmax() if votes.max() > 0 else 0
        return votes.argmin() if self.fault == "swapped-polarity" else votes.argmax()

    def _train_sample(self, literals, label):
        use_forgetting, use_type_ii = self.fault != "no-forgetting", self.fault != "no-type-ii"
        _apply_feedback(
            self.states, literals, label, *self._parameters, use_forgetting, use_type_ii
        )


@numba.njit
def _set_seed(seed):
    np.random.seed(seed)


@numba.njit
def _compute_clause_outputs(team, literals, empty_output):
    outputs = np.empty(len(team), np.int64)
    for clause_index, clause in enumerate(team):
        max_state = max_false_state = np.int16(0)
        for k in range(len(clause)):
            max_state, max_false_state = (
                max(max_state, clause[k]),
                max(max_false_state, clause[k] * (1 - literals[k])),
            )
        outputs[clause_index] = max_false_state == 0 if max_state else empty_output
    return outputs


@numba.njit
def _sum_votes(outputs):
    return 2 * outputs[: len(outputs) // 2].sum() - outputs.sum()


@numba.njit
def _compute_class_sums(states, literals):
    return np.array([_sum_votes(_compute_clause_outputs(team, literals, False)) for team in states])


@numba.njit
def _apply_feedback(states, literals, label, n_states, s, threshold, use_forgetting, use_type_ii):
    for class_index, team in enumerate(states):
        outputs = _compute_clause_outputs(team, literals, True)
        scaled_sum = max(-1.0, min(1.0, _sum_votes(outputs) / threshold))
        probability = (1 - scaled_sum) / 2 if class_index == label else (1 + scaled_sum) / 2
        for clause_index, clause in enumerate(team):
            if np.random.random() >= probability:
                continue
            if (clause_index < len(team) // 2) == (class_index == label):
                _apply_type_i_feedback(
                    clause, literals, outputs[clause_index], n_states, s, use_forgetting
                )
            elif outputs[clause_index] and use_type_ii:
                clause += 1 - literals  # it fired, so none of its false literals is included


@numba.njit
def _apply_type_i_feedback(clause, literals, fired, n_states, s, use_forgetting):
    """Apply Type I feedback, skipping geometrically between its events of probability 1 / s."""
    rate = -np.log1p(-1 / s) if s > 1 else np.inf
    next_event = int(np.random.exponential() / rate)
    for k in range(len(clause)):
        if k != next_event:
            clause[k] = min(n_states, clause[k] + fired * literals[k])
            continue
        next_event += 1 + int(np.random.exponential() / rate)
        if not literals[k] or (use_forgetting and not fired):
            clause[k] = max(-n_states, clause[k] - 1)
