"""A long answer reads the same live and after a refresh, and the reader keeps their place."""

import json

from playwright.sync_api import expect

from tests.gateway.console.driver import NARROW, SlowTunnel, output, say, update
from tests.gateway.console.scenes import plan, tool
from tests.gateway.console.test_finishing import press
from tests.gateway.console.test_transcript import paragraphs

CODE = [f"# step **{number}**" for number in range(700)]
ROWS = [f"| {number} | x |" for number in range(1000)]
ANSWER = "\n".join(
    [
        "See [the guide][guide].\n\n```py",
        *CODE,
        "```\n\n| a | b |\n|---|---|",
        *ROWS,
        "\n1. Outer\n   - Inner\n\n     ~~~",
        *(f"     {line}" for line in CODE),
        "     ~~~\n   - Next\n2. Last\n\n[guide]: https://example.com/guide",
    ]
)
# Draws each text whole and in pieces, and returns the words, with their tags, of those that differ.
SPLIT_AND_WHOLE = """async (texts) => {
  const { markdownIn } = await import("/console/js/markdown.js");
  const { splitPiece, sourceOf } = await import("/console/js/pieces.js");
  function* wordsIn(source) {
    const element = document.createElement("div");
    markdownIn(element)(source);
    const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
    for (let text; (text = walker.nextNode()); ) {
      let tags = "";
      for (let up = text.parentElement; up; up = up.parentElement) tags += `${up.tagName} `;
      if (tags.includes("THEAD")) continue;
      for (const word of text.data.match(/\\S+/g) ?? []) yield tags.replaceAll("P ", "") + word;
    }
  }
  return texts.flatMap((text, index) => {
    const pieces = [{ text, opener: "", version: 0 }];
    for (let rest; (rest = splitPiece(pieces.at(-1))); ) pieces.push({ ...rest, version: 0 });
    const split = pieces.flatMap((piece) => [...wordsIn(sourceOf(piece, pieces))]);
    const whole = [...wordsIn(text)];
    const at = [...whole, "end"].findIndex((word, place) => word !== (split[place] ?? "end"));
    return at < 0 && pieces.length > 1 ? [] : [[index, pieces.length, whole[at], split[at]]];
  });
}"""
SELECT = """(code) => getSelection().setBaseAndExtent(code.firstChild, 0, code.firstChild, 5)"""


def chunks(text):
    return [say(text[start : start + 4]) for start in range(0, len(text), 4)]


def lines(pattern, count=600):
    return "".join(pattern.format(number) + "\n" for number in range(count))


def test_an_answer_in_small_chunks_reads_the_same_after_a_refresh_on_a_slow_link(console):
    streamed = chunks(ANSWER)
    more = update("tool_call_update", toolCallId="1", content=output("late"))
    steps = [
        plan(0),
        tool("1", "execute", "in_progress", rawInput={"command": "make"}),
        *streamed[:1500],
        plan(1),
        more,
        *streamed[1500:],
        plan(2),
    ]
    assert len(streamed) > 7000  # More than the page loads before it first draws.
    console.serve(replies={"go": "\n".join(steps)})
    console.session("work")
    page = console.open("work", through=console.tunnel(SlowTunnel))
    console.act("session.prompt", session_id="work", prompt="go")
    for _ in ("live", "loaded"):
        expect(page.locator(".end")).to_be_in_viewport()
        expect(page.get_by_role("link", name="the guide")).to_be_attached()
        code = page.locator(".message pre").all_inner_texts()
        assert "\n".join(code).split("\n") == CODE * 2
        expect(page.locator(".message tbody tr")).to_have_count(len(ROWS))
        expect(page.locator(".message :is(h2, strong, .plain)")).to_have_count(0)
        expect(page.locator(".message > ol").last.locator("> li")).to_have_count(2)
        expect(page.locator(".plan-title")).to_have_text(["Plan2 of 3 done"])
        page.reload()

    code = lines("# a **{}** of code")
    texts = [
        f"````md\n```\n{code}```\n````\n**after**",
        "> ```\n" + lines("> # a **{}** that is quoted", 350) + "> ```\n\n**after**",
        "- ```\n" + lines("  # a **{}** listed\n") + "  ```\n- **after**",
        "10. a\n    1. b\n" + lines("       - deep **{}**") + "11. **after**",
        "- a\n\n" + lines("  more **{}** of it\n") + "**after**",
        "- a\n\n  | a | b |\n  |:-|-:|\n" + lines("  | {} | **cell** |"),
        "- a\n  ```\n  never closed\n\n" + lines("# heading **{}**"),
        "[a]: https://example.com/a\n\n"
        + lines("[one][A] and [b] {}\n")
        + "[b]: https://b.example",
        "text\n\n" + lines("    # indented **{}**"),
        f"```\r\n{code.replace(chr(10), chr(13) + chr(10))}```\r\n**after**",
    ]
    assert page.evaluate(SPLIT_AND_WHOLE, texts) == []


