"""Saving and loading machines as JSON and npz."""

import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tmdiag import ClassicTM, InputError
from tmdiag.base.errors import LimitError
from tmdiag.base.limits import Limits
from tmdiag.data.request import Request
from tmdiag.evaluation.preparation import prepare_study
from tmdiag.machine.models import BinaryTM, MultiClassTM, MultiOutputTM, RegressionTM
from tmdiag.machine.serialization import (
    import_machine,
    load_machine,
    read_description,
    save_machine,
)

X = np.random.default_rng(0).integers(0, 2, (200, 12))
Y = X[:, 0] + X[:, 1]
CASES = {
    "classic": (lambda: ClassicTM(12, 3, 9, 32767, 3.0, polarity="alternating"), Y),
    "patches": (lambda: MultiClassTM(9, (-3, 8), 3, (2, 3, 2), 3, 2, False, (1, 2)), Y),
    "binary": (lambda: BinaryTM(9, 9, 3, 12, negated_literals=False), X[:, 0]),
    "multilabel": (lambda: MultiOutputTM(9, 9, 3, 12, 2), X[:, :2]),
    "regression": (lambda: RegressionTM(9, 90, 3, 12), Y / 3),
}
# One clause, "bit 0 and not bit 1", for class 1. These files must open in every later release.
WEIGHTED = {"kind": "weighted", "states": [[[128, 0, 0, 255]]], "weights": [[-2], [3]]}
CLASSIC = {"kind": "classic", "nBits": 2, "teams": [[0] * 8, [1, 0, 0, 9, 0, 0, 0, 0]]}
BIT_PAIRS = [[0, 0], [0, 1], [1, 0], [1, 1]]


def make_npz(**arrays):
    file = io.BytesIO()
    np.savez_compressed(file, **arrays)
    return file.getvalue()


@pytest.mark.parametrize("suffix", [".json", ".npz"])
@pytest.mark.parametrize("is_trained", [True, False])
@pytest.mark.parametrize(("make_machine", "labels"), CASES.values(), ids=CASES)
def test_machine_round_trips_through_file(tmp_path, suffix, is_trained, make_machine, labels):
    machine, path = (
        make_machine().fit(X, labels, epochs=3 * is_trained),
        tmp_path / f"machine{suffix}",
    )
    save_machine(machine, path)
    assert list(tmp_path.iterdir()) == [path]
    for loaded in (load_machine(path), import_machine(str(path)), load_machine(path.read_bytes())):
        assert (type(loaded), loaded.settings) == (type(machine), machine.settings)
        assert loaded.is_untrained != is_trained
        np.testing.assert_array_equal(loaded.states, machine.states)
        np.testing.assert_array_equal(loaded.predict(X), machine.predict(X))


@pytest.mark.parametrize(("make_machine", "labels"), CASES.values(), ids=CASES)
def test_a_json_file_is_the_machine_of_a_request(tmp_path, make_machine, labels):
    machine = make_machine().fit(X, labels)
    save_machine(machine, tmp_path / "m.json")
    request = Request.from_json(b'{"machine": %s}' % (tmp_path / "m.json").read_bytes())
    exported = prepare_study(request, retrains=False).exported_machine
    np.testing.assert_array_equal(exported.score(X), machine.score(X))


@pytest.mark.parametrize("fields", [WEIGHTED, CLASSIC])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "npz"])
def test_format_version_1_loads_in_every_encoding(fields, encoding):
    fields = fields | {"formatVersion": 1}
    if encoding == "npz":
        arrays = {name: fields.pop(name) for name in fields.keys() & {"teams", "states", "weights"}}
        data = make_npz(machine=json.dumps(fields), **arrays)
    else:
        data = json.dumps(fields).encode(encoding)
    assert load_machine(data).predict(BIT_PAIRS).tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize(
    "arrays",
    [
        {"c": np.int8([[0, -1, -128, 127]]), "w": np.int16([[-2, 3]])},
        {"C": np.int8([[1, 0, -127, 127]]), "W": np.int32([[-2], [3]])},
    ],
    ids=["green_tsetlin", "pytsetlin"],
)
def test_the_npz_files_of_other_libraries_lack_t_and_s(arrays):
    machine = load_machine(make_npz(**arrays))
    assert machine.score(BIT_PAIRS).tolist() == [[0, 0], [0, 0], [-2, 3], [0, 0]]
    assert machine.settings.not_reproduced == ("T", "s")
    settings = load_machine(make_npz(**arrays), T=7, sValue=9).settings
    assert (settings.T, settings.s, settings.not_reproduced) == (7, 9, ())


class UnpicklingProbe:
    """Creates a file if it is unpickled."""

    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def make_torch_file():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps(UnpicklingProbe()))
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pickle.dumps(UnpicklingProbe()), "is a pickle.*save_machine"),
        (pickle.dumps(UnpicklingProbe(), 0), "neither npz nor JSON.*save_machine"),
        (make_torch_file(), "is a pickle.*save_machine"),
        (make_npz(c=np.array([UnpicklingProbe()]), w=[1]), "pickled objects"),
        (make_npz(X=[1], Y=[2]), r"holds the arrays \['X', 'Y'\]"),
        (make_npz(c=[1], w=[1])[:-30], "damaged"),
        (make_npz(c=[1], w=[1]), "states: must have a row"),
        (make_npz(c=np.int8([[0, 0]]), w=np.ones((2, 2))), r"weights: has shape \[2, 2\]"),
        (b"", "neither npz nor JSON"),
        (b"[" * 100_000, "neither npz nor JSON"),
        (b"[]", "one JSON object"),
        (b"{}", "nBits: is needed"),
    ],
    ids=range(12),
)
def test_invalid_file_is_rejected_without_unpickling(tmp_path, monkeypatch, data, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        load_machine(data)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"formatVersion": 2}, "newer release"),
        ({"weights": None}, "weights: is missing"),
        ({"weights": [[1.5], [1]]}, "weights, row 0, column 0: 1.5 is not a whole"),
        ({"weights": [[1]]}, "task: is needed"),
        ({"states": [[1, 2]]}, r"states: must be a non-empty array of shape \[bank"),
        ({"states": [[[1, 2, 3]]]}, r"states: has shape \[1, 1, 3\]"),
        ({"nStates": 200}, "states, row 0, column 3: 255 is not"),
        ({"nClauses": 10**9}, "states: has shape"),
        ({"nClasses": 10**9}, "weights: has shape"),
        ({"nBits": 10**9}, "states: has shape"),
        ({"coalesced": False}, "states: has shape"),
        ({"treshold": 3}, "treshold: unknown field"),
    ],
)
def test_invalid_description_is_rejected(changes, message):
    with pytest.raises(InputError, match=message):
        import_machine(WEIGHTED | changes)


def test_decompressed_size_over_limit_is_rejected():
    data = make_npz(c=np.zeros((1000, 1000), np.int8), w=np.ones((1000, 2), np.int16))
    with pytest.raises(LimitError):
        read_description(data, Limits({"bytes": 10 * len(data)}))


def test_unknown_suffix_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"\.json or \.npz"):
        save_machine(ClassicTM(2, 2, 2, 2, 2), tmp_path / "machine.pkl")
