"""The site in real browsers, behind a proxy, with a key."""

import time
import uuid

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect

import tmdiag
from testing.reports import (
    HOSTILE_TEXT,
    build_report,
    make_diagnosed_report,
    make_finding,
    make_fix,
)
from tests.service.web.browser import (
    API_KEY,
    MonitoredPage,
    assert_no_horizontal_overflow,
    click_button,
    drop_files,
    fill_settings,
    wait_for_job_id,
)
from tmdiag.client import Client
from tmdiag.render.formats import render
from tmdiag.reports.comparison import compare

pytestmark = [pytest.mark.integration, pytest.mark.slow]

XSS_NAME = "<img src=x onerror=alert(1)>"
BITS = np.random.default_rng(0).integers(0, 2, (240, 4))
XOR = BITS[:, 0] ^ BITS[:, 1]
SMALL_MACHINE = {"nClauses": 4, "T": 2, "s": 3}
QUICK_SETTINGS = SMALL_MACHINE | {"epochs": 2, "groups": "accuracy"}
BROWSER_HEADERS = {"Accept": "text/html,application/xhtml+xml,*/*;q=0.8"}
# Firefox is slow to drive, and its driver loses track of a page that was gone back to.
in_both_browsers = pytest.mark.parametrize("browser", ["chromium", "firefox"], indirect=True)


def build_table(labels=XOR):
    rows = (
        f"{','.join(map(str, bits))},{label}\n" for bits, label in zip(BITS, labels, strict=True)
    )
    return f"near,{XSS_NAME},slow,wall,outcome\n" + "".join(rows)


def run_job(server, content=None, **query):
    """Run a diagnosis to completion, and return its job id."""
    response = server.http.post(
        "/v1/diagnose", content=content or build_table(), params=QUICK_SETTINGS | query
    )
    return response.raise_for_status().headers["location"].rpartition("/")[2]


@in_both_browsers
def test_upload_diagnose_apply_fix_tune_and_download(page, keyed_server):
    fill_settings(
        page, nClauses=2, T=1, s=3, effort="quick", groups="diagnosis,clauses", targetAccuracy="90%"
    )
    assert_no_horizontal_overflow(page)
    drop_files(page, {"shots.csv": build_table()})
    expect(page.locator("#answer")).to_contain_text("cause: model")
    expect(page.locator("#job h2")).to_contain_text("shots.csv")
    first_id = wait_for_job_id(page)

    click_button(page, "Run this fix")
    expect(page.locator("#comparison")).to_contain_text("the cause went from model to healthy")
    expect(page.locator("#comparison")).to_contain_text("nClauses: 2 →")
    expect(page.locator("#rules")).to_contain_text(XSS_NAME)
    assert_no_horizontal_overflow(page)
    expected_fix = keyed_server.fetch_report(f"/v1/jobs/{first_id}")["diagnosis"]["fix"]
    report_url = page.get_by_role("link", name="JSON", exact=True).evaluate("link => link.href")
    subject = keyed_server.http.get(report_url.partition("/tm")[2]).json()["subject"]
    assert subject["machine"] == expected_fix["machine"]

    page.get_by_role("link", name="The run before").click()
    page.wait_for_url(f"**/{first_id}")
    click_button(page, "Tune a model")
    expect(page.locator("#model")).to_contain_text(XSS_NAME)
    assert_no_horizontal_overflow(page)
    link = page.get_by_role("link", name="Download the model").evaluate("link => link.href")
    model = tmdiag.load_model(keyed_server.http.get(link.partition("/tm")[2]).content)
    assert model.predict(BITS).tolist() == XOR.tolist()


def test_a_remedy_links_to_its_field_which_suggests_column_names(page, tmp_path):
    (tmp_path / "leak.csv").write_text(build_table(BITS[:, 0]))
    page.locator("#drop input").set_input_files(tmp_path / "leak.csv")
    expect(page.locator("#columns option")).to_have_count(5)
    fill_settings(page, ignore="wall,", **SMALL_MACHINE, effort="quick", groups="diagnosis")
    assert page.locator("#offer-ignore option").nth(2).get_attribute("value") == "wall,slow"
    fill_settings(page, ignore="wall")
    click_button(page, "Diagnose")

    page.locator(".finding", has_text="label-leak").get_by_text("Set trustedInputs to near").press(
        "Enter"
    )
    expect(page.locator("#set-trustedInputs")).to_be_focused()
    assert page.locator("#offer-trustedInputs option").first.get_attribute("value") == "near"
    page.keyboard.press("Enter")
    expect(page.locator("#comparison")).to_contain_text("label-leak is gone")
    expect(page.locator("#in-force")).to_contain_text("ignore: wall")


