"""A team's server behind a real Caddy with the docs' snippet, used from a real browser."""

import re
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest
import yaml
from playwright.sync_api import expect

from tests.support.programs import program
from tests.support.servers import ROOT, Server, environment, eventually, free_port, loopwatch
from tests.support.story import loop

pytestmark = pytest.mark.slow

SCREENS = {"phone": {"width": 375, "height": 760}, "desk": {"width": 1360, "height": 860}}
INGEST, RAJ = {"Authorization": "Bearer agents"}, {"Authorization": "Bearer token-of-raj"}
USERS = {"vera": {"role": "viewer", "token": "token-of-vera"}, "raj": {"role": "responder", "token": "token-of-raj"}}
ONLY_LOCAL = """{
    admin off
    default_bind 127.0.0.1
    local_certs
    skip_install_trust
    auto_https disable_redirects
    ocsp_stapling off
}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    caddy, folder, public = program("caddy"), tmp_path_factory.mktemp("team"), f"localhost:{free_port()}"
    settings = {"users": USERS, "ingest_token": "agents", "public_url": f"https://{public}"}
    (folder / "loopwatch.yaml").write_text(yaml.safe_dump(settings))
    with Server(folder, grpc_port=free_port()) as running, (folder / "caddy.log").open("w") as log:
        guide = (ROOT / "docs/guides/production.md").read_text()
        snippet = re.search(r"```\n(loopwatch\.example\.com {.*?)```", guide, re.S)
        here = {
            "loopwatch.example.com:14317": f"localhost:{free_port()}",
            "loopwatch.example.com": public,
            "127.0.0.1:4318": f"127.0.0.1:{running.port}",
            "127.0.0.1:4317": f"127.0.0.1:{running.grpc_port}",
        }
        (folder / "Caddyfile").write_text(ONLY_LOCAL + re.sub("|".join(here), lambda found: here[found[0]], snippet[1]))
        own = environment(HOME=folder, XDG_DATA_HOME=folder, XDG_CONFIG_HOME=folder)
        with subprocess.Popen([caddy, "run"], cwd=folder, env=own, stderr=log) as proxy:
            try:
                running.public, running.root = f"https://{public}", folder / "caddy/pki/authorities/local/root.crt"
                running.tls = eventually(lambda: client_once_ready(running, proxy))
                yield running
                running.tls.close()
            finally:
                proxy.kill()


def client_once_ready(server, proxy):
    assert proxy.poll() is None, (server.folder / "caddy.log").read_text()
    with suppress(OSError, httpx.TransportError):
        options = {"verify": ssl.create_default_context(cafile=server.root), "trust_env": False, "timeout": 60}
        httpx.get(f"{server.public}/healthz", **options)
        return httpx.Client(base_url=server.public, **options)


@pytest.fixture(params=SCREENS)
def page(browser, request):
    """The browser doesn't know Caddy's authority. `server.tls` checks the certificate."""
    permissions = ["clipboard-read", "clipboard-write"]
    context = browser.new_context(viewport=SCREENS[request.param], ignore_https_errors=True, permissions=permissions)
    yield context.new_page()
    context.close()


def new_alert(server, service):
    server.tls.post("/v1/traces", json=loop(4, service=service).otlp(), headers=INGEST).raise_for_status()
    return eventually(lambda: server.tls.get(f"/api/alerts?service={service}", headers=RAJ).json()["alerts"])[0]


def log_in(page, name):
    page.get_by_label("Token").fill(f"token-of-{name}")
    page.get_by_role("button", name="Log in").click()


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_viewer_follows_a_link_copies_a_setting_and_is_offered_no_action(server, page):
    alert = new_alert(server, f"viewed-{page.viewport_size['width']}")
    page.goto(alert["fix_url"])
    log_in(page, "mistyped")
    log_in(page, "vera")
    expect(page).to_have_url(alert["fix_url"])
    assert "#" in page.url and [cookie["secure"] for cookie in page.context.cookies()] == [True]
    for path in "/", "/alerts", "/status", f"/problems/{alert['problem_id']}", f"/alerts/{alert['id']}":
        page.goto(server.public + path)
        expect(page.locator("main :is(form[method=post] button, .menu:has(form[method=post])):visible")).to_have_count(
            0
        )
        assert fits(page), path
    page.get_by_role("link", name="This is not a problem").click()
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert "repeats: 5" in page.evaluate("navigator.clipboard.readText()") and fits(page)


def test_a_silence_survives_a_login_and_a_mistyped_rule(server, page):
    reason = f"deploy {page.viewport_size['width']}"
    page.goto(f"{server.public}/status")
    log_in(page, "raj")
    page.get_by_label("Rule", exact=True).fill("tool_lop")
    page.get_by_label("Reason").fill(reason)
    page.context.clear_cookies()
    page.get_by_role("button", name="Add silence").click()
    log_in(page, "raj")
    expect(page.get_by_text("this has not been done")).to_be_visible()
    assert fits(page)
    page.get_by_role("button", name="Add silence").click()
    expect(page.get_by_role("alert")).to_contain_text("did you mean tool_loop?")
    assert fits(page)
    page.get_by_label("Rule").fill("tool_loop")
    page.get_by_role("button", name="Add silence").dblclick()
    expect(page.locator("#silences li", has_text=reason)).to_contain_text(["by raj"])
    expect(page.locator("#silences li", has_text=reason)).to_have_count(1)


def test_a_guard_that_waits_behind_the_proxy_hears_a_pause_from_a_users_command(server):
    new_alert(server, "guarded")
    known = server.tls.get("/v1/orders?service=guarded", headers=INGEST).json()["version"]
    query = {"service": "guarded", "known": known, "wait": 50}
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.tls.get, "/v1/orders", params=query, headers=INGEST)
        done = loopwatch("pause", "guarded", "--url", server.url, LOOPWATCH_TOKEN="token-of-raj")
        assert done.returncode == 0, done.stderr
        assert '"pause"' in waiting.result().text
    assert server.tls.get("/api/pauses", headers=RAJ).json()["pauses"][0]["by"] == "raj"
