import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import tmdiag
from testing.opponents import Opponent, slice_columns
from testing.streams import open_stream, post_batch, to_json_columns

pytestmark = pytest.mark.integration

OPPONENT = Opponent(hold=2, delay=10)
TICKS = OPPONENT.generate_ticks(31_000, 1, change_at=2000)


def create_stream(http, **fields):
    response = http.post("/v1/streams", json={"machine": OPPONENT.machine, **fields})
    assert response.status_code == 201, response.text
    assert response.headers["Location"] == f"/v1/streams/{response.json()['id']}"
    return response.headers["Location"]


def make_batch(seq, start, stop, **fields):
    return {"seq": seq, "samples": to_json_columns(slice_columns(TICKS, start, stop)), **fields}


def send_batch(http, url, *args, **fields):
    return http.post(f"{url}/batches", json=make_batch(*args, **fields))


def parse_events(lines):
    for line in lines:
        if line.startswith("event: "):
            yield line.removeprefix("event: "), json.loads(next(lines).removeprefix("data: "))


def test_a_repeated_batch_gets_the_same_response_and_counts_once(http):
    url = create_stream(http)
    first = send_batch(http, url, 0, 0, 100)
    send_batch(http, url, 1, 100, 200)
    equivalent = make_batch(0, 0, 100)
    equivalent["samples"]["bits"] = ["".join(map(str, row)) for row in TICKS["bits"][:100]]
    compressed = gzip.compress(json.dumps(equivalent, indent=1, sort_keys=True).encode())
    repeat = http.post(f"{url}/batches", content=compressed, headers={"Content-Encoding": "gzip"})
    assert (repeat.status_code, repeat.text) == (200, first.text)
    assert http.get(url).json()["samplesSeen"] == 200


def test_concurrent_duplicates_of_a_batch_count_once(http):
    url = create_stream(http)
    with ThreadPoolExecutor(8) as threads:
        response_texts = set(threads.map(lambda _: send_batch(http, url, 0, 0, 300).text, range(8)))
    assert [json.loads(response_text)["samplesSeen"] for response_text in response_texts] == [300]


@pytest.mark.parametrize(
    "body",
    [
        make_batch(2, 100, 200),
        make_batch(0, 1, 101),
        make_batch(0, 0, 100, predictions=[0] * 100),
        make_batch(0, 0, 100, teams=[[0] * 3200] * 3),
        make_batch(0, 0, 100, teams=[]),
    ],
)
def test_a_skipped_or_reused_seq_gets_409_with_the_expected_seq(http, body):
    url = create_stream(http)
    send_batch(http, url, 0, 0, 100)
    before, response = http.get(url).json(), http.post(f"{url}/batches", json=body)
    assert (response.status_code, response.json()["expectedSeq"]) == (409, 1)
    assert "the expected seq is 1" in response.json()["detail"]
    assert http.get(url).json() == before


def test_an_invalid_batch_does_not_consume_its_seq(http):
    url = create_stream(http)
    rejection = send_batch(http, url, 0, 0, 100, teams=[[0]])
    assert (rejection.status_code, rejection.json()["field"]) == (422, "teams")
    assert send_batch(http, url, 0, 0, 50).json()["samplesSeen"] == 50


def test_streams_can_be_named_listed_closed_and_deleted(http):
    name = "bot <ü> 'heads'"
    old, new = create_stream(http, name=name), create_stream(http, name=name)
    response_text = send_batch(http, old, 0, 0, 100).text
    page = http.get("/v1/streams", params={"name": name, "limit": 1}).json()
    next_page = http.get("/v1/streams", params={"name": name, "before": page["next"]}).json()
    assert [info["samplesSeen"] for info in page["streams"] + next_page["streams"]] == [0, 100]
    assert next_page["streams"][0] == http.get(old).json()

    assert http.post(f"{old}/close").json()["status"] == "closed"
    assert send_batch(http, old, 0, 0, 100).text == response_text
    assert "is closed" in send_batch(http, old, 1, 100, 200).json()["detail"]
    assert send_batch(http, new, 0, 0, 100).status_code == 200
    assert http.delete(old).status_code == 204
    for method, suffix in [("GET", ""), ("DELETE", ""), ("GET", "/timeline"), ("GET", "/events")]:
        assert http.request(method, old + suffix).status_code == 404
    assert send_batch(http, old, 1, 100, 200).status_code == 404
    assert http.post(f"{old}/close").status_code == 404


