"""Training and prediction against other libraries: python -m benchmarks.engine

Needs `.ci/install-peers` and Debian's dataset-fashion-mnist. Every library runs on one thread with
the same settings, without boosting, and with one negative class per sample. Times are CPU seconds,
and include building the machine and packing the rows, but no compilation. Each is the median of up
to 15 fits, or a single fit if that takes over a second. Accuracy is on rows that were held out,
as a mean over those fits, each with its own seed. A target counts as met only if our accuracy is
within two points of the peer's, or above. The AVX2 rows compile our kernels for a Haswell CPU; the
peers are as pip installs them. Convolution has 200 weighted clauses per class and 10 x 10 patches.
"""

from collections.abc import Iterator
from dataclasses import replace

import llvmlite.binding as llvm

from benchmarks.peers import Timing, measure_fit
from benchmarks.table import BenchmarkRow, print_table
from testing import datasets
from testing.datasets import Workload

_ACCURACY_TOLERANCE = 0.02


def measure() -> list[BenchmarkRow]:
    return list(_iter_rows())


def _iter_rows() -> Iterator[BenchmarkRow]:
    fashion = datasets.load_fashion_mnist_workload()
    small = (
        datasets.make_planted_workload(),
        datasets.make_shuffled_workload(),
        datasets.load_digits_workload(),
        datasets.make_documents_workload(),
    )
    for workload in (*small, fashion):
        peers = {name: measure_fit(name, workload) for name in ("pyTsetlinMachine", "tmu")}
        timings = _measure_tmdiag(workload)
        yield from _compare(f"Classic training, {workload.name}", timings, peers, (20, 6))
    yield from _compare("Batch prediction, Fashion-MNIST", timings, peers, (30,), "predict_seconds")

    # No target: with so few automata, the fixed cost of a sample is most of the time.
    tiny = datasets.make_noisy_xor_workload()
    peers = {"pyTsetlinMachine": measure_fit("pyTsetlinMachine", tiny)}
    yield from _compare(
        "Classic training of 10 clauses, Noisy XOR", _measure_tmdiag(tiny), peers, ()
    )

    coalesced = replace(fashion, coalesced=True, T=250)
    peers = {"green_tsetlin": measure_fit("green_tsetlin", coalesced)}
    yield from _compare(
        "Coalesced training, Fashion-MNIST", _measure_tmdiag(coalesced), peers, (6,)
    )

    images = datasets.load_fashion_mnist_workload(5000, 1000)
    patches = replace(images, patch=(10, 10), n_clauses=200, T=250, epochs=1)
    peers = {"tmu": measure_fit("tmu", patches)}
    yield from _compare(
        "Convolutional training, Fashion-MNIST", _measure_tmdiag(patches), peers, (8,)
    )


def _measure_tmdiag(workload: Workload) -> dict[str, Timing]:
    """Time tmdiag for this CPU and, if it has AVX-512, for AVX2 as well."""
    features, native = llvm.get_host_cpu_features(), measure_fit("tmdiag", workload)
    if features.get("avx512bw"):
        return {"AVX-512": native, "AVX2": measure_fit("tmdiag", workload, avx2=True)}
    return {"AVX2" if features.get("avx2") else llvm.get_host_cpu_name(): native}


def _compare(
    title: str,
    timings: dict[str, Timing],
    peers: dict[str, Timing],
    targets: tuple[int, ...],
    field: str = "seconds",
) -> Iterator[BenchmarkRow]:
    """Compare each build with the fastest peer. `targets` are speedups for AVX-512, then AVX2."""
    name, peer = min(peers.items(), key=lambda item: getattr(item[1], field))
    for build, timing in timings.items():
        tmdiag_seconds, peer_seconds = getattr(timing, field), getattr(peer, field)
        measured = (
            f"{peer_seconds / tmdiag_seconds:.1f} times {name}: "
            f"{tmdiag_seconds * 1e3:,.1f} ms against {peer_seconds * 1e3:,.0f}; "
            f"accuracy {timing.accuracy:.1%} against {peer.accuracy:.1%}"
        )
        target = dict(zip(("AVX-512", "AVX2"), targets, strict=False)).get(build)
        if target is None:
            yield BenchmarkRow(f"{title}, {build}", measured)
        else:
            is_met = (
                peer_seconds / tmdiag_seconds >= target
                and timing.accuracy >= peer.accuracy - _ACCURACY_TOLERANCE
            )
            yield BenchmarkRow(f"{title}, {build}", measured, f"{target} times", is_met)


if __name__ == "__main__":
    print_table(_iter_rows())