def test_it_follows_on_after_an_answer_a_resume_and_a_restart(console):
    def long(word):
        return f"{paragraphs(40, word)}\n/say {word} ends"

    console.serve(follow_ups={"check": long("fix")}, replies={"interrupted": long("resumed")})
    console.session("work", f"{long('first')}\n/ask make\n{long('second')}")
    page = console.open("work", through=console.tunnel(SlowTunnel))

    def follows_to(words):
        expect(page.locator(".message p", has_text=words).last).to_be_in_viewport()
        expect(page.get_by_role("button", name="Jump to latest")).to_be_hidden()

    press(page, "Allow")
    follows_to("second ends")
    until = {"until": "seq 30; test -e proof", "max_attempts": 1}
    console.act("session.prompt", session_id="work", prompt="/say try", **until)
    press(page, "Resume")
    follows_to("fix ends")

    page.set_viewport_size(NARROW)
    for prompt in ("/say begun\n/hang", long("queued"), long("last")):
        console.act("session.prompt", session_id="work", prompt=prompt)
    expect(page.locator(".message").last).to_have_text("begun")
    with page.expect_websocket():  # The banner may come sooner, from the boot that is leaving.
        console.act("system.restart")
    expect(page.locator(".banner.stopped")).to_be_visible()
    expect(page.locator(".end").last).to_be_in_viewport()
    press(page, "Give up")
    expect(page.locator(".banner.stopped")).to_contain_text("next prompt drops it")
    press(page, "Resume")
    follows_to("last ends")


def test_a_growing_answer_keeps_a_selection_and_withdraw_and_tab_stays_near(console):
    console.serve()
    console.session("work", "/say ```\\nfirst\\n\n/count 100000 0.02", "never mind")
    page = console.open("work")
    code = page.locator(".message code")
    expect(code).to_contain_text("1 2")
    code.evaluate(SELECT)
    grown = int(code.inner_text().split()[-1]) + 10
    expect(code).to_contain_text(f" {grown} ")
    assert page.evaluate("String(getSelection())") == "first"
    withdraw = page.get_by_role("button", name="Withdraw")
    place = withdraw.bounding_box()
    expect(code).to_contain_text(f" {grown + 1} ")
    code.evaluate("(code) => (code.parentElement.style.minHeight = '10rem')")
    assert withdraw.bounding_box() == place
    withdraw.click()
    expect(page.locator(".queued")).to_have_count(0)

    calls = "/repeat 90 " + tool("{n}", "read", locations=[{"path": "/x/{n}"}])
    console.session("long", f"{calls}\n/ask {json.dumps({'kind': 'execute', 'title': 'make'})}")
    page.goto(f"{console.daemon.url}/#/sessions/long")
    allow = page.get_by_role("button", name="Allow", exact=True)
    expect(page.get_by_text("/x/89")).to_be_in_viewport()
    page.keyboard.press("Tab")
    expect(page.get_by_role("button", name="Skip to the request")).to_be_in_viewport()
    for key in ("Enter", "Tab"):
        page.keyboard.press(key)
    expect(allow).to_be_focused()

    page.get_by_label("Transcript").focus()
    for _ in range(20):
        page.keyboard.press("Tab")
        if allow.evaluate("(button) => button === document.activeElement"):
            break
    expect(allow).to_be_focused()
    expect(page.get_by_text("/x/89")).to_be_in_viewport()
