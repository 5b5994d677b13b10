"""Instructions, and an output that does not fit."""

from playwright.sync_api import expect

from tests.gateway.console.driver import assert_accessible


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_instructions_are_given_and_changed_and_an_invalid_output_is_resumed(console):
    console.serve(replies={"not the JSON": "/say 2"})
    page = console.open()
    expect(page.get_by_label("Agent")).to_have_value("scripted")
    page.get_by_text("More options").click()
    typed = {"Prompt": "/say hi", "Folder": str(console.world.work), "Instructions": "Be <b>rief."}
    for label, text in (typed | {"Name": "s"}).items():
        page.get_by_label(label).fill(text)
    press(page, "Start session")
    expect(page.locator(".end-line")).to_contain_text("Completed")
    assert "Be <b>rief." in console.agent.prompts()[0]

    check = {"output_schema": {"type": "integer"}, "max_attempts": 1}
    console.act("session.prompt", session_id="s", prompt='/say "<i>"', **check)
    expect(page.locator(".banner")).to_contain_text("The output is still invalid.")
    expect(page.locator(".row-facts")).to_contain_text("Invalid output")
    expect(page.locator(".session")).to_contain_text("The output is invalid: at $, '<i>' is not")
    assert_accessible(page)
    press(page, "Resume")
    expect(page.locator(".continuation")).to_contain_text("told what is wrong with its output")
    expect(page.locator(".row-facts")).to_contain_text("Idle")

    press(page, "Details")
    fact = page.locator("dt:text-is('Instructions') + dd")
    expect(fact).to_have_text("Be <b>rief.")
    page.get_by_text("Instructions, retries, caps and rules").click()
    page.get_by_label("Instructions").fill("")
    press(page, "Save")
    expect(fact).to_have_count(0)
    assert console.info("s")["instructions"] is None
