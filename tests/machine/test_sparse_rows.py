"""Dense and sparse input give the same machine, and sparse input is never made dense."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse

from tests.machine.support import FACTORIES, X, Y, hash_machine, make_prequential_schedule
from tmdiag import ClassicTM, InputError


@pytest.mark.parametrize("make_machine", FACTORIES.values(), ids=FACTORIES)
@pytest.mark.parametrize("max_packed_bytes", [0, 2**25])
def test_sparse_and_dense_rows_give_identical_results(monkeypatch, make_machine, max_packed_bytes):
    monkeypatch.setattr("tmdiag.machine.training._MAX_PACKED_BYTES", max_packed_bytes)
    rows = np.random.default_rng(0).permutation(300)

    def train_and_hash(bits):
        machine = make_machine(1).fit(bits, Y)
        results = machine.run_schedule(
            machine.prepare_batch(bits, Y), make_prequential_schedule(rows)
        )
        return hash_machine(machine), [array.tolist() for array in (*results, machine.score(bits))]

    assert train_and_hash(sparse.coo_array(X)) == train_and_hash(X)


def test_wide_sparse_rows_are_not_packed_all_at_once():
    n_rows, n_bits = 10_000, 100_000
    labels = np.arange(n_rows) % 2
    bits = sparse.csr_array((np.ones(n_rows), labels, np.arange(n_rows + 1)), (n_rows, n_bits))
    machine = ClassicTM(n_bits, 2, 2, 10, 3, seed=1).fit(bits[:2], labels[:2])
    tracemalloc.start()
    machine.fit(bits, labels)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < n_rows * n_bits / 8 / 2


@pytest.mark.parametrize("convert", [np.uint8, sparse.csr_array])
@pytest.mark.parametrize("position", [(0, 0), (2050, 69), (2099, 64), (2099, 69)])
def test_non_binary_value_is_reported_with_row_and_column(convert, position):
    bits = np.zeros((2100, 70), np.uint8)
    bits[position] = 2
    with pytest.raises(InputError, match="2 is not a bit") as error:
        ClassicTM(70, 2, 2, 10, 3).predict(convert(bits))
    assert (error.value.row, error.value.column) == position


def test_explicit_zeros_and_duplicate_entries_follow_scipy_semantics():
    machine = FACTORIES["fuzzy"](1).fit(X, Y)
    bits = sparse.csr_array(([1, 0, 0.5, 0.5], [70, 1, 0, 0], [0, 2, 4]), (2, 289))
    assert np.array_equal(machine.clause_outputs(bits), machine.clause_outputs(bits.toarray()))
    assert bits.nnz == 4
    with pytest.raises(InputError, match="outside its 289 columns"):
        machine.predict(sparse.csr_array(([1], [289], [0, 1]), (1, 289)))
