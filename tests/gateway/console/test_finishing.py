"""Retries, checks, caps and rules, and the way from a worktree to the person's branch."""

import re
import subprocess
from pathlib import Path

from playwright.sync_api import expect

from tests.gateway.console.driver import assert_accessible, git
from tests.gateway.console.scenes import USED_UP, cost
from tests.harness import ends

FOLLOW_UPS = {"was interrupted": "/say done", "its check": "/say fixed", "Use ninja": "/say sure"}
SETTINGS = ("retry_for", "max_cost", "max_tokens", "allow", "deny")


def settings(console, name):
    session = console.info(name)
    return [session[each] for each in SETTINGS]


def press(place, name):
    place.get_by_role("button", name=name, exact=True).click()


def test_the_form_and_details_take_limits_and_rules_and_name_what_is_wrong(console):
    console.serve()
    page = console.open()
    expect(page.get_by_label("Agent")).to_have_value("scripted")
    expect(page.get_by_label("Retry for")).to_be_hidden()
    page.get_by_text("More options").click()
    typed = {
        "Prompt": "/say hello",
        "Folder": str(console.world.work),
        "Name": "work",
        "Until this passes": "echo fine",
        "Retry for": "8 hours",
        "Cost cap": "2.50",
        "Allow rules": "edit(src/**)\n\nshell(make",
    }
    for label, text in typed.items():
        page.get_by_label(label).fill(text)
    press(page, "Start session")
    expect(page.locator(".problem")).to_contain_text("“Retry for” must be a duration")
    page.keyboard.press("Control+A")
    page.keyboard.type("1h30m")
    press(page, "Start session")
    expect(page.locator(".problem")).to_contain_text("shell(make")
    page.reload()
    for label, text in (typed | {"Retry for": "1h30m"}).items():
        expect(page.get_by_label(label)).to_have_value(text)
    assert console.act("session.list")["sessions"] == []

    page.get_by_label("Allow rules").fill("edit(src/**)")
    press(page, "Start session")
    expect(page.locator(".tool", has_text="echo fine")).to_contain_text("passed")
    assert settings(console, "work") == [5400, 2.5, None, ["edit(src/**)"], []]

    press(page, "Details")
    page.get_by_text("Retries, caps and rules").click()
    expect(page.get_by_label("Retry for")).to_have_value("1h30m")
    page.get_by_label("Cost cap").fill("")
    page.get_by_label("Token cap").fill("0")
    console.act("session.update", session_id="work", deny=["fetch"], max_tokens=7)
    expect(page.get_by_label("Deny rules")).to_have_value("fetch")
    page.mouse.click(2, 2)  # Beside the dialog.
    press(page, "Save")
    expect(page.get_by_role("button", name="Save")).to_be_disabled()
    assert settings(console, "work") == [5400, None, 0, ["edit(src/**)"], ["fetch"]]


def test_a_retry_says_when_it_starts_and_can_be_started_now_or_withdrawn(console):
    console.serve(replies=FOLLOW_UPS)
    console.session("work", USED_UP, retry_for=86400)
    page = console.open("work")
    expect(page.get_by_role("navigation")).to_contain_text("Retry at")
    expect(page.locator(".activity")).to_contain_text("The retry starts at")
    expect(page.locator(".tone-failed, .banner")).to_have_count(0)
    expect(page).to_have_title("work · kandev-trio")
    press(page, "Retry now")
    expect(page.locator(".message")).to_have_text("done")
    expect(page.locator(".continuation summary")).to_contain_text("Retry 1")
    expect(page.locator(".bubble")).to_have_count(1)

    for prompt in (USED_UP, "/say behind"):
        console.act("session.prompt", session_id="work", prompt=prompt)
    press(page.locator(".activity"), "Withdraw")
    expect(page.locator(".message")).to_have_text(["done", "behind"])
    expect(page.locator(".prompt", has_text="Retry 1").last).to_contain_text("Not sent")
    expect(page.get_by_label("Transcript")).not_to_contain_text("follows")


