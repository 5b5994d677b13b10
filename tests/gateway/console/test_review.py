"""The morning's review: the list, last night, and merging one session or all."""

import subprocess
from contextlib import contextmanager

from playwright.sync_api import expect

from tests.gateway.console.driver import NARROW, SlowTunnel, assert_accessible, git, update
from tests.gateway.console.scenes import cost
from tests.gateway.console.test_finishing import press

WEEK = {"_claude/rateLimit": {"unifiedWindows": {"seven_day": {"utilization": 0.4}}}}


def repository(console, **script):
    console.serve(**script)
    console.make_repository()
    work = console.world.work
    git(work, "branch", "-M", "main")
    git(work, "config", "user.name", "A")
    git(work, "config", "user.email", "a@example.com")
    return work


def worked(console, name, prompt, until="true"):
    console.session(name, worktree=True)
    console.act("session.prompt", session_id=name, prompt=prompt, until=until, max_attempts=1)
    return console.act("session.wait", session_id=name)


def open_holding(console, action):
    """The page of "work". Each request for `action` is held until a `with release()` ends."""
    page, held = console.new_page(), []

    def hold(socket):
        server = socket.connect_to_server()
        socket.on_message(lambda it: held.append((server, it)) if action in it else server.send(it))

    @contextmanager
    def release():
        while not held:
            page.wait_for_timeout(10)
        yield
        server, request = held.pop()
        server.send(request)

    page.route_web_socket("**/ws", hold)
    page.goto(console.act("console.open")["url"])
    page.get_by_role("link", name="work").click()
    return page, release


def night(console):
    work = repository(console)
    plan = update("usage_update", used=1, size=2, _meta=WEEK)
    worked(console, "landed", f"/write old.txt done early\n{cost(0.125)}\n{plan}\n/say ok")
    console.act("session.merge", session_id="landed")
    console.act("session.archive", session_id="landed")
    worked(console, "first", "/write same.txt one\n/say Tidy the invoice export")
    worked(console, "clash", "/write same.txt two\n/say ok")
    worked(console, "third", "/write third.txt three\n/say ok")
    worked(console, "broken", "/write broken.txt no\n/say ok", until="false")
    return work


def test_last_night_sorts_the_work_and_merges_all_that_has_passed(console):
    work = night(console)
    page = console.open()
    sidebar, main = page.get_by_role("navigation"), page.get_by_role("main")
    page.get_by_label("Filter").fill("EXPORT passed tidy")
    expect(sidebar.locator(".row-name")).to_have_text(["first"])
    expect(sidebar.locator(".row-work")).to_have_text("+1 \N{MINUS SIGN}0 passed")
    expect(sidebar.locator(".row-topic")).to_contain_text("Tidy the invoice export")

    sidebar.get_by_role("link", name="Last night").click()
    groups = ["Needs you (1)", "Ready to merge (3)", "Merged (1)"]
    expect(main.get_by_role("heading", level=2)).to_have_text(groups)
    expect(main).to_contain_text("5 sessions active, at a total cost of $0.12.")
    expect(main).to_contain_text("seven day: 40% used")
    press(main.get_by_role("listitem").filter(has_text="landed"), "Changes")
    expect(page.get_by_role("dialog")).to_contain_text("Merged into main")
    expect(page.get_by_role("dialog").locator(".added")).to_contain_text("done early")
    page.keyboard.press("Escape")

    press(main, "Merge all…")
    assert_accessible(page)
    press(main, "Merge 3 sessions")
    outcomes = ["first Merged into main", "same.txt", "third Merged into main"]
    expect(main.locator(".panel li")).to_contain_text(outcomes)
    expect(main.get_by_role("heading", name="Merged (3)")).to_be_visible()
    assert sorted(each.name for each in work.glob("*.txt")) == ["old.txt", "same.txt", "third.txt"]

    expect(main.locator("section", has_text="Not merged (1)")).to_contain_text("clash")
    press(main.locator(".panel"), "Changes")
    expect(page.locator(".conflicts li")).to_have_text(["same.txt"])
    expect(page.get_by_role("button", name="Merge…")).to_be_disabled()
    expect(page.get_by_role("button", name="Have the agent fix it")).to_be_enabled()


