"""The fuzzy-pattern machine against Tsetlin.jl: python -m benchmarks.fuzzy PATH/src/Tsetlin.jl

Needs `julia` on the PATH and Debian's dataset-fashion-mnist. Further arguments pick cases by a part
of their names. Both sides have the same settings and epochs, on one thread, in CPU seconds and
without compiling. Training leaves out building the machine and packing the rows. Its time and
accuracy are means over as many fits as start in a second, up to ten. Prediction is the best of
five; it leaves packing out for Tsetlin.jl but not for us. Documents are given to us as a sparse
matrix, and Tsetlin.jl uses its index on them. AVX2 compiles both sides for Haswell. A target is met
only if our accuracy is within two points of theirs, or above. Each of its models is also exported
by the lines in docs/importing.md, and must give us the same class sums.
The last rows are wall time for `fit`, packing included: the best of five, on one thread and on two.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

import llvmlite.binding as llvm
import numpy as np
from scipy import sparse

import tmdiag
from benchmarks.peers import AVX2, Timing
from benchmarks.table import BenchmarkRow, print_table
from testing import datasets

_ROOT = Path(__file__).parents[1]
_PARTS = "X", "Y", "test_X", "test_Y"
_ACCURACY_TOLERANCE = 0.02


@dataclass(frozen=True)
class Case:
    load: Callable[[], tuple[np.ndarray, ...]]
    settings: tuple[int, int, int, int, int]
    """Clauses, T, S, L and LF."""
    epochs: int
    is_sparse: bool = False

    def create_machine(
        self, X: np.ndarray, Y: np.ndarray, threads: int, seed: int = 0
    ) -> tmdiag.FuzzyTM:
        machine = tmdiag.FuzzyTM(X.shape[1], int(Y.max()) + 1, *self.settings, seed=seed)
        machine.threads = threads
        return machine


def _load_fashion_mnist() -> tuple[np.ndarray, ...]:
    return *datasets.read_fashion_mnist_images(
        "train", 60_000, (0, 127)
    ), *datasets.read_fashion_mnist_images("t10k", 10_000, (0, 127))


def _generate_documents() -> tuple[np.ndarray, ...]:
    """Bags of about 110 out of 20,000 words, with Zipf frequencies. Four topics favour some."""
    rng = np.random.RandomState(2)
    probabilities = np.where(rng.rand(4, 20_000) < 0.05, 5, 1) * 14 / np.arange(20, 20_020)
    Y = rng.randint(4, size=7000).astype(np.uint8)
    X = np.array([rng.rand(20_000) < probabilities[topic] for topic in Y], np.uint8)
    return X[:5000], Y[:5000], X[5000:], Y[5000:]


def _generate_planted_samples() -> tuple[np.ndarray, ...]:
    rule = datasets.make_planted_workload(30_000)
    Y = np.where(np.arange(30_000) % 5, rule.Y, np.roll(rule.Y, 1))
    return rule.X, Y.astype(np.uint8), rule.test_X, rule.test_Y.astype(np.uint8)


CASES = {
    "Fashion-MNIST, 20 clauses": Case(_load_fashion_mnist, (20, 20, 200, 150, 75), 3),
    "Fashion-MNIST, 200 clauses": Case(_load_fashion_mnist, (200, 63, 200, 150, 75), 2),
    "20,000 words, 20 clauses": Case(
        _generate_documents, (20, 40, 1000, 64, 64), 8, is_sparse=True
    ),
    "20,000 words, 200 clauses": Case(
        _generate_documents, (200, 80, 1000, 64, 64), 4, is_sparse=True
    ),
    "49 noisy bits, 40 clauses": Case(_generate_planted_samples, (40, 20, 12, 8, 2), 5),
}


def _iter_rows(library: str, names: list[str]) -> Iterator[BenchmarkRow]:
    has_avx512 = llvm.get_host_cpu_features().get("avx512bw")
    builds = {"AVX-512": False, "AVX2": True} if has_avx512 else {"this CPU": False}
    lines = re.findall(r"```julia\n(.*?)```", (_ROOT / "docs/importing.md").read_text(), re.DOTALL)
    for name in names:
        case, data = CASES[name], CASES[name].load()
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "export.jl").write_text(lines[0])
            for part, array in zip(_PARTS, data, strict=True):
                array.tofile(Path(directory, part))
            arguments = directory, case.is_sparse, data[0].shape[1], *case.settings, case.epochs
            julia = Path(__file__).with_suffix(".jl"), library, *arguments
            pairs = {
                build: (
                    _run_timed_process(
                        sys.executable, "-m", __spec__.name, "--ours", directory, name, avx2=avx2
                    ),
                    _run_timed_process(
                        "julia", "-O3", "-t1", "-C", "haswell" if avx2 else "native", *julia
                    ),
                )
                for build, avx2 in builds.items()
            }
            class_sums = tmdiag.load_machine(Path(directory, "machine.json")).score(data[2])
            if not np.array_equal(
                class_sums.ravel(), np.fromfile(Path(directory, "sums"), np.int32)
            ):
                raise SystemExit(f"{name}: the exported machine gives other class sums")
        yield _compare(f"Fuzzy training, {name}", pairs, "seconds")
        yield _compare(f"Fuzzy prediction, {name}", pairs, "predict_seconds")
    yield from (
        _measure_thread_speedup(name) for name in names if CASES[name].load is _load_fashion_mnist
    )


def _run_timed_process(*command: object, avx2: bool = False) -> Timing:
    environment = os.environ | (AVX2 if avx2 else {})
    output = subprocess.check_output(list(map(str, command)), cwd=_ROOT, env=environment)
    return Timing(*map(float, output.split()))


def _compare(title: str, pairs: dict[str, tuple[Timing, Timing]], clock: str) -> BenchmarkRow:
    seconds = {build: [getattr(side, clock) for side in pair] for build, pair in pairs.items()}
    (tmdiag_seconds, peer_seconds), (timing, peer) = (
        next(iter(seconds.values())),
        next(iter(pairs.values())),
    )
    ratios = ", ".join(f"{b / a:.1f} times with {build}" for build, (a, b) in seconds.items())
    measured = f"{ratios}: {tmdiag_seconds * 1e3:,.2f} ms against {peer_seconds * 1e3:,.2f}"
    if clock == "seconds":
        measured += f"; accuracy {timing.accuracy:.1%} against {peer.accuracy:.1%}"
    is_met = (
        peer_seconds / tmdiag_seconds >= 2
        and timing.accuracy >= peer.accuracy - _ACCURACY_TOLERANCE
    )
    return BenchmarkRow(title, measured, "2 times", is_met)


def _measure_seconds(
    action: Callable[[], object], clock: Callable[[], float] = time.process_time
) -> float:
    start = clock()
    action()
    return clock() - start


def _measure_thread_speedup(name: str) -> BenchmarkRow:
    case, (X, Y, *_) = CASES[name], CASES[name].load()

    def measure_wall_seconds(threads: int) -> float:
        machine = case.create_machine(X, Y, threads)
        return _measure_seconds(lambda: machine.fit(X, Y, epochs=case.epochs), time.perf_counter)

    serial_seconds, parallel_seconds = np.min(
        [(measure_wall_seconds(1), measure_wall_seconds(2)) for _ in range(5)], axis=0
    )
    measured = f"{serial_seconds / parallel_seconds:.2f} times one: "
    measured += f"{parallel_seconds * 1e3:,.0f} ms against {serial_seconds * 1e3:,.0f}"
    return BenchmarkRow(
        f"Two threads, {name}",
        measured,
        "1.8 times",
        bool(serial_seconds / parallel_seconds >= 1.8),
    )


def _measure_tmdiag(directory: str, case: Case) -> tuple[float, float, float]:
    X, Y, test_X, test_Y = (np.fromfile(Path(directory, part), np.uint8) for part in _PARTS)
    X, test_X = X.reshape(len(Y), -1), test_X.reshape(len(test_Y), -1)
    if case.is_sparse:
        X, test_X = sparse.csr_array(X), sparse.csr_array(test_X)
    case.create_machine(X, Y, 1).fit(X[:100], Y[:100])  # compiles
    training_seconds, accuracies = [], []
    while len(training_seconds) < 10 and sum(training_seconds) < 1:
        machine = case.create_machine(X, Y, 1, seed=len(training_seconds))
        epoch = partial(machine.train_epoch, machine.prepare_batch(X, Y))
        training_seconds.append(sum(_measure_seconds(epoch) for _ in range(case.epochs)))
        accuracies.append((machine.predict(test_X) == test_Y).mean())
    prediction_seconds = min(_measure_seconds(partial(machine.predict, test_X)) for _ in range(5))
    return fmean(training_seconds), prediction_seconds, fmean(accuracies)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--ours", directory, name]:
            print(*_measure_tmdiag(directory, CASES[name]))
        case [library, *name_filters]:
            names = [name for name in CASES if all(part in name for part in name_filters)]
            print_table(_iter_rows(str(Path(library).resolve()), names))
        case _:
            raise SystemExit(__doc__)