def test_a_repeated_idempotency_key_gets_the_same_stream(http):
    def post_create_request(name):
        body = {"machine": OPPONENT.machine, "name": name}
        return http.post("/v1/streams", json=body, headers={"Idempotency-Key": "opening-1"})

    assert post_create_request("a").json()["id"] == post_create_request("a").json()["id"]
    assert post_create_request("b").status_code == 422


def test_events_report_alerts_and_status_until_the_stream_closes(http):
    url = create_stream(http)
    with http.stream("GET", f"{url}/events") as response:
        events = parse_events(response.iter_lines())
        assert next(events)[1]["samplesSeen"] == 0
        (alert,) = send_batch(http, url, 0, 0, 2500).json()["alerts"]
        assert next(events) == ("alert", alert)
        assert next(events)[1]["samplesSeen"] == 2500
        http.post(f"{url}/close")
        assert [name for name, _ in events] == ["status", "closed"]
    resumed = http.get(f"{url}/events", headers={"Last-Event-ID": "0"})
    assert [name for name, _ in parse_events(resumed.iter_lines())] == ["status", "closed"]
    timeline = http.get(f"{url}/timeline").json()
    assert (len(timeline["points"]), timeline["alerts"]) == (25, [alert])


def test_export_has_the_selected_samples_and_only_a_recent_snapshot(http):
    url, teams = create_stream(http, spec="tm_pattern"), [[1, -2] * 1600] * 3
    send_batch(http, url, 0, 0, 700, teams=teams)
    send_batch(http, url, 1, 700, 1200)
    full, partial = http.get(f"{url}/export").json(), http.get(f"{url}/export?last=650").json()
    expected = to_json_columns(slice_columns(TICKS, 550, 1200))
    expected["bits"] = ["".join(map(str, row)) for row in expected["bits"]]
    assert partial["samples"] == {"nBits": 40, **expected}
    assert partial == http.get(f"{url}/export?since=550").json()
    assert (full["machine"]["teams"], full["spec"]) == (teams, "tm_pattern")
    assert "teams" not in partial["machine"]
    assert http.post("/v1/inspect", json=full).json()["shape"]["summary"]["meanLength"] == 40


def test_stream_diagnosis_matches_that_of_the_export_and_applies_the_gate(http):
    url, options = (
        create_stream(http, options={"effort": "quick"}),
        {"groups": ["automata", "shape"]},
    )
    assert "at least one sample" in http.post(f"{url}/diagnose").json()["detail"]
    send_batch(http, url, 0, 0, 1000)
    export = http.get(f"{url}/export").json()
    export["options"] |= options
    report = http.post(f"{url}/diagnose", json={"options": options}).json()
    assert report["automata"] == http.post("/v1/diagnose", json=export).json()["automata"]
    assert http.post(f"{url}/diagnose?fail=model").status_code == 422
    strict_request = {"options": {"targetAccuracy": 1, "groups": ["diagnosis"]}}
    assert http.post(f"{url}/diagnose?failOn=model,data", json=strict_request).status_code == 412


@pytest.mark.slow
def test_acknowledged_batches_survive_a_kill(strict_server):
    """The second batch is long enough for a checkpoint. Those after it are in the journal."""
    http, reference = strict_server.http, open_stream(OPPONENT.machine)
    gun = tmdiag.ClassicTM(40, 3, 40, 64, 3.0, seed=1).fit(TICKS["bits"][:99], TICKS["labels"][:99])
    batches = [
        make_batch(0, 0, 150, teams=gun.export_teams()),
        make_batch(1, 150, 20_200),
        make_batch(2, 20_200, 20_333, dropped=4, teams=gun.export_teams()),
        make_batch(3, 20_333, 21_000),
    ]
    url = create_stream(http)
    response_texts = [http.post(f"{url}/batches", json=body).text for body in batches[:3]]
    before = http.get(url).json()
    strict_server.kill()
    strict_server.start()

    assert http.get(url).json() == before
    after = [http.post(f"{url}/batches", json=body).text for body in batches]
    assert after[:3] == response_texts
    assert after == [post_batch(reference, **body).model_dump_json() for body in batches]
    assert http.get(f"{url}/timeline").text == reference.build_timeline().model_dump_json()
    assert (
        http.get(f"{url}/export").json()["samples"]["labels"] == TICKS["labels"][:21_000].tolist()
    )


