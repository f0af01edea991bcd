import io
import tracemalloc
import zipfile

import numpy as np
import pytest

from tmdiag.base.errors import InputError, LimitError
from tmdiag.base.limits import Limits
from tmdiag.data.sources import read_request
from tmdiag.evaluation.preparation import prepare_study

rng = np.random.RandomState(2)
BITS, LABELS = rng.randint(2, size=(40, 12)), rng.randint(3, size=40)


def write_npz(**arrays):
    file = io.BytesIO()
    np.savez_compressed(file, **arrays)
    return file.getvalue()


@pytest.mark.parametrize(
    "arrays",
    [
        {"bits": BITS, "labels": LABELS},
        {"X": BITS.astype(bool), "Y": LABELS[:, None]},
        {"arr_0": BITS.astype(">f4"), "arr_1": LABELS.astype(float)},
        {"x_train": np.asfortranarray(BITS.reshape(40, 3, 4)), "y_train": LABELS.astype("u4")},
        {"lits": np.c_[BITS, 1 - BITS], "labels": np.array([b"a", b"b", b"c"])[LABELS]},
        {"packed_bits": np.packbits(BITS, axis=1), "nBits": 12, "labels": LABELS},
        {**{f"b{k}": BITS[:, k] for k in range(12)}, "class": LABELS},
    ],
)
def test_conventional_array_names_are_recognized(arrays):
    samples = prepare_study(read_request(write_npz(**arrays))).samples
    assert (samples.bits.tolist(), samples.labels.tolist()) == (BITS.tolist(), LABELS.tolist())


def test_time_columns_and_evaluation_set_are_read_from_one_file():
    data = write_npz(
        X=BITS[:30], y=LABELS[:30], order=np.arange(30), X_test=BITS[30:], y_test=LABELS[30:]
    )
    study = prepare_study(read_request(data))
    assert study.dependence.arrangement == "stated order"
    assert study.eval_samples.bits.tolist() == BITS[30:].tolist()


def test_measurements_are_encoded_like_a_table():
    request = read_request(write_npz(X=BITS[:, :2] * 2.5, y=LABELS, order=np.arange(40)))
    assert request.spec.names == ["x[0] > 0", "x[1] > 0"]
    assert request.samples.order.tolist() == list(range(40))


def write_npz_with_false_shape():
    member, file = io.BytesIO(), io.BytesIO()
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(member, header)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("bits.npy", member.getvalue())
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (write_npz(bits=np.array([{}, {}]), labels=LABELS), "bits: holds pickled objects"),
        (write_npz(bits=BITS * 1j, labels=LABELS), "complex"),
        (write_npz(bits=BITS, labels=LABELS)[:-30], "damaged"),
        (write_npz(bits=BITS, labels=LABELS[1:]), "39 entries for 40 rows"),
        (write_npz(bits=BITS, labels=LABELS, ordre=LABELS), "unknown arrays 'ordre'"),
        (write_npz(bits=BITS + np.eye(40, 12, 11), labels=LABELS * 0, X_test=BITS), "labels"),
        (write_npz(packedBits=np.packbits(BITS, axis=1), nBits=30, labels=LABELS), "shape"),
        (write_npz(), "no rows"),
        (write_npz_with_false_shape(), "claims the shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_files_are_rejected(data, message):
    with pytest.raises(InputError, match=message):
        prepare_study(read_request(data))


def test_sizes_are_checked_before_decompression():
    data = write_npz(bits=np.zeros((20_000, 1000), np.uint8), labels=np.zeros(20_000))
    tracemalloc.start()
    try:
        with pytest.raises(LimitError, match="bytes"):
            read_request(data, limits=Limits({"bytes": 10**6}))
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()
