"""The console approves, cancels, sends and deletes only what the person meant."""

from pathlib import Path

from playwright.sync_api import expect

from tests.gateway.console.driver import NARROW, SIDEWAYS, assert_accessible, git, wait


def stop_the_clock(page):
    """From now on, no button settles until the test lets time pass."""
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 1)


def click_at(page, control):
    """Unlike Playwright's own click, a person's waits for nothing."""
    box = control.bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


def prompts(console, name):
    return [turn["prompt"] for turn in console.act("session.report", session_id=name)["turns"]]


def test_arrow_keys_pass_through_allow_without_allowing(console):
    console.serve()
    console.session("work", "/ask make")
    page = console.open("work")
    expect(page.get_by_role("group", name="Permission request")).to_be_visible()
    page.get_by_role("button", name="Details").click()
    dialog = page.get_by_role("dialog")
    for _ in range(3):
        dialog.get_by_label("Permissions").press("ArrowDown")
    dialog.get_by_role("button", name="Apply").click()
    expect(page.locator(".message")).to_have_text("permission: reject")
    expect(dialog.get_by_label("Permissions")).to_be_focused()

    console.act("session.update", session_id="work", permissions="reads")
    expect(dialog.get_by_label("Permissions")).to_have_value("reads")
    expect(dialog).to_contain_text("Completed")
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Details")).to_be_focused()


def test_a_button_that_has_just_appeared_or_moved_takes_no_click(console):
    console.serve()
    console.session("work", "/ask ls\n/ask git push --force")
    page = console.open("work")
    page.clock.install()
    page.reload()
    allow = page.get_by_role("button", name="Allow", exact=True)
    expect(allow).to_be_enabled()
    stop_the_clock(page)
    click_at(page, allow)
    while not page.locator(".request", has_text="git push").count():
        page.clock.run_for(20)
    click_at(page, allow)

    page.clock.run_for(600)
    expect(allow).to_be_enabled()
    page.get_by_role("textbox", name="Prompt").fill("a taller\nprompt box")
    click_at(page, allow)

    page.clock.resume()
    page.get_by_role("button", name="Deny").click()
    expect(page.locator(".message")).to_have_text(["permission: allow", "permission: reject"])


def test_on_a_phone_the_end_of_a_command_stands_beside_its_buttons(console):
    console.serve()
    console.session("work", f"/ask {'echo harmless && ' * 60}rm -rf build\n" * 2)
    page = console.open("work", viewport=NARROW)
    allow, body = (
        page.get_by_role("button", name="Allow", exact=True),
        page.locator(".request-body"),
    )
    for size in (NARROW, SIDEWAYS):
        page.set_viewport_size(size)
        allow.scroll_into_view_if_needed()
        assert body.evaluate("(body) => body.scrollHeight - body.clientHeight") == 0
        expect(allow).to_be_in_viewport(ratio=0.9)
        expect(page.get_by_role("textbox", name="Prompt")).to_be_in_viewport(ratio=1)
    allow.click()
    expect(page.locator(".message")).to_have_text("permission: allow")
    expect(page.get_by_role("heading", name="The agent asks")).to_be_in_viewport()
    allow.click()
    expect(page.locator(".pill")).to_have_text("Idle")
    expect(page.get_by_role("navigation")).to_be_hidden()
    assert page.get_by_label("Transcript").bounding_box()["height"] > SIDEWAYS["height"] * 0.6


def test_unsent_prompts_are_named_and_double_clicks_act_once(console):
    console.serve()
    console.session("work", "/say begun\n/hang", "/say one", "/say two", "/say three")
    page = console.open("work")
    console.expects_refusals = True
    queued, box = page.locator(".queued"), page.get_by_role("textbox", name="Prompt")
    expect(page.locator(".message")).to_have_text("begun")
    queued.get_by_role("button", name="Withdraw").last.dblclick(delay=100)
    expect(queued.locator(".bubble")).to_have_text(["/say one", "/say two"])

    console.act("system.restart")
    expect(page.locator(".banner.stopped li")).to_have_text(["/say one", "/say two"])
    expect(page.locator(".banner")).not_to_contain_text("Nothing is lost")
    expect(page.get_by_role("button", name="Resume")).to_be_enabled()
    box.fill("/say new")
    box.press("Enter")
    expect(page.locator(".message").last).to_have_text("new")
    expect(page.locator(".banner.needs li")).to_have_text(["/say one", "/say two"])
    expect(page.get_by_role("button", name="Resume")).to_be_enabled()
    page.get_by_role("button", name="Resume").dblclick(delay=100)
    expect(page.locator(".message")).to_have_text(["begun", "new", "one", "two"])
    expect(page.locator(".banner")).to_have_count(0)


