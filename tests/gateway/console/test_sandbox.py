"""A sandboxed session from the form. `make test-sandbox` runs this, with only a loopback."""

from types import SimpleNamespace

from playwright.sync_api import expect

from tests.gateway.console.driver import NARROW, assert_accessible
from tests.gateway.console.test_finishing import press
from tests.sandbox.offline import AGENT, needs_bubblewrap, needs_no_network, web_server

pytestmark = [needs_bubblewrap, needs_no_network]


def test_the_form_makes_a_sandbox_and_a_blocked_host_is_allowed_from_its_notice(console):
    console.serve()
    console.world.configure(shell=SimpleNamespace(command=AGENT))
    console.make_repository()
    page = console.open(viewport=NARROW)
    page.get_by_label("Agent").select_option("shell")
    page.get_by_label("sandbox").check()
    expect(page.get_by_label("new git worktree")).to_be_checked()
    expect(page.get_by_label("Permissions")).to_have_value("allow")
    page.get_by_label("Folder").fill(str(console.world.work))
    page.get_by_label("Name").fill("work")
    with web_server() as port:
        fetch = f"curl -s --noproxy '' http://localhost:{port}/"
        page.get_by_label("Prompt").fill(fetch)
        press(page, "Start session")
        expect(page.locator(".blocked")).to_contain_text("The sandbox has blocked localhost")
        assert_accessible(page)
        console.act("session.update", session_id="work", allow=["edit(src/**)"])
        press(page, "Allow fetch(localhost)")
        expect(page.locator(".blocked")).to_contain_text("Now allowed")
        assert console.info("work")["allow"] == ["fetch(localhost)", "edit(src/**)"]
        console.act("session.prompt", session_id="work", prompt=fetch)
        expect(page.locator(".message").last).to_have_text("hello")
    press(page, "Details")
    expect(page.get_by_role("dialog")).to_contain_text("SandboxYes")
