"""The transcript reads as what happened, and all of it can be reached."""

import shutil
import sqlite3
from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.gateway.console.driver import assert_accessible, output, say, update, wait
from tests.gateway.console.scenes import tool
from tests.gateway.console.test_transcript import CUT_EVERYWHERE, paragraphs

RETRY = {"codex": {"error": {"message": "Reconnecting", "willRetry": True}}}
MARKDOWN = {
    "&lt;b&gt; &amp;amp; &#38;lt; &copy;&#x41;&#0;": "<p>&lt;b&gt; &amp;amp; &amp;lt; ©A\ufffd</p>",
    "&nope; &constructor; `&lt;`": "<p>&amp;nope; &amp;constructor; <code>&amp;lt;</code></p>",
    "a<br>b<BR />c `<br>`": "<p>a<br>b<br>c <code>&lt;br&gt;</code></p>",
    "<br>\n**a**": "<p><br><br><strong>a</strong></p>",
    "a<br onclick=x>": "<p>a&lt;br onclick=x&gt;</p>",
    "[a.py](a.py:12)": '<p><span><span class="file" title="a.py:12">a.py</span></span></p>',
    "[here](file:///x/a.py)": (
        '<p><span><span class="file" title="/x/a.py">here</span> (<code>/x/a.py</code>)</span></p>'
    ),
    "[x](java&#115;cript:go)": "<p>[x](java&amp;#115;cript:go)</p>",
}
AS_HTML = """async (texts) => {
  const { markdownIn } = await import("/console/js/markdown.js");
  return texts.map((text) => {
    const element = document.createElement("div");
    markdownIn(element)(text);
    return element.innerHTML;
  });
}"""
OUTPUTS = {
    "10%\r50%\r100%\r\ndone\r\n": "100%\ndone",
    "downloading\r\x1b[Kok": "ok",
    "abcd\rX\n12\b3\x07": "Xbcd\n13",
    "a 1\nb 1\n\x1b[2A\x1b[2Ka 2\n\x1b[2K\x1b[1Gb 2\n": "a 2\nb 2",
    "\x1b]8;;file:///a\x1b\\name\x1b]8;;\x1b\\ \x1b[?25l\x1b(B\x1b[38:5:9mx\x1b[3": "name x",
    "\x1b[999999999Cx": " " * 200 + "x",
}
ON_SCREEN = """async (outputs) => {
  const { terminal } = await import("/console/js/terminal.js");
  return outputs.map((output) => terminal(output).text);
}"""


def test_markdown_has_long_lists_entities_line_breaks_and_names_of_files(console):
    console.serve()
    item = "{0}. **a_b_{0}** in [a_b.py](src/a_b.py) and *c_d*{1}\n    - under `e_f`"
    lists = ["\n".join(item.format(n, end) for n in range(1, 61)) for end in ("", " word" * 30)]
    console.finished_session("work", *map(say, lists))
    page = console.open("work")
    expect(page.locator(".message ol > li > strong")).to_have_count(120)
    expect(page.locator(".message ol > li > ul > li")).to_have_count(120)
    assert page.evaluate(AS_HTML, list(MARKDOWN)) == list(MARKDOWN.values())


def test_queueing_and_withdrawing_leave_the_streaming_answer_whole(console):
    words = f"/repeat 600 {say('word ')}"
    # The agent pauses in mid-sentence, and a cancel is its cue to finish.
    console.serve(on={"session/cancel": "\n".join([words, say("two**"), "/end cancelled"])})
    console.session("work", "\n".join([say("**one "), words, "/hang"]))
    page = console.open("work")
    expect(page.locator(".message")).to_contain_text("word " * 599)
    console.act("session.prompt", session_id="work", prompt="never mind")
    expect(page.locator(".queued")).to_contain_text("never mind")
    _, queued = console.act("session.get", session_id="work")["open_turns"]
    console.act("turn.withdraw", session_id="work", turn_id=queued)
    expect(page.locator(".queued")).to_have_count(0)
    console.act("session.cancel", session_id="work")
    for _ in ("live", "loaded"):
        expect(page.locator(".message")).to_have_text([f"one {'word ' * 1200}two"])
        expect(page.locator(".prompt").last).to_contain_text("never mindNot sent")
        page.reload()


def test_a_stall_and_a_notice_stand_below_the_answer_that_they_came_in(console):
    retry = update("session_info_update", _meta=RETRY)
    words = f"/repeat 600 {say('word ')}"
    rest = [retry, words, words, say("two**\n\n"), say("more " * 1000), "/end cancelled"]
    agent = console.world.agent(on={"session/cancel": "\n".join(rest)})
    console.world.configure('default_agent = "scripted"\nstall_notice = 0.2', scripted=agent)
    console.daemon = wait(console.world.serve())
    console.session("work", f"{say('**one ')}\n/hang")
    page = console.open("work")
    expect(page.locator(".line").first).to_contain_text("No word from the agent")
    console.act("session.cancel", session_id="work")
    for _ in ("live", "loaded"):
        expect(page.locator(".message strong")).to_have_text(f"one {'word ' * 1200}two")
        expect(page.locator(".message.continued ~ .line", has_text="Reconnecting")).to_have_count(1)
        page.reload()


