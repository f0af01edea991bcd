"""Data sets with the settings to train on them, the same for every library."""

import gzip
import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Workload:
    name: str
    X: np.ndarray
    Y: np.ndarray
    test_X: np.ndarray
    test_Y: np.ndarray
    n_clauses: int
    T: int
    s: float
    epochs: int
    coalesced: bool = False
    """One bank of `n_clauses` weighted clauses, as green_tsetlin has."""
    patch: tuple[int, int] | None = None
    """Convolution with weighted clauses. The rows are then square images."""

    @property
    def n_classes(self) -> int:
        return int(self.Y.max()) + 1


def make_planted_workload(n_rows: int = 3000, n_bits: int = 49) -> Workload:
    """Uniform bits. Class 2 if bits 0 and 45 are set, else 1 if bits 10 and 20 are, else 0."""
    X = np.random.RandomState(0).randint(2, size=(n_rows + 2000, n_bits), dtype=np.uint8)
    Y = np.where(X[:, 0] & X[:, 45], 2, X[:, 10] & X[:, 20])
    return Workload("Planted rule", *_split(X, Y, n_rows), n_clauses=40, T=20, s=3, epochs=15)


def make_shuffled_workload(n_rows: int = 3000, n_bits: int = 49) -> Workload:
    """The planted workload with shuffled labels, so that feedback never becomes sparse."""
    workload, shuffle = make_planted_workload(n_rows, n_bits), np.random.RandomState(1).permutation
    return replace(
        workload, name="Shuffled labels", Y=shuffle(workload.Y), test_Y=shuffle(workload.test_Y)
    )


def make_noisy_xor_workload() -> Workload:
    """Bit 0 XOR bit 1 of twelve, with 40% of the training labels flipped. A tiny machine."""
    rng = np.random.RandomState(3)
    X = rng.randint(2, size=(7000, 12), dtype=np.uint8)
    Y = X[:, 0] ^ X[:, 1]
    Y[:5000] ^= rng.rand(5000) < 0.4
    return Workload("Noisy XOR", *_split(X, Y, 5000), n_clauses=10, T=15, s=3.9, epochs=20)


def load_digits_workload() -> Workload:
    """scikit-learn's digits, with a thermometer of four bits for each pixel."""
    from sklearn.datasets import load_digits  # slow, and each timed process imports this module

    pixels, Y = load_digits(return_X_y=True)
    X = (pixels[..., None] > [1, 5, 9, 13]).reshape(len(Y), -1).astype(np.uint8)
    return Workload("Digits", *_split(X, Y, 1200), n_clauses=100, T=15, s=5, epochs=20)


def make_documents_workload() -> Workload:
    """Sparse bags of 2,000 words with Zipf frequencies. Each of four topics favours some."""
    rng = np.random.RandomState(2)
    probabilities = np.where(rng.rand(4, 2000) < 0.05, 6, 1) * 8 / np.arange(20, 2020)
    Y = rng.randint(4, size=6000)
    X = (rng.rand(6000, 2000) < probabilities[Y]).astype(np.uint8)
    return Workload("Documents", *_split(X, Y, 4000), n_clauses=200, T=20, s=8, epochs=3)


def load_fashion_mnist_workload(n_rows: int = 10_000, n_test_rows: int = 2000) -> Workload:
    """Zalando Research's Fashion-MNIST, with a bit for each pixel above 75. It has 60,000 rows.

    The files come from Debian's dataset-fashion-mnist, or from the directory in FASHION_MNIST.
    """
    parts = (
        *read_fashion_mnist_images("train", n_rows),
        *read_fashion_mnist_images("t10k", n_test_rows),
    )
    return Workload("Fashion-MNIST", *parts, n_clauses=500, T=25, s=10, epochs=2)


def read_fashion_mnist_images(
    part: str, n_rows: int, thresholds: tuple[int, ...] = (75,)
) -> tuple[np.ndarray, np.ndarray]:
    directory = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    if not directory.is_dir():
        raise SystemExit(f"No {directory}: install dataset-fashion-mnist, or set FASHION_MNIST")

    def read(name: str, header: int, count: int) -> np.ndarray:
        with gzip.open(directory / f"{part}-{name}-ubyte.gz") as file:
            return np.frombuffer(file.read(header + count), np.uint8, offset=header)

    pixels = read("images-idx3", 16, n_rows * 784).reshape(-1, 784)
    bits = np.hstack([pixels > threshold for threshold in thresholds]).astype(np.uint8)
    return bits, read("labels-idx1", 8, n_rows).copy()


def _split(
    X: np.ndarray, Y: np.ndarray, n_rows: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    return X[:n_rows], Y[:n_rows], X[n_rows:], Y[n_rows:]
