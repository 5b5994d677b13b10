"""Nothing that a person types is lost or doubled, and the page says what has come of it."""

from playwright.sync_api import expect

from tests.gateway.console.driver import NARROW, SlowTunnel, assert_accessible, git, wait
from tests.gateway.console.scenes import USED_UP, cost, tool
from tests.gateway.console.test_finishing import press
from tests.gateway.console.test_meant import prompts, stop_the_clock
from tests.gateway.console.test_sessions import ask

PUSH = "git push --force origin HEAD:refs/heads/production"
IS_CLIPPED = (
    "(all) => all.filter((it) => it.scrollWidth > it.clientWidth).map((it) => it.textContent)"
)


def answer_elsewhere(console, option_id="allow"):
    (waiting,) = console.info("work")["pending_permissions"]
    answer = {"permission_id": waiting["permission_id"], "option_id": option_id}
    console.act("permission.respond", session_id="work", **answer)


def test_typing_goes_on_after_send_and_the_box_interrupts(console):
    gate = console.world.folder / "gate"
    console.serve()
    console.session("work", "/say begun\n/hang")
    tunnel = console.tunnel(SlowTunnel)
    page = console.open("work", through=tunnel, viewport=NARROW)
    box = page.get_by_role("textbox", name="Prompt")
    box.focus()
    page.keyboard.type("/say one\n/say two\n/say instead")
    expect(page.locator(".queued .bubble")).to_have_text(["/say one", "/say two"])
    expect(box).to_have_value("/say instead")
    assert_accessible(page)
    press(page, "Interrupt")
    expect(page.locator(".message")).to_have_text(["begun", "instead", "one", "two"])
    expect(page.locator(".caption", has_text="Interruption")).to_have_count(1)

    tunnel.drop_answers()
    page.keyboard.type(f"/touch {gate}\nnext")
    expect(console.open("work").locator(".end")).to_have_count(5)
    tunnel.cut()
    tunnel.mend()
    page.reload()
    expect(page.locator(".outgoing")).to_contain_text("may have arrived")
    expect(page.locator(".shell:not(.offline)")).to_be_attached()
    press(page, "Send it again")
    expect(page.locator(".outgoing")).to_be_empty()
    expect(box).to_have_value("next")
    assert prompts(console, "work").count(f"/touch {gate}") == 1

    console.act("session.prompt", session_id="work", prompt="/say deaf\n/freeze")
    expect(page.locator(".message").last).to_have_text("deaf")
    press(page, "Cancel")
    expect(page.locator(".activity")).to_have_text("Cancelling…")


def test_a_denials_message_is_given_back_only_if_it_has_not_arrived(console):
    console.serve(follow_ups={"feedback": "/say sure\n/ask make three\n/say done"})
    console.session("work", "/ask make one\n/ask make more\n/ask make two\n/hang")
    tunnel = console.tunnel()
    page, witness = console.open("work", through=tunnel), console.open("work")
    box, request = page.get_by_role("textbox", name="Prompt"), page.locator(".request")

    request.get_by_text("Deny with a message").click()
    request.get_by_label("Message").fill("Too late")
    page.get_by_role("link", name="New session").click()
    answer_elsewhere(console)
    expect(witness.locator(".request")).to_contain_text("make more")
    page.go_back()
    expect(box).to_have_value("Too late")
    expect(page.locator(".problem")).to_contain_text("Your message is in the prompt box")

    answer_elsewhere(console)
    expect(request).to_contain_text("make two")
    expect(page.locator(".problem")).to_be_empty()
    request.get_by_text("Deny with a message").click()
    request.get_by_label("Message").fill("Use ninja")
    tunnel.drop_answers()
    press(request, "Deny and send")
    expect(witness.locator(".request")).to_contain_text("make three")
    tunnel.cut()
    tunnel.mend()
    expect(request).to_contain_text("make three")
    page.wait_for_function("() => !Object.values(sessionStorage).join().includes('Use ninja')")
    expect(box).to_have_value("Too late")
    assert prompts(console, "work").count("Use ninja") == 1

    page.clock.install()
    page.reload()
    allow = request.get_by_role("button", name="Allow", exact=True)
    expect(allow).to_be_enabled()
    allow.focus()
    stop_the_clock(page)  # So the card is still there when its request has gone.
    answer_elsewhere(console, "reject")
    page.keyboard.press("Enter")
    expect(page.locator(".problem")).to_contain_text("That came too late")


def test_unfinished_prompts_outlast_a_failed_resume_and_wait_for_a_cap_or_are_given_up(console):
    console.serve(follow_ups={"resume": f"{cost(2)}\n/error -32603 broken"})
    gate = console.world.folder / "gate"
    console.session("work", f"/await {gate}\n/error -32603 broken", "/say kept", max_cost=1)
    gate.touch()
    page = console.open("work")
    banner = page.locator(".banner")
    expect(banner.locator("li")).to_have_text(["/say kept"])
    press(banner, "Resume")
    expect(page.locator(".continuation summary")).to_contain_text("Resumed: the agent is asked")
    expect(banner).to_contain_text("Cap reached")
    expect(banner.locator("li")).to_have_text(["/say kept"])
    expect(banner.get_by_role("button")).to_have_text(["Raise and resume", "Give up"])

    console.act("session.update", session_id="work", max_cost=0)
    console.act("session.prompt", session_id="work", prompt="/hang")
    expect(page.locator(".asks")).to_contain_text("1 unfinished prompt")
    press(page, "Cancel")
    expect(banner).to_contain_text("Unfinished")
    press(banner, "Give up")
    expect(banner).to_have_count(0)
    assert console.info("work")["unfinished"] == []


