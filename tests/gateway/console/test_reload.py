"""An open console carries on across a reload, and asks to sign in after an exit."""

from playwright.sync_api import expect

from tests.gateway.console.driver import wait
from tests.harness import of_type

WATCH_FOR_TROUBLE = """
window.trouble = [];
new MutationObserver(() => {
  const found = document.querySelector(".notice, .offline, .unanswered");
  if (found) window.trouble.push(found.className);
}).observe(document, { childList: true, subtree: true, attributes: true });
"""


def test_a_reload_shows_nothing_and_a_prompt_sent_in_it_runs_once(console):
    console.serve()
    console.session("work", "/say before\n/ask make\n/say after")
    page = console.open("work")
    prompt = page.get_by_role("textbox", name="Prompt")
    expect(page.locator(".message")).to_have_text("before")
    prompt.fill("/say typed")
    page.evaluate(WATCH_FOR_TROUBLE)
    held = []
    page.route("**/app-state", lambda route: held.append(route), times=1)
    with page.expect_request("**/app-state"):
        assert wait(console.world.cli("reload")).status == 0
    expect(prompt).to_have_value("/say typed")
    prompt.press("Enter")
    expect(page.locator(".outgoing")).to_have_text("Sending: /say typed")
    page.keyboard.type("more")
    held[0].continue_()
    expect(page.locator(".outgoing")).to_be_empty()
    expect(prompt).to_have_value("more")
    assert wait(console.world.cli("approve", "work")).status == 0
    shown = ["before", "permission: allow", "after", "typed"]
    expect(page.locator(".message")).to_have_text(shown, use_inner_text=True)
    assert page.evaluate("window.trouble") == []


def test_output_and_an_approval_come_through_reloads_once(console):
    console.serve()
    gates = [console.world.folder / f"gate{number}" for number in range(2)]
    rounds = "".join(f"/await {gate}\n/repeat 50 /say {gate.name}-{{n}},\n" for gate in gates)
    console.session("work", f"/say begun,\n{rounds}/ask make")
    page = console.open("work")
    expect(page.locator(".message")).to_have_text("begun,")
    page.evaluate(WATCH_FOR_TROUBLE)

    def reload_and_hold_the_page():
        held = []
        page.route("**/app-state", lambda route: held.append(route), times=1)
        with page.expect_request("**/app-state"):
            assert wait(console.world.cli("reload")).status == 0
        while not held:  # Playwright calls the route's handler only while it is being used.
            page.evaluate("0")
        return held[0]

    said = "begun,"
    for gate in gates:
        held = reload_and_hold_the_page()
        gate.touch()
        held.continue_()
        said += "".join(f"{gate.name}-{number}," for number in range(50))
        expect(page.locator(".message")).to_have_text(said)
    allow = page.get_by_role("button", name="Allow", exact=True)
    expect(allow).to_be_visible()
    held = reload_and_hold_the_page()
    allow.click()
    held.continue_()
    expect(page.locator(".message")).to_have_text([said, "permission: allow"])
    assert page.evaluate("window.trouble") == []
    assert len(of_type(console.world.stored("work"), "permission.resolved")) == 1


def test_after_an_exit_that_keeps_turns_it_asks_to_sign_in_and_keeps_the_prompt(console):
    console.serve("--keep-turns", "1m")
    console.finished_session("work", "/say before")
    page = console.open("work")
    prompt = page.get_by_role("textbox", name="Prompt")
    prompt.fill("/say typed")
    console.expects_refusals = True
    wait(console.daemon.stop())
    expect(page.get_by_role("status")).to_contain_text("Connection lost")
    wait(console.world.serve())
    expect(page.get_by_role("status")).to_contain_text("sign in again")
    expect(prompt).to_have_value("/say typed")
