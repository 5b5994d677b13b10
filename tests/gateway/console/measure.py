"""How the console bears a long session and a flood: python -m tests.gateway.console.measure"""

import os
import statistics
from contextlib import suppress

import psutil

from tests.gateway.console.driver import output, say, update
from tests.gateway.console.screenshots import scratch_console

END = "TheVeryEnd"
TOOL = {"toolCallId": "{n}", "title": "make", "kind": "execute", "status": "completed"}
# Each makes 100,000 events.
SESSIONS = {
    "one message of 100,000 words": f"/repeat 100000 {say('word{n} ')}",
    "100,000 Markdown paragraphs": r"/repeat 100000 /say Step **{n}** ran `make` again.\n\n",
    "100,000 commands with output": "/repeat 100000 "
    + update("tool_call", rawInput={"command": "make {n}"}, content=output("ok\n" * 20), **TOOL),
}
# From the start of the navigation to the frame after the session's last words are on the page.
NOTE_OPENING = f"""
window.opened = new Promise((resolve, reject) => {{
  setTimeout(reject, 120_000, new Error("the end of the session did not show"));
  const last = () => [...document.querySelectorAll(".message")].at(-1);
  const look = () => last()?.textContent.includes("{END}")
    ? requestAnimationFrame(() => resolve(performance.now())) : requestAnimationFrame(look);
  look();
}});
"""
SCROLL_UP = """async () => {
  const [port, gaps] = [document.querySelector(".transcript"), []];
  for (let last = await new Promise(requestAnimationFrame); gaps.length < 600; ) {
    port.scrollBy(0, -100);
    const now = await new Promise(requestAnimationFrame);
    gaps.push(now - last);
    last = now;
  }
  return gaps;
}"""
WATCH_FRAMES = """() => {
  window.gaps = [];
  let last = performance.now();
  const tick = () => {
    gaps.push(performance.now() - last);
    last = performance.now();
    requestAnimationFrame(tick);
  };
  requestAnimationFrame(tick);
}"""


def frames(gaps):
    p95 = statistics.quantiles(gaps, n=20, method="inclusive")[-1]
    return f"frames: median {statistics.median(gaps):.0f} ms, p95 {p95:.0f}, worst {max(gaps):.0f}"


def processor_seconds():
    """Of the browser and the daemon together. Unlike the clock, other work hardly moves it."""
    seconds = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds[process.pid] = sum(process.cpu_times()[:2])
    return seconds


def measure(console, name, title):
    console.session(name)
    page = console.open(name)
    page.evaluate(WATCH_FRAMES)
    page.evaluate(f"() => {{ {NOTE_OPENING} }}")
    console.act("session.prompt", session_id=name, prompt=title)
    page.evaluate("opened")
    print(f"  watching it arrive, {frames(page.evaluate('gaps'))}")

    page.add_init_script(NOTE_OPENING)
    before = processor_seconds()
    openings = [page.reload() and page.evaluate("opened") for _ in range(5)]
    spent = sum(now - before.get(pid, 0) for pid, now in processor_seconds().items())
    print(f"  opens in {statistics.median(openings):.0f} ms, worst of 5 {max(openings):.0f}")
    print(f"  one opening costs {spent / 5:.2f} s of processor time")
    print(f"  scrolling back, {frames(page.evaluate(SCROLL_UP))}")
    page.close()


if __name__ == "__main__":
    with scratch_console() as console:
        console.serve(replies={key: f"{steps}\n/say {END}" for key, steps in SESSIONS.items()})
        for number, title in enumerate(SESSIONS):
            print(f"{title} (load average {os.getloadavg()[0]:.1f})")
            measure(console, f"long-{number}", title)
