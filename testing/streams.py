"""Posting batches to an in-process `Stream`."""

from itertools import pairwise

import numpy as np

from testing.opponents import slice_columns
from tmdiag.streams.config import StreamConfig
from tmdiag.streams.schemas import BatchRequest, CreateStreamRequest
from tmdiag.streams.stream import Stream


def open_stream(machine, **fields):
    return Stream.open(
        StreamConfig.from_request(CreateStreamRequest.from_fields({"machine": machine, **fields}))
    )


def post_batch(stream, samples=None, **fields):
    fields |= {} if samples is None else {"samples": samples}
    return stream.post_batch(BatchRequest.from_fields({"seq": stream.state.next_seq, **fields}))


def post_ticks(stream, ticks, cuts=()):
    """Post `ticks` in batches that are split at the indices `cuts`, and return the alerts."""
    edges = [0, *sorted(cuts), len(ticks["labels"])]
    batches = [slice_columns(ticks, start, stop) for start, stop in pairwise(edges)]
    return [alert for batch in batches for alert in post_batch(stream, batch).alerts]


def to_json_columns(ticks):
    return {name: np.asarray(column).tolist() for name, column in ticks.items()}