def test_a_send_that_is_repeated_after_an_outage_makes_one_session_and_one_turn(console):
    console.serve()
    tunnel = console.tunnel()
    page, witness = console.open(through=tunnel), console.open()
    start = page.get_by_role("button", name="Start session")
    page.get_by_label("Prompt").fill("/say first")
    page.get_by_label("Folder").fill(str(console.world.work))
    expect(start).to_be_enabled()

    def lose_the_answer(button, arrived):
        tunnel.drop_answers()
        button.click()
        expect(witness.locator(".row")).to_contain_text(arrived)
        tunnel.cut()
        expect(page.locator(".problem .unanswered")).to_contain_text("connection was lost")
        tunnel.mend()
        expect(page.locator(".problem")).to_be_empty()

    lose_the_answer(start, "scripted")
    start.click()
    expect(page.locator(".message")).to_have_text("first")

    box, send = page.get_by_role("textbox", name="Prompt"), page.get_by_role("button", name="Send")
    box.fill("/say second")
    lose_the_answer(send, "second")
    page.reload()
    expect(page.get_by_text("This prompt may have arrived")).to_be_visible()
    send.click()
    expect(box).to_have_value("")
    (session,) = console.act("session.list")["sessions"]
    assert prompts(console, session["id"]) == ["/say first", "/say second"]


def test_the_form_keeps_all_through_a_reload_a_refusal_and_a_slow_worktree(console):
    console.serve()
    console.make_repository()
    page = console.open()
    prompt, start = page.get_by_label("Prompt"), page.get_by_role("button", name="Start session")
    expect(page.get_by_label("Agent").locator("option")).to_have_text(["demo", "scripted"])
    page.get_by_label("Folder").fill(str(console.world.work))
    page.get_by_label("Permissions").select_option("deny")
    page.get_by_label("worktree").check()
    page.reload()
    expect(page.get_by_label("Folder")).to_have_value(str(console.world.work))
    expect(page.get_by_label("Permissions")).to_have_value("deny")
    expect(page.get_by_label("worktree")).to_be_checked()

    # Hidden, because laying out megabytes of text takes seconds.
    prompt.evaluate("""(box) => {
        box.hidden = true;
        box.value = "x".repeat(6 << 20);
        box.dispatchEvent(new Event("input"));
    }""")
    start.click()
    expect(page.locator(".problem")).to_contain_text("prompt")
    assert prompt.evaluate("(box) => box.value.length") == 6 << 20
    assert console.act("session.list")["sessions"] == []
    expect(start).to_be_focused()

    gate, hook = console.world.folder / "gate", console.world.work / ".git/hooks/post-checkout"
    hook.write_text(f"#!/bin/sh\nuntil [ -e '{gate}' ]; do sleep 0.05; done\n")
    hook.chmod(0o755)
    console.session("other")
    page.reload()
    prompt.fill("/say hello")
    start.click()
    page.get_by_role("link", name="other").click()
    page.get_by_role("link", name="New session").click()
    expect(page.get_by_role("button", name="Making the worktree")).to_be_disabled()
    expect(prompt).to_be_disabled()
    page.get_by_role("link", name="other").click()
    gate.touch()
    expect(page.locator(".row", has_text="hello")).to_contain_text("Idle")
    expect(page.get_by_role("heading", level=1)).to_have_text("other")


def test_removal_lists_all_that_goes_and_takes_nothing_more(console):
    console.serve()
    console.make_repository()
    console.session("work", "/say begun\n/hang", worktree=True)
    tree = Path(console.info("work")["cwd"])
    console.session("guest", cwd=str(tree))
    git(tree, "commit", "--allow-empty", "-m", "Precious")
    page = console.open("work")
    page.get_by_role("button", name="Details").click()
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text(console.info("work")["branch"])
    dialog.get_by_role("button", name="Remove session").click()
    expect(dialog.locator(".problem")).to_contain_text("also the folder of guest")

    assert wait(console.world.cli("rm", "guest")).status == 0
    dialog.get_by_role("button", name="Remove session").dblclick(delay=100)
    expect(dialog.locator(".losses li")).to_contain_text(["begun", "Precious"])
    assert_accessible(page)
    (tree / "late.txt").write_text("work")
    dialog.get_by_role("button", name="Remove anyway").click()
    expect(dialog.locator(".losses li")).to_contain_text(["begun", "Precious", "late.txt"])
    expect(dialog.locator(".problem")).to_contain_text("Nothing was removed")
    assert console.info("work")["state"] == "running"

    dialog.get_by_role("button", name="Remove anyway").click()
    expect(page.get_by_role("navigation")).to_contain_text("No sessions yet")
    assert not tree.exists()
    expect(page).to_have_url(f"{console.daemon.url}/#/")  # The list changes before this.
    page.goto(f"{console.daemon.url}/#/sessions/work")
    expect(page.get_by_role("heading", level=1)).to_have_text("No such session")


def test_open_details_follow_the_work(console):
    console.serve()
    console.make_repository()
    console.session("work", worktree=True)
    tree = Path(console.info("work")["cwd"])
    page = console.open("work")
    page.get_by_role("button", name="Details").click()
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("kandev-trio/work")

    git(tree, "switch", "--create", "other")
    (tree / "new.txt").write_text("work")
    console.act("session.prompt", session_id="work", prompt="/say done")
    expect(dialog.locator(".files li")).to_have_text(["new.txt"])
    expect(dialog.locator(".turns li")).to_contain_text(["Completed"])
    expect(dialog).to_contain_text("Branchother")
    expect(page.locator(".session-facts > span").last).to_have_text("worktree")