def test_checks_show_their_output_and_one_that_never_passed_can_be_resumed(console):
    console.serve(replies=FOLLOW_UPS)
    console.session("work")
    page = console.open("work")
    page.get_by_label("Prompt").fill("/say first")
    press(page, "Until…")
    page.keyboard.type("cat proof")
    page.get_by_label("Most checks").fill("none")
    page.keyboard.press("Enter")
    expect(page.locator(".problem")).to_contain_text("“Most checks” must be a whole number")
    page.get_by_label("Most checks").fill("2")
    page.keyboard.press("Enter")
    expect(page.locator(".banner")).to_contain_text("The check still fails")
    expect(page).to_have_title("(1) work · kandev-trio")
    expect(page.locator(".tool .verb")).to_have_text(["Check", "Check 2"])
    expect(page.locator(".tool .output")).to_contain_text(["No such file"] * 2)
    expect(page.get_by_label("Until this passes")).to_be_hidden()

    (console.world.work / "proof").touch()
    press(page, "Resume")
    expect(page.locator(".tool-result")).to_have_text(["exit 1", "exit 1", "passed"])
    expect(page.locator(".continuation summary")).to_contain_text(["Follow-up", "runs again"])
    expect(page.locator(".bubble")).to_have_text(["/say first"])
    expect(page).to_have_title("work · kandev-trio")


def test_a_cap_is_raised_to_a_total_above_what_was_spent(console):
    console.serve()
    console.finished_session("other", cost(0.25) + "\n/say done")
    console.finished_session("work", cost(1.5), "/say next", max_cost=1)
    page = console.open("work")
    expect(page.locator(".banner")).to_contain_text("$1.50 of $1.00")
    expect(page.get_by_role("navigation")).to_contain_text("Total cost $1.75")
    expect(page).to_have_title("(1) work · kandev-trio")
    page.get_by_label("Cost cap").fill("1.2")
    press(page, "Raise and resume")
    expect(page.locator(".problem")).to_contain_text("must be above the $1.50")
    assert console.info("work")["max_cost"] == 1
    page.get_by_label("Cost cap").fill("3")
    console.act("session.update", session_id="work", max_cost=1.1)
    expect(page.locator(".banner")).to_contain_text("$1.50 of $1.10")
    page.get_by_label("Cost cap").press("Enter")
    expect(page.locator(".message")).to_have_text("next")
    assert console.info("work")["max_cost"] == 3


def test_a_request_is_allowed_with_its_rule_or_denied_with_a_message(console):
    console.serve(replies=FOLLOW_UPS)
    console.session("work", "/ask make one\n/ask make one\n/ask make it\n/ask make two\n/hang")
    page = console.open("work")
    request = page.get_by_role("group", name="Permission request")
    expect(request.locator(".keep-rule code")).to_have_text("shell(make one)")
    request.get_by_role("button", name="keep the rule").dblclick(delay=100)
    expect(request.locator("pre")).to_have_text("make it")
    expect(page.get_by_label("Transcript")).to_contain_text("Allowed by the rule shell(make one)")
    assert console.info("work")["allow"] == ["shell(make one)"]

    request.get_by_text("Deny with a message").click()
    request.get_by_label("Message").fill("Too late")
    page.reload()
    expect(request.get_by_label("Message")).to_have_value("Too late")
    (waiting,) = console.info("work")["pending_permissions"]
    answer = {"permission_id": waiting["permission_id"], "option_id": "allow"}
    console.act("permission.respond", session_id="work", **answer)
    expect(request.locator("pre")).to_have_text("make two")
    expect(page.get_by_label("Prompt")).to_have_value("Too late")

    request.get_by_text("Deny with a message").click()
    press(request, "Deny and send")  # With nothing to send, it answers nothing.
    request.get_by_label("Message").fill("Use ninja")
    assert_accessible(page)
    press(request, "Deny and send")
    expect(page.locator(".message").last).to_have_text("sure")
    expect(page.locator(".bubble").last).to_have_text("Use ninja")
    expect(page.get_by_label("Prompt")).to_have_value("Too late")
    console.act("session.wait", session_id="work")
    assert ends(console.world.stored()) == [("cancelled", "feedback"), ("completed", "end_turn")]


