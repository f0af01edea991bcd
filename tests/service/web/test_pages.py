"""The site's responses, without a browser."""

import re

import pytest

from service.requests.parameters import PARAMETERS, find_parameter
from service.web import form
from tmdiag.client import Client

pytestmark = pytest.mark.integration

BROWSER_HEADERS = {"Accept": "text/html,application/xhtml+xml,*/*;q=0.8"}
REFRESH_HEADERS = BROWSER_HEADERS | {"X-Requested-With": "refresh"}


def test_every_parameter_has_a_field_that_sets_it(http):
    keys = re.findall(r'<(?:input|select) id="set-([\w.]+)" name="\1"', http.get("/").text)
    assert sorted(find_parameter(key).path for key in keys) == sorted(p.path for p in PARAMETERS)


def test_only_unambiguous_mentions_of_fields_are_found():
    advice = (
        "The label is late, so give resolvedAt, `ignore` it, or raise options.seed or the effort."
    )
    assert list(form.find_mentioned_fields(advice)) == ["resolvedAt", "ignore", "seed", "effort"]
    advice = "The fix's row is late (sinceRow=90). Set s to 2.5, or leave them out with ignore=a,b."
    assert form.find_mentioned_fields(advice) == {"sinceRow": "90", "s": "2.5", "ignore": "a,b"}


@pytest.mark.parametrize(
    ("path", "status"),
    [
        *((f"/v1/{name}", 200) for name in ("jobs", "streams", "projects")),
        *((f"/v1/{name}/<b>", 404) for name in ("jobs", "streams", "projects")),
        ("/v1/diagnose", 405),
        ("/compare?job=1", 422),
        ("/nowhere", 404),
    ],
)
def test_a_browser_gets_html_and_an_api_client_gets_json(http, path, status):
    response = http.get(path, headers=BROWSER_HEADERS)
    assert (response.status_code, response.text[:9]) == (status, "<!doctype")
    assert "<b>'" not in response.text
    assert "json" in http.get(path, headers={"Accept": "text/html,*/*"}).headers["content-type"]


def test_the_job_list_links_to_its_next_page(http):
    request = {"machine": {"nBits": 1, "teams": [[0] * 4] * 2}, "options": {"groups": []}}
    responses = [
        http.post("/v1/inspect", json=request, headers={"Prefer": "wait=60"}) for _ in range(21)
    ]
    oldest_id, home_page = responses[0].headers["location"][-32:], http.get("/").text
    assert oldest_id not in home_page
    assert oldest_id in http.get(re.search(r'href="\.(/jobs\?before=\d+)', home_page)[1]).text


def test_a_guns_stream_shows_its_hit_rate(server, http):
    machine = {"nBits": 1, "nClasses": 3}
    with Client(server.url) as client:
        stream = client.open_stream(machine, options={"within": 0.2, "labelRange": [-1, 1]})
        stream.send([[0], [1]] * 100, [-0.7, 0.7] * 100, predictions=[-0.6] * 200)
    assert re.search(r"Hit rate</dt><dd><b>50.0%", http.get(f"/streams/{stream.id}").text)


def test_a_stream_page_is_rendered_again_only_after_a_change(server, http):
    with Client(server.url) as client:
        stream = client.open_stream({"nBits": 1, "nClasses": 2})
        path = f"/streams/{stream.id}"
        headers = REFRESH_HEADERS | {"If-None-Match": http.get(path).headers["etag"]}
        assert http.get(path, headers=headers).status_code == 304
        stream.send([[1]], [1])
        assert http.get(path, headers=headers).status_code == 200
