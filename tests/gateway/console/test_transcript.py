"""The transcript stays exact, inert and light, whatever the agent sends."""

import json

from playwright.sync_api import expect

from tests.gateway.console.driver import output, say, update
from tests.gateway.console.scenes import plan, tool

MARKUP = '<img src="https://example.com/x" onerror="window.ran=1"><script>window.ran=1</script>'
ITEM_AT_TOP = """() => {
  const edge = document.querySelector(".transcript").getBoundingClientRect().top;
  const line = [...document.querySelectorAll(".message p")]
    .find((p) => p.getBoundingClientRect().top > edge);
  return [line.textContent, Math.round(line.getBoundingClientRect().top)];
}"""
# Scrolls a screen a frame to the start, then to the end, and returns each paragraph that came by.
READ_ALL = """async () => {
  const port = document.querySelector(".transcript");
  const frame = () => new Promise(requestAnimationFrame);
  const atEdge = (other) => document.querySelector(other).hidden;
  do { port.scrollTop = 0; await frame(); } while (!atEdge(".earlier"));
  const seen = new Set();
  let most = 0;
  do {
    const drawn = document.querySelectorAll(".message p");
    most = Math.max(most, drawn.length);
    for (const paragraph of drawn) seen.add(paragraph.textContent);
    port.scrollTop = port.scrollHeight;
    await frame();
  } while (!atEdge(".latest"));
  for (const paragraph of document.querySelectorAll(".message p")) seen.add(paragraph.textContent);
  return { seen: [...seen], most };
}"""
# Folds the events whole, and cut in two at every place, and returns the cuts that differ.
CUT_EVERYWHERE = """async (events) => {
  const { Timeline } = await import("/console/js/timeline.js");
  const fold = (from, to) => {
    const timeline = new Timeline(from);
    events.slice(from, to).forEach((event) => timeline.add(event));
    return timeline;
  };
  const sorted = (key, value) => key === "version" ? undefined :
    value?.constructor === Object ? Object.fromEntries(Object.entries(value).sort()) : value;
  const view = ({ items, queued }) =>
    JSON.stringify([items, [...queued.keys()]], sorted);
  return [...events.keys()].filter((cut) => {
    const later = fold(cut);
    later.prepend(fold(0, cut));
    return view(later) !== view(fold(0));
  });
}"""
# Draws each text, and returns how many cells it makes and how it reads.
DRAW_MARKDOWN = """async (texts) => {
  const { markdownIn } = await import("/console/js/markdown.js");
  return texts.map((text) => {
    const element = document.createElement("div");
    markdownIn(element)(text);
    return [element.querySelectorAll("th, td").length, element.textContent];
  });
}"""


def table(columns, *rows):
    return "\n".join(["|a" * columns, "|-" * columns, *rows])


def paragraphs(count, word="line"):
    return f"/repeat {count} /say {word} {{n}} of a message that goes on and on\\n\\n"


def test_markup_from_an_agent_stays_text(console):
    console.serve()
    markdown = (
        f"{MARKUP}\n\ninline {MARKUP}\n\n[script](javascript:window.ran=1) [local](/health) "
        "[data](data:text/html,x) <mailto:a@example.com> ![pixel](https://example.com/pixel.png)"
    )
    diff = {"type": "diff", "path": MARKUP, "oldText": None, "newText": MARKUP}
    steps = [
        say(markdown),
        update("session_info_update", title=MARKUP),
        update("plan", entries=[{"content": MARKUP, "status": "pending"}]),
        tool("1", "execute", rawInput={"command": MARKUP}, content=output(MARKUP)),
        tool("2", "edit", content=[diff]),
        f"/think {MARKUP}",
        say(">" * 7000),
        "/think and",
        say("*a _b [c " * 800),
        f"/ask {MARKUP}",
    ]
    console.session("work", "\n".join(steps))
    page = console.open("work")
    expect(page.get_by_role("group", name="Permission request")).to_contain_text(MARKUP)
    message = page.locator(".message").first
    expect(message).to_contain_text(f"{MARKUP}inline {MARKUP}[script](javascript:window.ran=1)")
    expect(page.locator(".output")).to_have_text(MARKUP)
    expect(page.locator(".message").last).to_have_text("*a _b [c " * 800)
    expect(page.locator("main img, main script, nav li img")).to_have_count(0)
    link = page.get_by_label("Transcript").get_by_role("link")
    expect(link).to_have_attribute("href", "https://example.com/pixel.png")
    expect(link).to_have_attribute("rel", "noopener noreferrer")
    assert page.evaluate("window.ran") is None

    unfit = [table(1000, *"a" * 300), table(40, *"a" * 40), table(2, "| `x || y` | kept |")]
    assert page.evaluate(DRAW_MARKDOWN, unfit) == [[0, text] for text in unfit]
    fit = [table(2, r"| `x \| y` | z |", "| short |"), "a\n---\nb | c"]
    assert page.evaluate(DRAW_MARKDOWN, fit) == [[6, "aax | yzshort"], [0, "ab | c"]]