def test_each_exceeded_limit_gets_413_naming_its_setting(strict_server):
    http, small_machine = strict_server.http, {"nBits": 1, "nClasses": 2, "nClauses": 2}

    def read_413_detail(response):
        assert response.status_code == 413, response.text
        return response.json()["detail"]

    def post_create_request(**machine):
        return http.post("/v1/streams", json={"machine": small_machine | machine})

    def post_constant_batch(url, seq, count, n_bits=1):
        samples = {"bits": ["1" * n_bits] * count, "labels": [1] * count}
        return http.post(f"{url}/batches", json={"seq": seq, "samples": samples})

    assert "TMDIAG_MAX_STREAM_BITS" in read_413_detail(post_create_request(nBits=20_001))
    assert "TMDIAG_MAX_STREAM_AUTOMATA" in read_413_detail(post_create_request(nClauses=10**9))
    urls = [
        post_create_request().headers["Location"],
        post_create_request(nClauses=100_000).headers["Location"],
    ]
    assert "TMDIAG_MAX_BATCH_WORK" in read_413_detail(post_constant_batch(urls[1], 0, 20_000))
    assert "TMDIAG_MAX_BATCH_ROWS" in read_413_detail(post_constant_batch(urls[0], 0, 21_001))
    assert "TMDIAG_MAX_BATCH_BYTES" in read_413_detail(
        post_constant_batch(urls[0], 0, 1, 4_000_000)
    )
    assert [post_constant_batch(urls[0], seq, 15_000).status_code for seq in (0, 1)] == [200, 200]
    assert "TMDIAG_MAX_STREAM_SAMPLES" in read_413_detail(post_constant_batch(urls[0], 2, 1))
    assert "?last=N" in read_413_detail(http.get(f"{urls[0]}/export"))
    while (response := post_create_request()).status_code == 201:
        urls.append(response.headers["Location"])
    assert "TMDIAG_MAX_STREAMS" in read_413_detail(response)
    for url in urls:
        http.delete(url)


def test_uninformed_predictions_fail_the_gate_although_the_twin_is_healthy(http):
    url = create_stream(http, options={"effort": "quick", "groups": ["diagnosis"]})
    send_batch(http, url, 0, 0, 1900, predictions=[None] * 100 + [0, 1] * 900)
    response = http.post(f"{url}/diagnose?failOn=model")
    assert (response.status_code, response.json()["findings"][0]["id"]) == (412, "behind-twin")


def test_diagnosis_jobs_inherit_the_project_metadata_of_their_stream(server):
    http, machine = server.http, {"nBits": 2, "nClasses": 2}
    body = {"machine": machine, "name": "walls", "project": "gun"}
    info = http.post("/v1/streams?revision=a1", json=body).json()
    assert (info["project"], info["case"], info["revision"]) == ("gun", None, "a1")
    url, samples = f"/v1/streams/{info['id']}", {"bits": ["01", "10"] * 20, "labels": [0, 1] * 20}
    http.post(f"{url}/batches", json={"seq": 0, "samples": samples})
    response = http.post(f"{url}/diagnose?revision=b2", json={"options": {"groups": ["data"]}})
    job = http.get(response.headers["Location"]).json()
    assert (job["project"], job["case"], job["revision"]) == ("gun", "walls", "b2")
    assert job["stream"] == info["id"]
    assert http.post("/v1/streams?case=walls", json={"machine": machine}).status_code == 422