def test_a_fallback_a_loop_a_merge_and_its_fix_read_as_what_they_are(console):
    same = tool("{n}", "execute", "failed", rawInput={"command": "make"})
    gate = console.world.folder / "gate"
    steps = {"fallback": f"/repeat 20 {same}\n/await {gate}\n/write a mine", "fix": "/write b b"}
    other = console.world.agent(follow_ups=steps)
    console.world.configure("", other=other)
    console.daemon = wait(console.world.serve())
    console.make_repository()
    git(console.world.work, "config", "user.name", "A")
    git(console.world.work, "config", "user.email", "a@example.com")
    console.session("work", USED_UP, agent="demo", fallback="other", worktree=True)
    page = console.open("work")
    expect(page.locator(".activity")).to_contain_text("keeps repeating a call that fails")
    gate.touch()
    expect(page.locator(".end")).to_have_count(2)
    console.act("session.merge", session_id="work", check="test -e b", fix=True)
    purposes = ["Fallback: other takes over", "Merge: ", "Fix: the agent is told", "Merge: "]
    expect(page.locator(".continuation summary")).to_contain_text(purposes)
    expect(page.locator(".end-line")).to_contain_text(["Failed", "Completed", "Not merged"])
    expect(page.locator(".line").last).to_contain_text("Merged into")
    expect(page.locator(".bubble")).to_have_count(1)


def test_on_a_phone_nothing_that_was_asked_or_done_is_out_of_sight(console):
    console.serve()
    path = "/srv/billing/src/invoices/rounding/strategies/per_line_rounding_strategy.py"
    text = "".join(f"line {number}\r\n" for number in range(80))
    diff = {"type": "diff", "path": path, "oldText": None, "newText": text}
    steps = [
        f"/ask {PUSH}",
        tool("edit", "edit", content=[diff]),
        ask(kind="delete", title="Tidy up", locations=[{"path": "/x/a"}]),
        ask(kind="edit", title="Write", content=[diff]),
    ]
    console.session("work", "\n".join(steps))
    page = console.open("work", viewport=NARROW)
    press(page, "Allow")
    expect(page.get_by_role("heading", level=2)).to_have_text("The agent asks to delete")
    page.get_by_role("button", name="Deny").click()
    body = page.locator(".request-body.has-more")
    expect(body).to_contain_text("Lines end in CRLF")
    expect(page.get_by_role("main")).not_to_contain_text("\\u{d}")
    subjects = page.locator(".subject")
    expect(subjects).to_contain_text([PUSH, path, "/x/a"])
    assert PUSH not in subjects.evaluate_all(IS_CLIPPED)
    assert page.locator(".tool[open] .subject").evaluate_all(IS_CLIPPED) == []
    body.evaluate("(body) => body.scrollTo(0, body.scrollHeight)")
    expect(body).to_have_count(0)


def test_the_alert_spares_a_kept_agent_and_a_later_boot_and_advises_no_second_daemon(console):
    console.serve()
    console.session("work", "/ask make\n/hang")
    page = console.open("work")
    console.expects_refusals = True
    expect(page.locator(".request")).to_be_visible()
    kept = console.daemon.agentctl
    assert wait(console.world.cli("reload")).status == 0

    def kill_the_runtime():
        (runtime,) = (each for each in kept.parent().children() if each != kept)
        runtime.kill()

    kill_the_runtime()
    alert = page.get_by_role("alert")
    expect(alert).to_contain_text("stops the turns that still run, in work")
    expect(page.get_by_role("button", name="Skip to the request")).not_to_be_in_viewport()
    press(page, "Allow")
    expect(page.locator(".message")).to_have_text("permission: allow")

    held = []
    page.route("**/system/restart?*", lambda route: held.append(route), times=1)
    with page.expect_request("**/system/restart?*"):
        press(alert, "Restart")
    console.act("system.restart")
    expect(alert).to_have_count(0)
    console.act("session.prompt", session_id="work", prompt="/hang")
    boot_id = console.act("system.status")["boot_id"]
    with page.expect_response("**/system/restart?*"):
        held[0].continue_()
    status = console.act("system.status")
    assert (status["boot_id"], status["shutting_down"]) == (boot_id, False)

    console.daemon.agentctl.kill()
    expect(alert).to_be_visible()
    wait(console.daemon.stop())
    expect(page.get_by_role("status")).to_contain_text("start the daemon as you did before")
    console.serve()
    expect(page.get_by_role("status")).to_contain_text("sign in again")
    expect(alert).to_have_count(0)