def test_merge_all_keeps_to_the_targets_shown_and_can_be_stopped(console):
    work = repository(console)
    gate = console.world.folder / "gate"
    check = f"until [ -e {gate} ]; do sleep 0.05; done"
    gate.touch()
    worked(console, "slow", "/write a.txt one", check)
    worked(console, "next", "/write b.txt two")
    gate.unlink()
    (work / "news").touch()  # Only a new tree is checked again.
    git(work, "add", "news")
    git(work, "commit", "-m", "Move on")
    git(work, "checkout", "-b", "elsewhere")
    page = console.open(viewport=NARROW, through=console.tunnel(SlowTunnel))
    page.get_by_role("link", name="Last night").click()
    panel, dialog = page.locator(".review .panel"), page.get_by_role("dialog")
    press(page, "Merge all…")
    press(panel, "Merge 2 sessions")
    expect(panel).to_contain_text(f"slow Merging, if the result passes {check}")
    assert_accessible(page)
    press(panel, "Stop")
    expect(panel.locator("li")).to_contain_text(["Not merged: you stopped it"] * 2)
    assert console.info("next")["ready_to_merge"]

    gate.touch()
    console.act("session.prompt", session_id="slow", prompt="/say ok", until="true")
    expect(page.get_by_role("main")).to_contain_text("/say ok")
    expect(page.get_by_role("heading", name="Ready to merge (2)")).to_be_visible()
    press(page, "Merge all…")
    press(panel, "Merge 2 sessions")
    expect(panel.locator("li")).to_contain_text(["Merged into main"] * 2)

    worked(console, "orphan", "/write c.txt three")
    git(work, "checkout", "main")
    git(work, "branch", "-D", "elsewhere")
    press(page.get_by_role("main").get_by_role("listitem").filter(has_text="orphan"), "Changes")
    expect(dialog).to_contain_text("Its target, elsewhere, no longer exists")
    expect(dialog.get_by_role("button", name="Merge…")).to_be_disabled()


def test_a_merge_shows_its_check_can_be_cancelled_and_its_failure_is_kept_and_fixed(console):
    work = repository(console, replies={"Fix the cause": "/write proof yes"})
    gate = console.world.folder / "gate"
    check = f"until [ -e {gate} ]; do sleep 0.05; done; cat proof"
    gate.touch()
    git(worked(console, "work", "/write a.txt one", check)["cwd"], "add", "-A")
    git(console.info("work")["cwd"], "commit", "-m", "Add a")
    gate.unlink()
    page = console.open("work", viewport=NARROW, through=console.tunnel(SlowTunnel))
    dialog = page.get_by_role("dialog")
    press(page, "Changes")
    expect(dialog).to_contain_text("To be merged into main")
    expect(dialog.get_by_label("Commits")).to_have_text("Add a")

    def merge():
        press(dialog, "Merge…")
        expect(dialog).to_contain_text("Its work may be unfinished: check failed")
        press(dialog, "Merge")
        expect(dialog).to_contain_text(f"Checking the merged files: {check}")
        expect(dialog.get_by_role("button", name="Not now")).to_have_count(0)

    merge()
    press(dialog, "Cancel the merge")
    expect(dialog).to_contain_text("the merge was cancelled")
    merge()
    press(dialog, "Close")
    gate.touch()
    expect(page.locator(".notice")).to_contain_text("Nothing was merged")
    page.reload()
    press(page, "Changes")
    expect(dialog.locator(".merge-state pre")).to_contain_text("No such file")
    assert_accessible(page)
    press(dialog, "Have the agent fix it, then merge")
    expect(dialog.locator(".merged")).to_contain_text("The check passed")
    expect(dialog.locator(".dialog-body")).to_contain_text("Merged into main")
    expect(dialog.locator(".subject")).to_have_text(["a.txt", "proof"])
    assert (work / "proof").exists()


