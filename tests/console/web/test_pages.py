"""What an analyst and a security engineer do, in a real browser."""

import csv
import re

from playwright.sync_api import expect

from console.operator import local_operator
from tests.console.web.site import EMAIL, MARKUP, reloading
from tests.support.programs import eventually

BLOCKED_BAR = """() => {
    const chart = Chart.getChart("volume"), at = chart.data.datasets[3].data.findIndex(Boolean);
    return chart.getDatasetMeta(3).data[at].getCenterPoint();
}"""


def test_from_a_chart_to_a_call_and_its_six_decisions(either_site, page):
    page.goto(either_site.link())
    page.get_by_role("link", name="1h").click()
    page.wait_for_load_state()
    page.locator("#volume").click(position=page.evaluate(BLOCKED_BAR))
    expect(page).to_have_url(re.compile(r"/calls\?since=.*&until=.*&decision=block"))
    assert set(page.locator("tbody .badge").all_inner_texts()) == {"block"}
    page.get_by_role("link", name="crm / send").click()
    steps = page.locator(".steps li")
    expect(steps.locator(".badge")).to_have_text(["pass", "pass", "pass", "block", "skipped", "recorded"])
    expect(steps.nth(3)).to_contain_text("arguments.email")
    expect(page.locator("mark")).to_have_text("[CUSTOMS-REDACTED:email]")
    [row] = either_site.rows("--target", "send")
    for name in ("policy_version", "chain", "prev_hash", "hash"):
        expect(page.get_by_text(row[name], exact=True)).to_be_visible()
    assert EMAIL not in page.content()


def test_every_figure_leads_to_as_many_calls_as_it_counts(either_site, page):
    page.goto(either_site.link())
    page.goto(f"{either_site.admin}/?since=1h")
    figures = page.locator("a[href^='/calls?']:has(b), .heat a").evaluate_all(
        "all => all.map(a => [a.href, (a.querySelector('b') ?? a).textContent])"
    )
    assert len(figures) > 15
    for address, count in figures:
        assert f'id="total">{count}<' in page.request.get(address).text(), address


def test_the_filter_is_in_the_address_and_in_the_export(either_site, page):
    page.goto(either_site.link())
    page.get_by_role("link", name="Calls", exact=True).click()
    page.get_by_label("Agent").fill(MARKUP)
    page.get_by_label("Decision").select_option("block")
    page.get_by_label("Agent").press("Enter")
    expect(page).to_have_url(re.compile(r"/calls\?agent=[^&]+&decision=block$"))
    with page.expect_download() as download:
        page.get_by_role("link", name="Export CSV").click()
    text = download.value.path().read_text("utf-8-sig")
    assert [row["target"] for row in csv.DictReader(text.splitlines())] == ["'=1+1"]
    same = ("--agent", MARKUP, "--decision", "block")
    assert text == either_site.customs("audit", "calls", "--format", "csv", *same).stdout


def test_lineage_by_person_and_by_value(either_site, page):
    page.goto(either_site.link())
    page.get_by_role("link", name="Lineage").click()
    page.get_by_role("link", name="person-1").click()
    turn = page.locator(".timeline > li", has_text="chat model-1")
    expect(turn.locator("li", has_text="lookup")).not_to_contain_text("linked by time")
    expect(turn.locator("li", has_text="crm / send")).to_contain_text("linked by time")
    page.get_by_label("Value", exact=True).fill(EMAIL.upper())
    page.get_by_role("button", name="Follow value").click()
    expect(page.locator(".flow title")).to_have_text(["lookup", "bot", "send"])
    assert page.locator(".flow path.is-redact").count() == page.locator(".flow path.is-block").count() == 1
    assert EMAIL not in (page.url + page.content()).lower()