@in_both_browsers
def test_a_long_job_blocks_no_other_upload_and_can_be_cancelled(page, keyed_server):
    fill_settings(page, **QUICK_SETTINGS | {"epochs": 10**6})
    drop_files(page, {"first.csv": build_table(), "second.csv": build_table()})
    page.wait_for_url("**/jobs")
    page.get_by_role("link", name="first.csv").first.click()
    expect(page.locator("#in-force")).to_contain_text("epochs: 1000000")
    drop_files(page, {"third.csv": build_table()})
    expect(page.locator("#job h2")).to_contain_text("third.csv")
    click_button(page, "Cancel")
    expect(page.locator("#job h2")).to_contain_text("cancelled")

    page.get_by_role("link", name="Jobs", exact=True).click()
    for name in ("first.csv", "second.csv"):
        entry = page.locator(".entry", has_text=name).first
        entry.get_by_role("button", name="Cancel").click()
        expect(entry).to_contain_text("cancelled")
        assert (
            keyed_server.fetch_status(f"/v1/jobs/{entry.locator('code').inner_text()}")
            == "cancelled"
        )


def test_back_restores_the_active_settings_and_blank_ones_are_searched(page, keyed_server):
    fill_settings(page, **QUICK_SETTINGS)
    page.get_by_text("Machine", exact=True).click()  # collapses the section
    drop_files(page, {"one.csv": build_table()})
    expect(page.locator("#answer")).to_be_visible()
    page.evaluate("history.back()")
    expect(page.locator("#drop")).to_be_visible()
    expect(page.locator("#in-force")).to_contain_text("nClauses: 4")
    click_button(page, "Clear")
    fill_settings(page, groups="data", T=7, effort="quick")
    expect(page.locator("#in-force li")).to_have_text(["T: 7", "effort: quick", "groups: data"])
    drop_files(page, {"two.csv": build_table()})
    subject = keyed_server.fetch_report(f"/v1/jobs/{wait_for_job_id(page)}")["subject"]
    assert (subject["source"], subject["machine"]["T"]) == ("picked", 7)


@in_both_browsers
def test_input_errors_are_shown_and_a_corrected_file_can_be_sent(page, tmp_path):
    output = page.locator("#settings output")
    drop_files(page, {"cat.png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\xff\xfe"})
    expect(output).to_contain_text("isn't a table")
    drop_files(page, {"old.csv": build_table().replace("slow", "zögernd").encode("cp1252")})
    output.get_by_role("link", name="encoding").click()
    page.keyboard.type("cp1252")
    page.keyboard.press("Tab")
    expect(page.locator("#columns option[value=zögernd]")).to_have_count(1)

    path = tmp_path / "shots.csv"
    path.write_text(build_table() + "1,1\n")
    page.locator("#drop input").set_input_files(path)
    fill_settings(page, **QUICK_SETTINGS, targetAccuracy=90)
    click_button(page, "Diagnose")
    expect(output).to_contain_text("line 242")
    time.sleep(0.02)  # a browser detects an edit by the modification time
    path.write_text(build_table())
    page.on("filechooser", lambda chooser: chooser.set_files(path))
    click_button(page, "Diagnose")
    output.get_by_role("link", name="Change targetAccuracy").click()
    expect(output).to_contain_text("must be less than or equal to 1")
    page.locator(":focus").fill("90 %")
    click_button(page, "Diagnose")
    expect(page.locator("#answer")).to_be_visible()


def test_reports_are_listed_compared_accepted_and_deleted(page, home_url, keyed_server):
    labels = {"project": f"{XSS_NAME} {uuid.uuid4().hex}", "case": XSS_NAME}
    noise = build_table(np.random.default_rng(1).integers(0, 2, len(BITS)))
    old_id = run_job(keyed_server, noise, name="noise", revision="fix/a", **labels)
    new_id = run_job(
        keyed_server, build_table(BITS[:, 0]), name=XSS_NAME, revision="fix/b", **labels
    )
    page.locator(f"#job-{new_id} input").check()
    page.locator(f"#job-{old_id} input").check()
    run_job(keyed_server, name=f"{new_id} is followed")
    expect(page.locator("#jobs")).to_contain_text(f"{new_id} is followed")  # and the ticks stay
    assert_no_horizontal_overflow(page)
    click_button(page, "Compare the two ticked")
    expect(page.locator(".moves.good")).to_contain_text("the machine score rose")

    page.goto(f"{home_url}v1/jobs/{new_id}")
    page.locator("#job").get_by_role("link", name=labels["project"]).click()
    expect(page.locator(".matrix td").nth(1)).to_have_text("100.0%")
    assert_no_horizontal_overflow(page)
    page.get_by_role("link", name="fix/b").click()
    expect(page.locator("h1")).to_have_text("Improved")
    click_button(page, "Accept as a baseline")
    expect(page.locator("#revision")).to_contain_text("It was accepted")
    assert_no_horizontal_overflow(page)
    page.get_by_role("link", name="Its job").click()
    page.locator("#job").get_by_role("link", name=XSS_NAME, exact=True).click()
    expect(page.locator("tbody tr")).to_have_count(2)
    assert_no_horizontal_overflow(page)

    page.goto(f"{home_url}jobs/{old_id}")
    click_button(page, "Delete")
    page.wait_for_url(f"{home_url}jobs")
    page.goto(f"{home_url}v1/jobs/{old_id}")
    expect(page.locator("h1")).to_have_text("Not Found")


