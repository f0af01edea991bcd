"""What a batch costs through HTTP: python -m benchmarks.streams

The machine has 40 bits and 5 classes of 40 clauses. A batch is 100 correlated ticks with late
labels, as JSON arrays. The client is `http.client` on a kept connection, which adds the least to
the round trip of `/healthz`. Batches and `/healthz` take turns, and their medians are compared.

Under load, 20 streams each post 5 batches a second from threads of their own, every tenth with a
snapshot, while the workers diagnose 200,000 samples.
"""

import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import numpy as np

import tmdiag
from benchmarks.table import BenchmarkRow, print_table
from testing.opponents import Opponent, slice_columns
from testing.servers import ServerProcess, wait_until

OPPONENT = Opponent("count", noise=0.2, hold=5, delay=30)
BATCH_SIZE, TIMED_BATCHES, MILLION, LARGE_BATCH = 100, 200, 1_000_000, 20_000
STREAMS, PERIOD, SECONDS, DIAGNOSED = 20, 0.2, 10, 200_000
TURN_MS = 30


class BatchSender:
    def __init__(self, server):
        self.url = server.http.post("/v1/streams", json={"machine": OPPONENT.machine}).headers[
            "Location"
        ]
        self.seq = self.sample_count = 0
        self._connection = HTTPConnection("127.0.0.1", server.port)

    def build_body(self, ticks, size=BATCH_SIZE, **extras):
        columns = slice_columns(ticks, self.sample_count, self.sample_count + size)
        samples = {name: column.tolist() for name, column in columns.items()}
        self.seq, self.sample_count = self.seq + 1, self.sample_count + size
        return json.dumps({"seq": self.seq - 1, "samples": samples, **extras}).encode()

    def post(self, body):
        return self.measure_request_ms("POST", f"{self.url}/batches", body)

    def measure_request_ms(self, *request):
        start = time.perf_counter()
        self._connection.request(*request)
        reply = self._connection.getresponse()
        text = reply.read()
        assert reply.status == 200, text
        return 1000 * (time.perf_counter() - start)


def measure_batch_latency(title, sender, ticks):
    bodies = [sender.build_body(ticks) for _ in range(TIMED_BATCHES)]
    pairs = [(sender.post(body), sender.measure_request_ms("GET", "/healthz")) for body in bodies]
    batch, healthz = np.median(pairs, axis=0)
    measured = f"{batch / healthz:.1f} times `/healthz` ({batch:.2f} ms, {healthz:.2f} ms)"
    return BenchmarkRow(
        f"A stream's batch, {title}", measured, "at most 10 times", batch <= 10 * healthz
    )


def measure_latency_under_load(server, ticks, diagnosed_url):
    gun = tmdiag.ClassicTM(40, 5, 40, 64, 3.0, seed=1)
    senders = [BatchSender(server) for _ in range(STREAMS)]
    bodies = [[] for _ in senders]
    for batch_index in range(int(SECONDS / PERIOD)):
        rows = slice_columns(ticks, batch_index * BATCH_SIZE, (batch_index + 1) * BATCH_SIZE)
        teams = gun.fit(rows["bits"], rows["labels"]).export_teams()
        for sender_index, sender in enumerate(senders):
            snapshot = {} if (batch_index + sender_index) % 10 else {"teams": teams}
            bodies[sender_index].append(sender.build_body(ticks, **snapshot))

    def send_batches(sender, sender_bodies):
        start, times = time.perf_counter() + random.uniform(0, PERIOD), []
        for batch_index, body in enumerate(sender_bodies):
            time.sleep(max(0, start + batch_index * PERIOD - time.perf_counter()))
            times.append(sender.post(body))
        return times

    job = server.http.post(
        f"{diagnosed_url}/diagnose?last={DIAGNOSED}",
        json={"options": {"epochs": 200, "effort": "thorough"}},
        headers={"Prefer": "respond-async"},
    ).headers["Location"]
    wait_until(lambda: server.http.get(job).json()["progress"])
    with ThreadPoolExecutor(STREAMS) as threads:
        times = np.concatenate(list(threads.map(send_batches, senders, bodies)))
    assert server.http.get(job).json()["status"] == "running"
    median, p99_ms = np.percentile(times, [50, 99])
    measured = f"99th percentile {p99_ms:.1f} ms, median {median:.1f} ms"
    title = f"A batch, with {STREAMS} streams and a large diagnosis"
    return BenchmarkRow(title, measured, f"at most {TURN_MS} ms", p99_ms <= TURN_MS)


def measure() -> list[BenchmarkRow]:
    ticks = OPPONENT.generate_ticks(MILLION + BATCH_SIZE * TIMED_BATCHES, seed=1)
    with tempfile.TemporaryDirectory() as directory, ServerProcess(directory, workers=2) as server:
        server.wait_for_workers(2)
        sender = BatchSender(server)
        rows = [measure_batch_latency("from the first sample", sender, ticks)]
        while sender.sample_count < MILLION:
            sender.post(sender.build_body(ticks, LARGE_BATCH))
        rows.append(measure_batch_latency("from the millionth", sender, ticks))
        return [*rows, measure_latency_under_load(server, ticks, sender.url)]


if __name__ == "__main__":
    print_table(measure())
