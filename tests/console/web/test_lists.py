"""`customs console` alone: long lists, an empty store and one that is away."""

import json

from playwright.sync_api import expect

from schemas import events
from schemas.alerts import Alert
from tests.console.web.site import Site
from tests.support.programs import free_port
from tests.support.trail import open_trail


def test_an_empty_store_says_what_to_do_and_pages_miss_no_call(tmp_path, page):
    site = Site(tmp_path)
    with open_trail(tmp_path, site.path.read_text()) as trail, site.running("console"):
        page.goto(site.link())
        for name in ("Overview", "Calls", "Lineage", "Alerts", "Tools"):
            page.get_by_role("link", name=name, exact=True).click()
            expect(page.locator("h1")).to_contain_text(name)
            expect(page.locator(".empty")).to_be_visible()
        page.goto(f"{site.admin}/?since=5m")
        # Forty calls share each instant, and the instants lie days apart.
        now, day = trail.now(), 86_400_000_000
        made = (trail.events(time=now - (n // 40) * day * 2, target=f"t{n}") for n in range(120))
        trail.append(*(event for call in made for event in call))
        expect(page.locator(".tiles b").first).to_have_text("40")  # with no reload
        page.goto(f"{site.admin}/calls")
        seen = page.locator("a.open").all_inner_texts()
        while (older := page.get_by_role("link", name="Older")).count():
            page.goto(site.admin + older.get_attribute("href"))
            seen += page.locator("a.open").all_inner_texts()
        assert sorted(seen) == sorted(f"crm / t{n}" for n in range(120))


def test_without_the_store_the_console_says_so_and_still_shows_tools(tmp_path, page):
    site = Site(tmp_path, clickhouse={"url": f"http://127.0.0.1:{free_port()}"})
    with site.running("console"):
        page.goto(site.link())
        expect(page.get_by_role("alert")).to_contain_text("The store is away")
        page.get_by_role("link", name="Tools").click()
        expect(page.locator(".empty")).to_contain_text("No tools yet")
        page.goto(f"{site.admin}/calls?person=ada")
        page.get_by_role("link", name="suspended").click()
        for kind, name in (("Agent", "bot"), ("Person", "ada")):
            page.get_by_label(kind, exact=True).fill(name)
            page.get_by_role("button", name=f"Suspend {kind.lower()}").click()
            expect(page.locator(".access li", has_text=name)).to_contain_text("suspended")
        expect(page.get_by_role("alert")).to_contain_text("check that this is their id")
    assert "check that this is the id" in site.customs("people", "suspend", "bob").stderr
    assert site.customs("people", "list").stdout.count("True") == 2


def test_names_that_an_earlier_release_recorded_are_masked_wherever_they_are_shown(tmp_path, page):
    site, target = Site(tmp_path), "drive://legal/Complaint by Maria Lind, draft"
    failed = {"outcome": "error", "step": "results", "rule": "upstream.error"}
    failed["reason"] = "the upstream answered 500: no account for Maria Lind"
    with open_trail(tmp_path, site.path.read_text()) as trail, site.running("console"):
        trail.append(*trail.events(target=target, method="resources/read", closing=failed))
        call = trail.rows()[0]["call_id"]
        row = Alert("a1", "upstream.error", "low", "Failed", failed["reason"], target=target).row()
        trail.store.insert("alerts", {name: [value] for name, value in row.items()})
        page.goto(site.link())
        erased = site.customs("audit", "erase", "--call", call, "--yes")
        assert "1 of the calls also name someone" in erased.stderr
        shown = [erased.stdout, site.customs("audit", "show", call).stdout, json.dumps(site.rows())]
        for path in (
            "/calls",
            f"/calls/{call}",
            "/calls.csv",
            "/lineage?person=ada",
            "/alerts",
            "/alerts/a1",
        ):
            shown.append(page.request.get(site.admin + path).text())
        for text in shown:
            assert "Complaint by [CUSTOMS-REDACTED:person]" in text and "Maria" not in text


def test_cut_lists_say_so(tmp_path, page):
    site = Site(tmp_path)
    with open_trail(tmp_path, site.path.read_text()) as trail, site.running("console"):
        trail.append(*(event for n in range(9) for event in trail.events(target=f"t{n}")))
        first, _ = trail.events(call=(call := trail.new_id()), target="t0")
        streamed = ({"call": call, "n": n, "person": "ada"} for n in range(1, 600))
        notes = ({"rule": "action.acknowledge", "detail": {"alert": "a1"}} for _ in range(51))
        trail.append(
            first,
            *(events.encode(events.new_record("message", fields)) for fields in streamed),
            *(events.encode(events.new_record("action", fields)) for fields in notes),
        )
        row = Alert("a1", "flow", "low", "A value flowed").row()
        trail.store.insert("alerts", {name: [value] for name, value in row.items()})
        page.goto(site.link())
        for path, words in (
            ("/", "top 8"),
            (f"/calls/{call}", "first 499 events"),
            ("/alerts/a1", "latest 50"),
        ):
            assert words in page.request.get(site.admin + path).text(), path


def test_an_unattended_call_says_so(tmp_path, page):
    site = Site(tmp_path)
    with open_trail(tmp_path, site.path.read_text()) as trail, site.running("console"):
        trail.append(
            *trail.events(), *trail.events(unattended=True, closing={"server_version": "2024-11-05"})
        )
        assert [row["unattended"] for row in trail.rows()] == [False, True]
        assert trail.verify().damage == []
        page.goto(site.link())
        page.goto(f"{site.admin}/calls")
        page.locator("tr", has_text="unattended").locator("a.open").click()
        expect(page.locator("h1")).to_contain_text("unattended")
        expect(page.get_by_text("the server spoke 2024-11-05")).to_be_visible()


def test_a_held_call_its_decision_and_the_call_that_ran_are_linked(tmp_path, page):
    site, held = Site(tmp_path), {"approval": "a1", "decision": "block", "rule": "approval.required"}
    decision = events.new_record(
        "action", {"rule": "action.approve_call", "person": "vera", "approval": "a1"}
    )
    with open_trail(tmp_path, site.path.read_text()) as trail, site.running("console"):
        trail.append(*trail.events(), *trail.events(**held), events.encode(decision))
        trail.append(*trail.events(approval="a1", approved_by="vera"))
        assert trail.verify().damage == []
        page.goto(site.link())
        page.goto(f"{site.admin}/calls/{trail.rows()[-1]['call_id']}")
        expect(page.locator(".history")).to_contain_text("approve_call by vera")
        page.get_by_role("link", name="Calls of this approval").click()
        expect(page.locator("a.open")).to_have_count(2)
