"""A running Customs with some traffic in it, and a real browser."""

import contextlib
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.console.web.site import Site
from tests.support import clickhouse
from tests.support.programs import need

WAIT_MS = 30_000


@pytest.fixture(scope="package")
def browser():
    need("chromium")
    expect.set_options(timeout=WAIT_MS)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        yield browser


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("embedded")).busy() as site:
        yield site


@pytest.fixture(scope="module", params=["embedded", "server"])
def either_site(request, tmp_path_factory):
    if request.param == "embedded":
        yield request.getfixturevalue("site")
        return
    folder = tmp_path_factory.mktemp("server")
    with clickhouse.server(folder) as url, Site(folder, clickhouse=clickhouse.settings(url)).busy() as site:
        yield site


@pytest.fixture
def page(browser):
    """Fails the test if a script throws, the content policy is broken, or a request leaves this machine."""
    faults = []
    with contextlib.closing(browser.new_context()) as context:
        context.set_default_timeout(WAIT_MS)
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", lambda said: "Content Security" in said.text and faults.append(said.text))
        local = re.compile(r"http://(127\.0\.0\.1|localhost):")
        context.on("request", lambda sent: local.match(sent.url) or faults.append(sent.url))
        yield context.new_page()
    assert faults == []