def test_a_live_stream_keeps_clicks_and_focus_and_its_alert_is_diagnosed(page, keyed_server):
    bits = np.random.default_rng(0).integers(0, 2, (3000, 4))
    with Client(keyed_server.url, API_KEY) as client:
        options = {"groups": ["data", "accuracy"]}
        machine = {"nBits": 4, "nClasses": 2, "nClauses": 4}
        stream = client.open_stream(machine, name=XSS_NAME, options=options)
        entry = page.locator(f"#stream-{stream.id}")
        entry.get_by_role("link").hover()
        page.mouse.down()
        stream.send(bits[:100], bits[:100, 0], predictions=bits[:100, 0])
        expect(entry).to_contain_text("100 samples")
        page.mouse.up()
        expect(page.locator("h1")).to_have_text(XSS_NAME)

        page.get_by_role("button", name="Diagnose it so far").focus()
        stream.send(bits, bits[:, 0], predictions=bits[:, 0])
        stream.send(bits[:900], 1 - bits[:900, 0], predictions=bits[:900, 0])
        alert = page.locator(".finding", has_text="behaviour-change")
        expect(page.locator(".tile").first).to_contain_text("4,000")
        expect(page.locator(":focus")).to_have_text("Diagnose it so far")
        assert alert.bounding_box()["y"] < page.locator("figure").first.bounding_box()["y"]
        assert_no_horizontal_overflow(page)
        since = next(
            a.since_sample for a in stream.fetch_info().alerts if a.kind == "behaviour-change"
        )

    alert.get_by_role("button").click()
    report = keyed_server.fetch_report(f"/v1/jobs/{wait_for_job_id(page)}")
    assert sum(report["data"]["classCounts"]) == 4000 - since
    page.get_by_role("link", name="Its stream").click()
    expect(page.locator("#jobs .entry")).to_contain_text(XSS_NAME)


@pytest.mark.parametrize("browser", ["chromium"], indirect=True)  # a restart takes long
def test_a_page_survives_a_restart_and_reports_a_changed_key(page, home_url, keyed_server):
    query = QUICK_SETTINGS | {"epochs": 10**6}
    response = keyed_server.http.post(
        "/v1/diagnose", content=build_table(), params=query, headers={"Prefer": "respond-async"}
    )
    page.goto(f"{home_url}jobs/{response.json()['id']}")
    keyed_server.stop()
    expect(page.locator("#notice")).to_contain_text("keeps trying")
    keyed_server.start()
    keyed_server.http.post(f"{response.headers['location']}/cancel")
    expect(page.locator("#job h2")).to_contain_text("cancelled")
    expect(page.locator("#notice")).to_be_hidden()

    page.goto(home_url)
    page.route(home_url, lambda route: route.fulfill(status=401))
    expect(page.locator("#notice")).to_contain_text("key has changed")


@pytest.mark.parametrize("browser", ["chromium"], indirect=True)  # headless, it cancels the prompt
def test_a_cancelled_login_prompt_shows_how_to_enter_the_key(browser, home_url):
    with MonitoredPage(
        browser, home_url, http_credentials={"username": "", "password": "an old key"}
    ) as page:
        page.goto(home_url)
        expect(page.locator("main")).to_contain_text("give the key as the password")


@in_both_browsers
def test_saved_reports_need_no_network_and_fit_any_screen(browser, tmp_path):
    xss_report = make_diagnosed_report(
        "model", [make_finding("drift", text=HOSTILE_TEXT)], fix=make_fix(HOSTILE_TEXT * 3)
    )
    results = [build_report(kind) for kind in ("convolutional", "many classes", "wide table")]
    results += [
        xss_report,
        compare(make_diagnosed_report(), xss_report),
        build_report("hostile names"),
    ]
    five_class_report = build_report("five classes")
    with MonitoredPage(browser, tmp_path.as_uri()) as page:
        for number, result in enumerate([*results, five_class_report]):
            path = tmp_path / f"{number}.html"
            path.write_text(render(result, "html"), encoding="utf-8")
            page.goto(path.as_uri())
            assert_no_horizontal_overflow(page)
            assert page.locator("script, img").count() == 0
        assert page.locator(".series.main path").first.bounding_box()["width"] > 100
        names = page.locator(".confusion bdi")
        expect(names).to_have_text(2 * five_class_report.subject.classes)
        assert names.evaluate_all("all => all.every(one => one.scrollWidth <= one.clientWidth)")


@pytest.mark.parametrize("path", ["", "jobs/x", "v1/jobs", "streams/x", "projects/x", "compare"])
def test_every_page_asks_for_the_key_but_a_refresh_never_prompts(home_url, keyed_server, path):
    def fetch(**headers):
        return httpx.get(home_url + path, headers=BROWSER_HEADERS | headers, trust_env=False)

    assert (fetch().status_code, fetch().headers["www-authenticate"][:5]) == (401, "Basic")
    assert fetch(**{"X-Requested-With": "refresh"}).headers["www-authenticate"][:6] == "Bearer"
    assert (
        keyed_server.http.get(f"/{path}", headers={"Origin": "http://x.invalid"}).status_code == 403
    )
