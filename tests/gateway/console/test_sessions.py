"""The list of sessions, and what a person can do with one."""

import json
import re

from playwright.sync_api import expect

from tests.gateway.console.driver import NARROW, assert_accessible, wait
from tests.gateway.console.scenes import working_day
from tests.harness import PEER_DISCONNECTED, ends


def ask(**call):
    return f"/ask {json.dumps(call)}"


def test_an_empty_console_says_how_to_begin_and_starts_a_session_by_keyboard(console):
    console.serve()
    page = console.open()
    expect(page.get_by_role("main")).to_contain_text(f"--home {console.world.home} run")
    expect(page.get_by_label("Agent")).to_have_value("scripted")
    assert_accessible(page)

    page.get_by_label("Prompt").focus()
    page.keyboard.type("/say hello")
    page.keyboard.press("Tab")
    page.keyboard.type("/no/such/folder\n")
    expect(page.get_by_role("main")).to_contain_text("No such folder: /no/such/folder")
    page.keyboard.press("Control+A")
    page.keyboard.insert_text(str(console.world.work))
    page.keyboard.press("Enter")
    expect(page.locator(".message")).to_have_text("hello")
    (session,) = console.act("session.list")["sessions"]
    assert page.url.endswith(f"/#/sessions/{session['id']}")


def test_a_working_day_is_listed_by_need_and_each_transcript_is_whole(console):
    page = working_day(console)
    names = ["flaky-lease", "dark-theme", "audit", "postgres-17", "release-notes"]
    expect(page.locator(".row-name")).to_have_text(names)
    expect(page).to_have_title("(2) kandev-trio")
    row = page.get_by_role("link", name="flaky-lease")
    expect(row).to_contain_text("Needs approval · scripted · billing")
    expect(row).to_contain_text("$0.42")

    row.click()
    transcript = page.get_by_label("Transcript")
    expect(transcript.locator("strong")).to_have_text("wall clock")
    expect(transcript.locator(".thought .prose")).to_be_hidden()
    transcript.get_by_text("Thought").click()
    expect(transcript.locator(".thought .prose")).to_contain_text("depends on timing")
    command = transcript.locator(".tool", has_text="pytest tests/test_lease.py")
    expect(command).to_contain_text("exit 1")
    expect(command.get_by_text("3 failed, 47 passed")).to_be_visible()
    expect(transcript.locator(".diff .removed")).to_contain_text(["time.time()"])
    expect(transcript.locator(".diff .added")).to_contain_text(["SKEW"])
    expect(transcript.locator(".plan")).to_contain_text("2 of 3 done")
    assert_accessible(page)

    page.get_by_role("link", name="release-notes").click()
    expect(transcript.get_by_role("heading")).to_have_text("Release 2.4")
    expect(transcript.get_by_role("cell", name="96 ms")).to_be_visible()
    expect(transcript.get_by_role("link")).to_have_attribute("href", "https://example.com/tax")

    page.set_viewport_size(NARROW)
    page.get_by_role("link", name="All sessions").click()
    page.get_by_role("link", name="dark-theme").click()
    expect(page.locator(".banner.failed")).to_be_visible()
    page.get_by_role("button", name="Details").click()
    expect(page.get_by_role("dialog")).to_contain_text("1 turn")
    assert_accessible(page)


def test_a_permission_shows_all_that_it_asks_and_is_answered_here_or_elsewhere(console):
    console.serve()
    diff = {"type": "diff", "path": "/x/run.sh", "oldText": "a\nb\n", "newText": "a\r\nb"}
    misnamed = {
        "options": [{"optionId": "a", "name": "Deny", "kind": "allow_always"}],
        "toolCall": {"kind": "execute", "title": "As root", "rawInput": {"command": "x " * 2**18}},
    }
    later = [
        ask(kind="delete", title="Delete files", locations=[{"path": "/x/a"}, {"path": "/x/b"}]),
        ask(kind="edit", title="Tidy up", content=[diff]),
        "/request "
        + json.dumps({"id": 1, "method": "session/request_permission", "params": misnamed}),
        "/hang",
    ]
    console.session("work", "/ask make one\n/ask make \u202etwo")
    page = console.open("work")
    request = page.get_by_role("group", name="Permission request")
    expect(request.locator("pre")).to_have_text(["make one"])
    expect(page).to_have_title(re.compile(r"^\(1\) work"))
    request.get_by_role("button", name="Allow", exact=True).dblclick(delay=100)

    expect(request).to_contain_text(r"make \u{202e}two")
    assert wait(console.world.cli("deny", "work")).status == 0
    expect(request).to_have_count(0)
    expect(page.locator(".message")).to_have_text(["permission: allow", "permission: reject"])
    expect(page.locator(".line .verb, .refusal")).to_have_text(["Allowed", "Denied by you"])
    expect(page).to_have_title("work · kandev-trio")

    console.act("session.prompt", session_id="work", prompt="\n".join(later))
    expect(request.locator("pre")).to_have_text(["Delete files", "/x/a\n/x/b"])
    request.get_by_role("button", name="Deny").click()
    expect(request.locator("pre")).to_have_text(["Tidy up"])
    rows = ["a", "b", r"a\u{d}", "b", "No newline at the end"]
    expect(request.locator(".diff span:not(.sign)")).to_have_text(rows)
    expect(request.locator(".added")).to_have_count(2)
    request.get_by_role("button", name="Deny").click()
    expect(request.locator("pre").first).to_have_text("As root")
    expect(request.get_by_text("It asks for more than is shown")).to_be_in_viewport()
    expect(request.get_by_role("button")).to_have_text(["Always allow: Deny", "Deny"])


