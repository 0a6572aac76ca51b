"""`customs console` alone: long lists, an empty store and one that is away."""

from playwright.sync_api import expect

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