def test_a_worktree_is_set_up_read_merged_and_archived(console):
    console.serve()
    console.make_repository()
    work = console.world.work
    git(work, "config", "user.name", "A")
    git(work, "config", "user.email", "a@example.com")
    page = console.open()
    expect(page.get_by_label("Agent")).to_have_value("scripted")
    page.get_by_label("new git worktree").check()
    page.get_by_text("More options").click()
    setup = r"printf '\0\1' > a.bin; printf '++ <b>\ndiff --git x\n' > 'b é.txt'"
    setup += r"; test -e '`late`' || { printf '9%%\r\033[31mbroke'; exit 3; }"
    typed = {"Prompt": "/say hi", "Folder": str(work), "Name": "work", "Setup": setup}
    for label, text in (typed | {"Base": "nowhere"}).items():
        page.get_by_label(label).fill(text)
    press(page, "Start session")
    expect(page.locator(".problem")).to_contain_text("nowhere")
    page.get_by_label("Base").fill("HEAD")
    press(page, "Start session")
    expect(page.locator(".line", has_text="Setup")).to_contain_text(setup)
    tree = Path(console.act("session.wait", session_id="work")["cwd"])
    expect(page.locator(".banner-cause")).to_have_text(re.compile(r"status 3\.$"))
    assert page.locator(".end-error").text_content().endswith("ends:\nbroke")
    (tree / "`late`").touch()
    press(page, "Resume")
    expect(page.locator(".end-line").last).to_contain_text("Completed")
    (tree / "`late`").unlink()

    press(page, "Changes")
    dialog = page.get_by_role("dialog")
    expect(dialog.locator(".subject")).to_have_text(["a.bin", "b é.txt"])
    expect(dialog.locator(".tool").first).to_contain_text("A binary file")
    expect(dialog.locator(".added span:not(.sign)")).to_have_text(["++ <b>", "diff --git x"])
    press(dialog, "Merge…")
    dialog.get_by_label("Squash").check()
    dialog.get_by_label("Commit message").fill("Add it all")
    assert_accessible(page)
    (tree / "`late`").write_text("work\n")
    press(dialog, "Merge")
    expect(dialog.locator(".merge-state")).to_contain_text("Nothing was merged")
    expect(dialog.locator(".subject")).to_have_count(3)
    (work / "`late`").write_text("mine\n")
    press(dialog, "Merge…")
    press(dialog, "Merge")
    expect(dialog.locator(".merge-state")).to_contain_text("`late`")
    (work / "`late`").unlink()
    press(dialog, "Merge…")
    press(dialog, "Merge")
    expect(dialog.locator(".merged")).to_contain_text("Merged into")
    log = subprocess.check_output(["git", "-C", work, "log", "--format=%s"], text=True)
    assert log == "Add it all\nBegin\n"
    assert (work / "`late`").read_text() == "work\n"

    press(dialog, "Close")
    press(page, "Details")
    press(dialog, "Archive session…")
    press(dialog, "Archive")
    expect(page.get_by_role("button", name="Show 1 archived")).to_be_visible()
    expect(page.locator(".row")).to_have_count(0)
    page.reload()
    press(page, "Show 1 archived")
    page.locator(".row").click()
    expect(page.locator(".message")).to_have_text("hi")
    expect(page.locator(".banner")).to_contain_text("Archived")
    expect(page.get_by_label("Prompt")).to_be_hidden()
    assert not tree.exists()
