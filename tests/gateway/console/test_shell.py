"""The runtime alert, the connectivity warning, and signing in."""

from playwright.sync_api import expect

from tests.gateway.console.driver import assert_accessible, wait

ALERT = "The agent runtime has stopped, but your saved data is safe; to run agents again, "
# Runs before the page's own scripts, and notes what is there when the shell first is.
WATCH_FIRST_PAINT = """
new MutationObserver(() => {
  if (!document.querySelector("nav")) return;
  window.alertsAtFirst ??= document.querySelectorAll("[role=alert]").length;
}).observe(document, { childList: true, subtree: true });
"""
BLOCK_STORAGE = """
for (const area of ["localStorage", "sessionStorage"]) {
  Object.defineProperty(window, area, { get() { throw new DOMException("", "SecurityError"); } });
}
"""


def test_the_alert_stands_on_every_route_until_a_restart_succeeds(console):
    console.serve()
    console.finished_session("work", "/say saved words")
    page = console.open("work")
    alert, prompt = page.get_by_role("alert"), page.get_by_role("textbox", name="Prompt")
    send, transcript = page.get_by_role("button", name="Send"), page.get_by_label("Transcript")
    prompt.fill("/say half-typed")
    expect(alert).to_have_count(0)

    agentctl = console.daemon.agentctl
    agentctl.kill()
    expect(alert).to_contain_text(ALERT)
    assert str(agentctl.pid) not in alert.inner_text()
    expect(alert.get_by_role("button")).to_have_text(["Restart"])
    expect(page.get_by_role("status")).to_be_empty()
    expect(send).to_be_disabled()
    page.keyboard.press("Escape")
    page.get_by_role("link", name="New session").click()
    expect(page.get_by_role("button", name="Start session")).to_be_disabled()
    expect(alert).to_be_visible()

    page.go_back()
    page.add_init_script(WATCH_FIRST_PAINT)
    page.reload()
    expect(transcript.locator(".message")).to_have_text("saved words")
    assert page.evaluate("window.alertsAtFirst") == 1
    expect(prompt).to_have_value("/say half-typed")

    console.expects_refusals = True
    config = console.world.home / "config.toml"
    sound = config.read_text()
    config.write_text("no_such_setting = 1")
    held = []
    page.route("**/system/restart?*", lambda route: held.append(route), times=1)
    with page.expect_request("**/system/restart?*"):
        alert.get_by_role("button", name="Restart").click()
    expect(alert.get_by_role("button")).to_have_text("Restarting…")
    held[0].continue_()
    expect(alert).to_contain_text("The restart failed.")
    expect(alert).to_contain_text("no_such_setting")

    config.write_text(sound)
    boot_id = console.act("system.status")["boot_id"]
    page.evaluate("window.samePage = true")
    alert.get_by_role("button", name="Restart", exact=True).click()
    expect(alert).to_have_count(0)
    assert console.act("system.status")["boot_id"] != boot_id
    assert page.evaluate("window.samePage")
    expect(page.get_by_role("main")).to_be_focused()
    send.click()
    expect(transcript.locator(".message")).to_have_text(["saved words", "half-typed"])


def test_the_warning_shows_beside_the_alert_and_clears_alone(console):
    console.serve()
    console.finished_session("work", "/say saved words")
    tunnel = console.tunnel()
    page = console.open("work", through=tunnel)
    expect(page.locator(".message")).to_have_text("saved words")
    console.daemon.agentctl.kill()
    expect(page.get_by_role("alert")).to_contain_text(ALERT)

    tunnel.cut()
    expect(page.get_by_role("status")).to_contain_text("Connection lost")
    expect(page.get_by_role("alert").get_by_role("button")).to_be_disabled()
    expect(page.locator(".message")).to_have_text("saved words")
    assert_accessible(page)

    tunnel.mend()
    expect(page.get_by_role("status")).to_be_empty()
    expect(page.get_by_role("alert").get_by_role("button")).to_be_enabled()


def test_a_silent_connection_is_noticed_and_an_alert_without_restart_gives_guidance(console):
    console.serve("--restart", "never")
    page = console.new_page()
    page.clock.install()
    page.goto(console.act("console.open")["url"])
    expect(page.locator(".shell:not(.offline)")).to_be_attached()
    console.expects_refusals = True
    frozen = console.daemon.agentctl.parent()
    frozen.suspend()
    try:
        page.clock.run_for(21_000)
        expect(page.get_by_role("status")).to_contain_text("Connection lost")
    finally:
        frozen.resume()
    expect(page.get_by_role("status")).to_be_empty()

    console.daemon.agentctl.kill()
    advice = "stop kandev-trio (or the program that embeds it) and start it again."
    expect(page.get_by_role("alert")).to_have_text(ALERT + advice)
    expect(page.get_by_role("alert").get_by_role("button")).to_have_count(0)


def test_a_ticket_lets_one_browser_in_and_leaves_no_secret_in_a_url_or_a_cookie(console):
    console.serve()
    console.expects_refusals = True
    link = wait(console.world.cli("open", "--print")).out.strip()
    first, second = console.new_page(), console.new_page()
    urls = []
    first.on("request", lambda request: urls.append(request.url))
    first.on("websocket", lambda socket: urls.append(socket.url))
    first.goto(link)
    expect(first.get_by_role("button", name="Start session")).to_be_enabled()
    assert first.url == f"{console.daemon.url}/"
    assert any(url.endswith("/ws") for url in urls)
    assert not any(console.daemon.token in url for url in [link, *urls])
    assert first.context.cookies() == []

    second.goto(link)
    expect(second.get_by_role("status")).to_contain_text("has been used")
    expect(second.get_by_role("status")).to_contain_text(f"--home {console.world.home} open")
    expect(second.get_by_role("navigation")).to_have_count(0)

    second.goto(console.act("console.open")["url"])
    expect(second.get_by_role("navigation")).to_be_visible()


def test_after_stop_and_start_a_tab_signs_in_again_and_is_where_it_was(console):
    console.serve()
    console.expects_refusals = True
    console.session("work")
    page = console.open("work")
    page.get_by_role("textbox", name="Prompt").fill("half-typed")
    wait(console.daemon.stop())
    console.serve()
    advice = f"no longer valid. Run kandev-trio --home {console.world.home} open"
    expect(page.get_by_role("status")).to_contain_text(advice)

    page.context.new_page().goto(console.act("console.open")["url"])
    expect(page.get_by_role("status")).to_be_empty()
    expect(page.get_by_role("textbox", name="Prompt")).to_have_value("half-typed")

    wait(console.daemon.stop())
    console.serve()
    expect(page.get_by_role("status")).to_contain_text(advice)
    page.reload()
    page.goto(console.act("console.open")["url"])
    expect(page.get_by_role("heading", level=1)).to_have_text("work")
    expect(page.get_by_role("textbox", name="Prompt")).to_have_value("half-typed")


def test_the_console_works_with_storage_blocked(console):
    console.serve()
    page = console.new_page()
    page.add_init_script(BLOCK_STORAGE)
    page.goto(console.act("console.open")["url"])
    page.get_by_label("Prompt").fill("/say hello")
    page.get_by_label("Folder").fill(str(console.world.work))
    page.get_by_role("button", name="Start session").click()
    expect(page.locator(".message")).to_have_text("hello")
