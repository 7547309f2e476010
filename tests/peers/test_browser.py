"""The page and /docs in Chromium, directly and through nginx, with every other host blocked."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from sparse8 import TextModel, formats
from tests.deployed import ROOT
from tests.servers import eventually, running_server
from tests.service.calls import connect
from tests.service.lookups import upload_lookup
from tests.text.models import text_state

KEY = "a key & more"
NAME = "<script>"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def server():
    with running_server("--example", f"--api-key={KEY}") as running, connect(running, KEY) as http:
        upload_lookup(http, "lookup", layer=NAME).raise_for_status()
        file = formats.write(text_state("classify"), "safetensors")
        http.put("/v2/models/moods?format=safetensors", content=file).raise_for_status()
        yield running


@pytest.fixture(scope="module")
def other():
    with running_server("--example", "--api-key=another") as running:
        yield running


@contextmanager
def nginx(folder, servers):
    """`servers` is the configuration, with PORT for the port to listen on. Gives that port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    paths = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; events {{}}"
        f"http {{ access_log off; {paths} {servers.replace('PORT', f'127.0.0.1:{port}')} }}"
    )
    with subprocess.Popen(["nginx", "-e", "stderr", "-c", folder / "nginx.conf"]) as process:
        try:
            eventually(lambda: (folder / "pid").exists() or process.poll() is not None)
            yield port
        finally:
            process.terminate()


def sign_in(page, url, key=KEY):
    page.goto(url)
    page.get_by_label("Key").fill(key)
    page.get_by_role("button", name="Sign in").click()
    expect(page.locator("#example")).to_be_visible()


def run_shown_command(page, model, curl="curl"):
    command = page.locator(f"#{model} pre").inner_text().replace("curl", curl, 1)
    env = os.environ | {"SPARSE8_API_KEY": KEY}
    done = subprocess.run(["sh", "-c", command], env=env, capture_output=True, check=True)
    return json.loads(done.stdout)


def execute_in_docs(page, path):
    operation = page.locator(".opblock", has_text=path).first
    operation.locator(".opblock-summary-control").click()
    operation.get_by_role("button", name="Try it out").click()
    operation.get_by_role("button", name="Execute").click()
    return operation.locator(".live-responses-table")


@pytest.fixture
def page(server):
    """A tab that fails the test if it reaches for another host, or if a script fails."""
    problems = []

    def only_ours(route):
        if urlsplit(route.request.url).hostname == "127.0.0.1":
            return route.continue_()
        problems.append(route.request.url)
        route.abort()

    chromium = shutil.which("chromium")
    assert chromium, "this needs Chromium (apt install chromium)"
    with sync_playwright() as playwright:
        # The browser's own look-ups are blocked too.
        no_hosts = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=chromium, args=[no_hosts])
        tab = browser.new_page(ignore_https_errors=True)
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
    assert page.locator("script").count() == 1  # the page's own
    decoded = page.locator("img").evaluate_all("all => Promise.all(all.map(each => each.decode()))")
    assert len(decoded) == 3

    for model in "example", "lookup":
        assert run_shown_command(page, model)["model_name"] == model
    expect(page.locator("#lookup")).to_contain_text("export SPARSE8_API_KEY")
    page.get_by_role("link", name="lookup").first.click()
    expect(page.locator("#example")).to_have_count(0)
    expect(page.locator("#lookup .versions td").nth(4)).to_have_text("1")


def test_the_docs(server, page):
    page.goto(f"{server.url}/docs")
    expect(execute_in_docs(page, "/v2/health/live")).to_contain_text('"live": true')


def test_typing_a_text_on_a_phone(server, page):
    page.set_viewport_size({"width": 360, "height": 740})
    sign_in(page, server.url)
    page.locator("#moods").get_by_label("Text").fill("a very good film")
    page.locator("#moods").get_by_role("button", name="Run").click()
    model = TextModel(text_state("classify"))
    (scores,) = model.classify(["a very good film"])
    best = [model.labels[scores.argmax()], f"{scores.max():.3f}"]
    expect(page.locator(".answer tr").nth(1).locator("td")).to_have_text(best)
    for label in "Answered", "Failed", "99% within":
        expect(page.locator(f'[data-label="{label}"]')).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_two_servers_on_one_host_and_signing_out(server, other, page):
    sign_in(page, server.url)
    sign_in(page, other.url, "another")
    page.get_by_role("button", name="Sign out").click()
    page.get_by_label("Key").wait_for()
    page.goto(other.url)
    expect(page.get_by_label("Key")).to_be_visible()
    page.goto(server.url)
    expect(page.locator("#example")).to_be_visible()


@pytest.mark.parametrize(
    "location",
    [
        "location /ml/ { proxy_pass URL/; }",
        "location /ml { rewrite ^/ml/?(.*) /$1 break; proxy_pass URL; }",
    ],
    ids=["redirects", "passes"],
)
def test_under_a_prefix_without_its_final_slash(server, page, tmp_path, location):
    servers = f"server {{ listen PORT; {location.replace('URL', server.url)} }}"
    with nginx(tmp_path, servers) as port:
        root = f"http://127.0.0.1:{port}/ml"
        sign_in(page, root)
        expect(page.locator("#example pre")).to_contain_text(f"{root}/v2/models/example/infer")
        assert run_shown_command(page, "example")["model_name"] == "example"
        page.get_by_role("link", name="API").click()
        expect(execute_in_docs(page, "/v2/health/live")).to_contain_text('"live": true')


def test_the_docs_can_post_through_a_bare_proxy_with_no_key(page, tmp_path):
    with running_server("--example") as server:
        servers = f"server {{ listen PORT; location /ml/ {{ proxy_pass {server.url}/; }} }}"
        with nginx(tmp_path, servers) as port:
            page.goto(f"http://127.0.0.1:{port}/ml/docs")
            expect(execute_in_docs(page, "/v2/repository/index")).to_contain_text('"READY"')


def test_our_nginx_configuration_with_tls(server, page, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost"
    made = [*request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(made, check=True, capture_output=True)
    tls = f"listen PORT ssl; ssl_certificate {certificate}; ssl_certificate_key {key};"
    servers = (ROOT / "docker/nginx.conf").read_text().replace("listen 8000;", tls)
    for replica in "replica-1:8000", "replica-2:8000":
        servers = servers.replace(replica, urlsplit(server.url).netloc)
    with nginx(tmp_path, servers) as port:
        root = f"https://127.0.0.1:{port}"
        sign_in(page, root)
        assert [cookie["secure"] for cookie in page.context.cookies()] == [True]
        # The server's own HTML has it too, before the script runs.
        expect(page.locator("#example pre")).to_have_attribute("data-root", root)
        assert run_shown_command(page, "example", "curl --insecure")["model_name"] == "example"
