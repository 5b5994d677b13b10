"""The console shows a question's choices as equals, and a plan as Markdown."""

import json

from playwright.sync_api import expect


def test_a_question_offers_its_choices_and_a_plan_reads_as_one(console):
    choices = [{"optionId": name, "name": name, "kind": "allow_once"} for name in ("Live", "Test")]
    question = {"title": "Which database?", "kind": "other", "options": choices}
    text = "# Steps\n\n1. Drop it\n2. <img src=x onerror=alert(1)>"
    plan = {"title": "Ready?", "kind": "switch_mode", "rawInput": {"plan": text}}
    console.serve()
    console.session("work", f"/ask {json.dumps(question)}\n/ask {json.dumps(plan)}")
    page = console.open("work")
    card = page.locator(".request")
    expect(card).to_contain_text("Which database?")
    expect(card.get_by_role("button")).to_have_text(["Answer: Live", "Answer: Test", "Decline"])
    expect(card.locator(".primary")).to_have_count(0)
    card.get_by_role("button", name="Test").click()
    expect(page.locator(".message")).to_have_text("permission: Test")
    expect(page.get_by_label("Transcript")).to_contain_text("Answered “Test”")

    expect(card.get_by_role("heading", name="Steps")).to_be_visible()
    expect(card.get_by_role("listitem")).to_have_text(["Drop it", "<img src=x onerror=alert(1)>"])
    expect(card.locator("img")).to_have_count(0)