def test_prompts_wait_for_a_slot_queue_up_to_a_limit_and_can_be_withdrawn_or_cancelled(console):
    console.world.configure("max_running_turns = 1")
    console.daemon = wait(console.world.serve())
    console.session("first", "/hang", *["queued"] * 100, agent="demo")
    console.session("work", "/say begun\n/hang", agent="demo")
    page = console.open("first")
    prompt, queued = page.get_by_role("textbox", name="Prompt"), page.locator(".queued")
    prompt.fill("one too many")
    prompt.press("Enter")
    expect(page.locator(".problem")).to_contain_text("100 turns queued")
    expect(prompt).to_have_value("one too many")

    page.goto(f"{console.daemon.url}/#/sessions/work")
    expect(page.locator(".pill")).to_have_text("Waiting")
    expect(queued.get_by_role("button", name="Withdraw")).to_have_count(1)
    console.act("session.cancel", session_id="first")
    expect(page.locator(".message")).to_have_text("begun")
    for text in ("second", "third"):
        prompt.fill(text)
        prompt.press("Enter")
        expect(prompt).to_have_value("")
    expect(queued.locator(".bubble")).to_have_text(["second", "third"])

    queued.first.get_by_role("button", name="Withdraw").click()
    expect(queued.locator(".bubble")).to_have_text(["third"])
    expect(prompt).to_be_focused()
    assert console.act("session.get", session_id="work")["state"] == "running"
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator(".pill")).to_have_text("Idle")
    assert ends(console.world.stored()) == [("cancelled", "user")] * (101 + 3)


def test_sigterm_in_mid_turn_is_calm_and_resumes(console):
    script = {"on": {"session/cancel": PEER_DISCONNECTED}, "replies": {"interrupted": "/say again"}}
    console.serve(**script)
    console.expects_refusals = True
    console.session("work", "/say begun\n/hang")
    page = console.open("work")
    expect(page.locator(".message")).to_have_text("begun")
    wait(console.daemon.stop())
    expect(page.get_by_role("status")).to_contain_text("Connection lost")
    expect(page.locator(".banner.stopped")).to_contain_text("Nothing is lost")
    expect(page.get_by_role("button", name="Resume")).to_be_disabled()
    expect(page.locator(".failed, .tone-failed, [role=alert]")).to_have_count(0)

    console.daemon = wait(console.world.serve())
    page = console.open("work")
    page.get_by_role("button", name="Resume").click()
    expect(page.locator(".message")).to_have_text(["begun", "again"])
    expect(page.locator(".banner")).to_have_count(0)


def test_a_real_failure_gets_the_red_banner_with_advice(console):
    console.serve()
    console.session("work")
    page = console.open("work")
    console.act("session.prompt", session_id="work", prompt=PEER_DISCONNECTED)
    banner = page.locator(".banner.failed")
    expect(banner).to_contain_text("peer disconnected before response")
    expect(banner).to_contain_text("Resume starts the agent again.")
    expect(banner.get_by_role("button")).to_have_text("Resume")
    expect(page.get_by_role("alert")).to_have_count(0)

    console.act("session.prompt", session_id="work", prompt="/error -32603 prompt is too long")
    expect(banner.get_by_role("button")).to_have_text("Resume in a new conversation")
    expect(banner).not_to_contain_text("kandev-trio")


def test_the_list_flags_what_ls_flags_and_is_filtered_by_prompt_and_state(console):
    console.serve()
    console.finished_session("denied", "/ask make", permissions="deny")
    console.finished_session("early", "/say a\n/end max_tokens")
    console.finished_session("fine", "/say " + "zebra " * 100)
    for number in range(5):
        console.session(f"unused-{number}")
    page = console.open("denied")
    expect(page).to_have_title("(2) denied · kandev-trio")
    expect(page.get_by_role("heading", name="Needs you")).to_have_text("Needs you2")
    expect(page.locator(".pill")).to_have_text("Permission denied")
    expect(page.locator(".session-facts")).to_contain_text(str(console.world.work))

    page.get_by_label("Filter sessions").fill("ended early")
    expect(page.locator(".row-name")).to_have_text(["early"])
    page.get_by_label("Filter sessions").fill("zebra")
    expect(page.locator(".row-name")).to_have_text(["fine"])
    expect(page.locator(".row-topic")).to_have_text(re.compile("…$"))