def test_output_reads_as_in_a_terminal_but_a_request_spells_out_its_codes(console):
    console.serve()
    text = "1%\r100%\n\x1b[1;31mFAILED\x1b[0m <b>, \x1b[38;2;1;31;32mplain\x1b[92m ok"
    ran = tool("1", "execute", rawInput={"command": "make"}, content=output(text))
    asks = '/ask {"kind": "execute", "rawInput": {"command": "rm x\\rls\\u001b[K"}}'
    console.session("work", f"{ran}\n{asks}")
    page = console.open("work")
    expect(page.locator(".output")).to_have_text("100%\nFAILED <b>, plain ok")
    expect(page.locator(".output .ansi-red.ansi-bold")).to_have_text("FAILED")
    expect(page.locator(".output span")).to_have_text(["FAILED", "ok"])
    request = page.get_by_role("group", name="Permission request")
    expect(request).to_contain_text(r"rm x\u{d}ls\u{1b}[K")
    assert page.evaluate(ON_SCREEN, list(OUTPUTS)) == list(OUTPUTS.values())


def test_keys_go_on_paging_after_an_item_was_used_and_home_reaches_the_start(console):
    console.serve()
    console.finished_session("work", f"{paragraphs(7000)}\n/think hm")
    page = console.open("work")
    thought = page.locator(".thought summary")
    thought.click()
    page.keyboard.press("Home")
    expect(page.get_by_text("line 0 of")).to_be_in_viewport()
    expect(page.locator(".bubble")).to_be_in_viewport()
    expect(thought).to_have_count(0)
    expect(page.get_by_label("Transcript")).to_be_focused()
    page.keyboard.press("PageDown")
    expect(page.get_by_text("line 0 of")).not_to_be_in_viewport()
    page.locator("main").focus()
    page.keyboard.press("End")
    expect(thought).to_be_in_viewport()


def test_a_denied_or_blocked_call_shows_once_and_says_why(console):
    console.serve()
    blocked = tool("1", "read", "failed", content=output("blocked by a hook"))
    console.session("work", f"{blocked}\n/ask make one\n/ask make two")
    page = console.open("work")
    for command, by in (("make one", "user"), ("make two", "nobody")):
        expect(page.get_by_role("group", name="Permission request")).to_contain_text(command)
        (asked,) = console.act("session.get", session_id="work")["pending_permissions"]
        answer = {"permission_id": asked["permission_id"], "option_id": "reject", "by": by}
        console.act("permission.respond", session_id="work", **answer)
    expect(page.locator(".end")).to_be_visible()
    expect(page.locator(".items .subject")).to_have_text(["make one", "make two"])
    expect(page.locator(".refusal")).to_have_text(
        ["Denied by you", "Denied: nobody could be asked"]
    )
    expect(page.locator(".output")).to_be_visible()
    expect(page.locator(".output")).to_have_text("blocked by a hook")
    assert page.evaluate(CUT_EVERYWHERE, console.world.stored()) == []
    page.locator(".refusal").first.click()
    expect(page.locator(".command")).to_have_text("make one")
    assert_accessible(page)


@pytest.mark.parametrize("since", [[], ["other", "more"]], ids=["shorter", "different"])
def test_an_open_tab_shows_the_real_transcript_after_a_backup_is_restored(console, since):
    console.expects_refusals = True
    console.serve()
    console.finished_session("work", "kept")
    store, backup = console.world.home / "state.db", console.world.work / "backup.db"
    with closing(sqlite3.connect(store)) as live, closing(sqlite3.connect(backup)) as copy:
        live.backup(copy)
    console.act("session.prompt", session_id="work", prompt="lost")
    page = console.open("work")
    expect(page.locator(".end")).to_have_count(2)

    port = console.daemon.port
    wait(console.daemon.running.stop())
    shutil.copy(backup, store)
    console.serve("--port", str(port))
    for prompt in since:
        console.act("session.prompt", session_id="work", prompt=prompt)
    console.act("session.wait", session_id="work")
    page.context.new_page().goto(console.act("console.open")["url"])
    page.bring_to_front()
    expect(page.locator(".bubble")).to_have_text(["kept", *since])
    console.act("session.prompt", session_id="work", prompt="next")
    expect(page.locator(".bubble")).to_have_text(["kept", *since, "next"])