def test_triage_is_recorded_with_who_did_it(either_site, page):
    page.goto(either_site.link())
    page.goto(f"{either_site.admin}/alerts?agent=rogue&rule=tool.denied")
    page.locator("a.open").click()
    expect(page.get_by_role("link", name="crm / erase")).to_be_visible()
    page.get_by_label("Note").fill(f"Asked {EMAIL}")
    page.get_by_role("button", name="Resolve").click()
    expect(reloading(page, page.locator(".history"))).to_contain_text(f"resolve by {local_operator()}")
    expect(page.locator("h1 .is-resolved")).to_be_visible()
    assert EMAIL not in page.content()

    def refused():
        return "suspended" in either_site.call("spare", token=either_site.token(agent="rogue")).body.decode()

    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Suspend agent").click()
    eventually(refused)
    page.get_by_role("button", name="Resume").click()
    eventually(lambda: not refused())


def test_a_changed_tool_is_approved_and_then_quarantined(either_site, page):
    site = either_site
    site.change("changing", "A newer tool.")
    page.goto(site.link())
    page.get_by_role("link", name="Tools", exact=True).click()
    reloading(page, page.locator("tr:has(.is-changed) a", has_text="changing")).click()
    expect(page.locator("del")).to_contain_text('"A tool."')
    expect(page.locator("ins")).to_contain_text('"A newer tool."')
    page.get_by_role("button", name="Approve").click()
    eventually(lambda: site.listed()["changing"] == "A newer tool.")
    page.get_by_role("button", name="Quarantine").click()
    eventually(lambda: "changing" not in site.listed())
    expected = [("approve", local_operator()), ("quarantine", local_operator())]
    eventually(lambda: site.actions(target="changing") == expected)


def test_a_definition_that_changed_again_while_it_was_being_read_is_not_approved(site, page):
    site.change("ticket", "What was read.")
    page.goto(site.link())
    page.goto(f"{site.admin}/tools/review?route=crm&tool=ticket")
    reloading(page, page.locator("ins"))
    site.change("ticket", "What was not.")
    eventually(lambda: "What was not." in page.request.get(page.url).text())
    page.get_by_role("button", name="Approve").click()
    expect(page.get_by_role("alert")).to_contain_text("Nothing was approved")
    assert site.listed()["ticket"] == "A tool."


def test_names_in_free_text_are_masked_in_calls_and_in_spans(site, page):
    page.goto(site.link())
    ids = "SELECT call_id FROM summaries FINAL WHERE target IN ('ticket', 'model-1')"
    first, second = site.store.query(ids)
    for row in (first, second):
        page.goto(f"{site.admin}/calls/{row['call_id']}")
        expect(page.locator("mark")).to_have_text("[CUSTOMS-REDACTED:person]")
        assert "Lind" not in page.content()


def test_markup_stays_text_and_every_kind_of_page_fits_a_phone(site, page):
    page.goto(site.link())
    page.set_viewport_size({"width": 360, "height": 740})
    [call] = site.rows("--target", MARKUP)
    alert = site.store.value("SELECT id FROM alerts WHERE agent = {agent:String}", {"agent": MARKUP})
    named = page.evaluate("encodeURIComponent", MARKUP)
    for path in (
        *("/?since=1h", "/calls", f"/calls?person={named}&route={named}", f"/calls/{call['call_id']}"),
        *("/lineage", f"/lineage?person={named}!", "/alerts", f"/alerts/{alert}"),
        *("/tools", f"/tools/review?route=crm&tool={named}", f"/?since={named}"),
    ):
        page.goto(site.admin + path)
        expect(page.locator("main")).to_contain_text("<img id=planted src=x><b>bold</b>")
        assert page.locator("#planted, main img").count() == 0, path
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
    page.goto(f"{site.admin}/calls/{call['call_id']}")
    expect(page.locator(".payload")).to_contain_text(["<b>bold</b>", "<b>bold</b>"])


def test_the_keyboard_alone_reaches_a_chart_s_calls_and_the_theme(site, page):
    page.goto(site.link())
    page.goto(f"{site.admin}/?since=1h")

    def press(selector):
        for _ in range(60):
            page.keyboard.press("Tab")
            if page.evaluate("wanted => document.activeElement.matches(wanted)", selector):
                return page.keyboard.press("Enter")
        raise AssertionError(f"Tab does not reach {selector}")

    press("[data-theme-switch]")
    press("summary")
    press(".figures a")
    expect(page.locator("#total")).to_be_visible()
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
