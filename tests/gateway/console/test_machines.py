"""A session on another machine, from the form to its removal."""

from playwright.sync_api import expect

from tests.backend.machines import Far
from tests.gateway.console.driver import assert_accessible, wait


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_the_form_offers_machines_and_the_page_says_what_a_broken_link_hides(console):
    console.make_repository()
    far = Far(console.world)
    wait(far.serve())
    console.daemon = far.daemon
    page = console.open()
    page.get_by_label("Machine", exact=True).select_option("far")
    expect(page.locator("#cwd-hint")).to_contain_text("A folder on far")
    expect(page.locator("#agent option[value=claude]")).to_be_attached()
    page.get_by_label("Agent").select_option("demo")
    page.get_by_label("Work in a new git worktree").check()
    expect(page.locator("#cwd-hint")).to_contain_text("sent to far")
    typed = {
        "Prompt": "/say working\n/ask make\n/hang",
        "Folder": str(console.world.work),
        "Name": "s",
    }
    for label, text in typed.items():
        page.get_by_label(label).fill(text)
    page.reload()
    expect(page.get_by_label("Machine", exact=True)).to_have_value("far")
    assert_accessible(page)
    press(page, "Start session")
    expect(page.locator(".row-facts")).to_contain_text("Needs approval · demo on far")
    expect(page.locator(".session")).to_contain_text("The agent runs on")

    press(page, "Allow")
    expect(page.locator(".row-facts")).to_contain_text("Running")
    far.cut()
    expect(page.locator(".row-facts")).to_contain_text("Machine not answering")
    console.act("session.cancel", session_id="s")
    press(page, "Changes")
    expect(page.get_by_role("dialog")).to_contain_text("newer work on the machine far")
    page.keyboard.press("Escape")
    press(page, "Details")
    expect(page.locator("dt:text-is('Machine') + dd")).to_have_text("far")
    expect(page.get_by_role("dialog")).to_contain_text("may work on until the lease ends")
    press(page, "Remove session…")
    expect(page.locator(".losses")).to_contain_text("has not come back from its machine")
    press(page, "Remove anyway")
    expect(page.locator(".notices")).to_contain_text("is left on the machine far")
    assert_accessible(page)
    press(page, "Dismiss")
    expect(page.locator(".notice")).to_have_count(0)

    page.close()
    far.mend()
    console.finished_session("back", "/say back", agent="demo", machine="far")
    wait(far.finish(None))