def test_the_form_merges_by_itself_after_a_corrected_setup_and_details_loses_no_edit(console):
    work = repository(console)
    page = console.open(viewport=NARROW, through=console.tunnel(SlowTunnel))
    problem = page.locator(".problem").last
    expect(page.get_by_label("Agent")).to_have_value("scripted")
    page.get_by_label("new git worktree").check()
    page.get_by_text("More options").click()
    typed = {"Prompt": "/write a.txt one", "Folder": "relative", "Name": "work", "Target": "night"}
    for label, text in (typed | {"Setup": "false", "Protected files": "tests/**"}).items():
        page.get_by_label(label).fill(text)
    page.get_by_label("Merge automatically").check()
    page.get_by_label("Fallback").select_option("demo")
    page.get_by_label("Until this passes").fill("true")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Most checks")).to_be_focused()
    page.get_by_label("Plan cap").fill("101")
    page.get_by_label("Prompt").press("Enter")
    expect(problem).to_contain_text("“Plan cap (%)” must be a number from 0 to 100")
    expect(page.get_by_label("Plan cap")).to_be_focused()
    page.keyboard.press("Backspace")
    page.get_by_label("Prompt").press("Enter")
    expect(problem).to_contain_text("“Folder” must be an absolute path")
    expect(problem).to_be_in_viewport(ratio=1)
    assert_accessible(page)
    page.get_by_label("Folder").fill(str(work))
    page.get_by_label("Target").fill("kandev-trio/x")
    press(page, "Start session")
    expect(problem).to_contain_text("'kandev-trio/x' is a session's branch")
    page.get_by_label("Target").fill("night")
    press(page, "Start session")
    expect(page.locator(".banner.failed")).to_contain_text("correct the setup command in Details")

    dialog = page.get_by_role("dialog")
    press(page, "Details")
    expect(dialog.get_by_label("Setup command")).to_have_value("false")
    dialog.get_by_label("Setup command").fill("true")
    press(dialog, "Resume with it")
    expect(page.locator(".row-work")).to_contain_text("merged")
    assert subprocess.check_output(["git", "-C", work, "show", "night:a.txt"]).strip() == b"one"

    press(page, "Details")
    expect(dialog).to_contain_text("night (merged automatically)")
    dialog.get_by_text("Retries, caps and rules").click()
    expect(dialog.get_by_label("Fallback")).to_have_value("demo")
    page.set_viewport_size(NARROW)
    assert dialog.get_by_label("Fallback").bounding_box()["width"] > 104  # Room for "Default".
    dialog.get_by_label("Permissions").select_option("reads")
    dialog.get_by_label("Merge automatically").uncheck()
    dialog.get_by_label("Deny rules").fill("shell(mine)")
    console.act("session.update", session_id="work", deny=["shell(theirs)"])
    page.keyboard.press("Escape")
    expect(dialog.locator(".problem")).to_contain_text("not saved")
    assert_accessible(page)
    press(dialog, "Save")
    expect(dialog.get_by_label("Deny rules")).to_have_value("shell(mine)\nshell(theirs)")
    expected = {"permissions": "reads", "auto_merge": False, "protect": ["tests/**"]}
    saved = console.info("work")
    assert {name: saved[name] for name in expected} == expected
    page.keyboard.press("Escape")
    expect(dialog).to_have_count(0)


def test_a_removal_offers_no_way_back_and_its_refusal_outlives_the_dialog(console):
    repository(console)
    console.session("work", worktree=True)
    page, release = open_holding(console, '"session.remove"')
    press(page, "Details")
    press(page, "Remove session…")
    press(page, "Remove")
    expect(page.get_by_role("dialog")).to_contain_text("Closing this does not stop it")
    expect(page.get_by_role("button", name="Keep it")).to_have_count(0)
    press(page, "Close")
    with release():
        git(console.info("work")["cwd"], "commit", "--allow-empty", "-m", "Precious")
    expect(page.locator(".notice")).to_contain_text("work: Nothing was removed")

    console.act("session.archive", session_id="work", force=True)
    words = """async () => {
        const { sentence } = await import("./console/js/advice.js");
        return ["work is archived", "no such folder"].map(sentence);
    }"""
    assert page.evaluate(words) == ["work is archived", "No such folder"]


def test_save_keeps_a_rule_that_comes_while_it_is_on_its_way_and_the_person_types_on(console):
    console.serve()
    console.session("work", deny=["shell(old)"])
    page, release = open_holding(console, '"session.update"')
    press(page, "Details")
    page.get_by_text("Retries, caps and rules").click()
    rules = page.get_by_label("Deny rules")
    rules.fill("shell(mine)")
    press(page, "Save")
    with release():
        console.act("session.update", session_id="work", deny=["shell(old)", "shell(theirs)"])
        rules.fill("shell(mine)\nshell(more)")
    press(page, "Save")
    with release():
        assert console.info("work")["deny"] == ["shell(mine)", "shell(theirs)"]
    expect(rules).to_have_value("shell(mine)\nshell(more)\nshell(theirs)")


def test_merge_all_leaves_a_session_that_has_worked_on_since_it_was_listed(console):
    work = repository(console)
    worked(console, "work", "/write seen.txt one")
    page = console.open()
    page.get_by_role("link", name="Last night").click()
    press(page, "Merge all…")
    console.act("session.prompt", session_id="work", prompt="/write unseen.txt two", until="true")
    console.act("session.wait", session_id="work")
    expect(page.locator("main .row-work")).to_contain_text("+2 \N{MINUS SIGN}0 passed")
    press(page, "Merge 1 session")
    expect(page.locator(".panel li")).to_contain_text("was left alone")
    assert not list(work.glob("*.txt"))