def test_reconnecting_in_mid_stream_gives_the_exact_text(console):
    console.serve()
    console.session("work")
    tunnel = console.tunnel()
    page = console.open("work", through=tunnel)
    subscriptions = []
    page.on("websocket", lambda socket: socket.on("framesent", lambda f: subscriptions.append(f)))
    console.act("session.prompt", session_id="work", prompt="/count 400 0.003")
    expect(page.locator(".message")).to_contain_text("1 2 3")
    tunnel.cut()
    expect(page.get_by_role("status")).to_contain_text("Connection lost")
    console.act("session.wait", session_id="work")
    tunnel.mend()
    expect(page.locator(".end")).to_contain_text("Completed")
    assert page.locator(".message").inner_text().split() == [str(n) for n in range(1, 401)]
    (asked,) = (json.loads(each) for each in subscriptions if '"session.subscribe"' in each)
    assert asked["payload"]["after"] > 3


def test_a_long_session_code_block_or_output_can_be_read_whole(console):
    console.serve()
    console.finished_session("work", paragraphs(7000))
    page = console.open("work")
    expect(page.get_by_text("line 6999 of")).to_be_in_viewport()
    expect(page.get_by_text("line 0 of")).to_have_count(0)
    read = page.evaluate(READ_ALL)
    assert [int(text.split()[1]) for text in read["seen"]] == list(range(7000))
    assert read["most"] < 3500

    code = [f"# line *{number}*" for number in range(1500)]
    lines = "\n".join(f"\x1b[31mrow {number}\x1b[0m" for number in range(100))
    steps = [
        say("\n".join(["```py", *code, "```", "after"])),
        tool("1", "execute", rawInput={"command": "make"}, content=output(lines)),
    ]
    console.finished_session("code", "\n".join(steps))
    page.goto(f"{console.daemon.url}/#/sessions/code")
    expect(page.locator(".message pre").first).to_contain_text("# line *0*")
    assert "\n".join(page.locator(".message pre").all_inner_texts()).split("\n") == code
    expect(page.locator(".message p")).to_have_text(["after"])
    expect(page.locator(".output")).to_have_text("\n".join(f"row {n}" for n in range(92, 100)))
    page.get_by_role("button", name="Show all 100 lines").click()
    expect(page.locator(".output")).to_have_text("\n".join(f"row {n}" for n in range(100)))


def test_a_flood_does_not_pull_the_reader_away(console):
    console.serve()
    console.finished_session("work", paragraphs(100))
    page = console.open("work")
    expect(page.get_by_text("line 99 of")).to_be_in_viewport()
    page.get_by_label("Transcript").evaluate("(port) => port.scrollBy(0, -1500)")
    latest = page.get_by_role("button", name="Jump to latest")
    expect(latest).to_be_visible()
    place = page.evaluate(ITEM_AT_TOP)

    console.act("session.prompt", session_id="work", prompt=f"{paragraphs(5000, 'flood')}\n/ask go")
    expect(page.get_by_role("group", name="Permission request")).to_be_visible()
    assert page.evaluate(ITEM_AT_TOP) == place
    latest.click()
    expect(page.get_by_text("flood 4999 of")).to_be_in_viewport()
    expect(latest).to_be_hidden()


def test_a_late_visitor_to_a_long_turn_sees_its_plan_and_what_is_queued(console):
    console.serve()
    noise = '/repeat 3000 /update {"sessionUpdate": "novel"}'
    queued = "queued long ago, and long. " * 30
    console.session("work", f"{plan(1)}\n/ask go\n{noise}\n/ask again", queued)
    page = console.open("work")
    page.get_by_role("button", name="Allow", exact=True).click()
    expect(page.get_by_role("group", name="Permission request")).to_contain_text("again")
    page.reload()
    expect(page.locator(".pinned-plan")).to_contain_text("1 of 3 done")
    expect(page.locator(".queued .bubble")).to_have_text([queued])


def test_history_that_is_loaded_in_parts_reads_as_if_it_were_loaded_whole(console):
    console.serve()
    steps = [
        plan(0),
        tool("1", "execute", "in_progress", rawInput={"command": "make"}),
        update("tool_call_update", toolCallId="1", content=output("one\n")),
        "/say meanwhile",
        update("tool_call_update", toolCallId="1", content=output("one\ntwo\n")),
        "/ask make test",
        plan(2),
        update("tool_call_update", toolCallId="1", status="completed"),
    ]
    console.finished_session("work", *["\n".join(steps)] * 2, "/exit 1", "x", permissions="allow")
    page = console.open("work")
    expect(page.locator(".output")).to_have_text(["one\ntwo"] * 2)
    assert page.evaluate(CUT_EVERYWHERE, console.world.stored()) == []


def test_each_message_stands_apart(console):
    console.serve()
    chunks = [
        update("agent_message_chunk", content={"type": "text", "text": text}, messageId=message_id)
        for text, message_id in (("on", "a"), ("e", "a"), ("two", "b"))
    ]
    console.session("work", "\n".join(chunks))
    expect(console.open("work").locator(".message")).to_have_text(["one", "two"])
