"""Receipts equal the library's, whether a batch runs in the server or in a child process."""

import numpy as np
import pytest

from testing.streams import open_stream, post_batch

pytestmark = pytest.mark.integration

LIGHT_MACHINE = {"nBits": 8, "nClasses": 2, "nClauses": 10}
HEAVY_MACHINE = LIGHT_MACHINE | {"nClauses": 30_000}


def test_stream_with_many_classes_is_within_the_default_limits(http):
    machine = {"kind": "weighted", "nBits": 4, "nClasses": 1000, "nClauses": 2000}
    response = http.post("/v1/streams", json={"machine": machine})
    assert response.status_code == 201, response.text
    http.delete(response.headers["location"])


@pytest.mark.parametrize(
    ("machine", "batch_sizes"),
    [(LIGHT_MACHINE, [50, 12_000, 50, 50, 12_000, 50]), (HEAVY_MACHINE, [20, 20])],
)
def test_receipts_match_the_library_in_light_and_heavy_lanes(http, machine, batch_sizes):
    url = http.post("/v1/streams", json={"machine": machine}).headers["location"]
    stream, rng = open_stream(machine), np.random.default_rng(0)
    for seq, size in enumerate(batch_sizes):
        bits = rng.integers(0, 2, (size, 8))
        samples = {"bits": bits.tolist(), "labels": (bits[:, 0] ^ bits[:, 1]).tolist()}
        response = http.post(f"{url}/batches", json={"seq": seq, "samples": samples})
        assert response.json() == post_batch(stream, samples).model_dump(mode="json")
    assert http.get(f"{url}/timeline").json() == stream.build_timeline().model_dump(mode="json")
    assert len(http.get(f"{url}/export").json()["samples"]["labels"]) == sum(batch_sizes)
    out_of_order = http.post(f"{url}/batches", json={"seq": 99, "samples": samples})
    assert (out_of_order.status_code, out_of_order.json()["expectedSeq"]) == (409, len(batch_sizes))
    assert http.delete(url).status_code == 204
    assert http.post(f"{url}/batches", json={"seq": 0, "samples": samples}).status_code == 404
