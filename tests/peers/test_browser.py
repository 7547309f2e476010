"""The page and /docs in Chromium, with every other host blocked."""

import json
import os
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.servers import running_server
from tests.service.calls import connect
from tests.service.lookups import upload_lookup

KEY = "a key & more"
NAME = "<script>"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def server():
    with running_server("--example", f"--api-key={KEY}") as running, connect(running, KEY) as http:
        upload_lookup(http, "lookup", layer=NAME).raise_for_status()
        yield running


@pytest.fixture
def page(server):
    """A tab that fails the test if it reaches for another host, or if a script fails."""
    problems = []

    def only_ours(route):
        if route.request.url.startswith(f"{server.url}/"):
            return route.continue_()
        problems.append(route.request.url)
        route.abort()

    chromium = shutil.which("chromium")
    assert chromium, "this needs Chromium (apt install chromium)"
    with sync_playwright() as playwright:
        # The browser's own look-ups are blocked too.
        no_hosts = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=chromium, args=[no_hosts])
        tab = browser.new_page()
        tab.route("**/*", only_ours)
        tab.on("pageerror", problems.append)
        yield tab
        browser.close()
    assert problems == []


def test_the_page(server, page):
    page.goto(server.url)
    assert "lookup" not in page.content()
    page.get_by_label("Key").fill(KEY)
    page.get_by_role("button", name="Sign in").click()

    expect(page.locator("#lookup figcaption code")).to_have_text(NAME)
    assert page.locator("script").count() == 0
    decoded = page.locator("img").evaluate_all("all => Promise.all(all.map(each => each.decode()))")
    assert len(decoded) == 2

    for model in "example", "lookup":
        command = page.locator(f"#{model} pre").inner_text()
        env = os.environ | {"SPARSE8_API_KEY": KEY}
        done = subprocess.run(["sh", "-c", command], env=env, capture_output=True, check=True)
        assert json.loads(done.stdout)["model_name"] == model
    page.get_by_role("link", name="lookup").first.click()
    expect(page.locator("#example")).to_have_count(0)
    expect(page.locator("#lookup .versions td").nth(4)).to_have_text("1")


def test_the_docs(server, page):
    page.goto(f"{server.url}/docs")
    probe = page.locator(".opblock", has_text="/v2/health/live")
    probe.locator(".opblock-summary-control").click()
    probe.get_by_role("button", name="Try it out").click()
    probe.get_by_role("button", name="Execute").click()
    expect(probe.locator(".live-responses-table")).to_contain_text('"live": true')
