"""Takes the manual's picture: python -m tests.gateway.console.cover docs/console.png

It shows a night's work by scripted agents. The retries, checks and worktrees are real.
"""

import json
import sys
import time

from playwright.sync_api import expect

from tests.gateway.console.driver import git, say
from tests.gateway.console.scenes import AFTER, BEFORE, USED_UP, cost, tool
from tests.gateway.console.screenshots import scratch_console

MAKEFILE = """\
test:
\t@test -e fixed || { echo 'FAILED tests/test_lease.py::test_renew - NameError: SKEW'; exit 1; }
\t@echo '1240 passed in 41.7s'
"""
HIDE_THE_SCRATCH_FOLDER = """([scratch, shown]) => {
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) texts.currentNode.data = texts.currentNode.data.replace(scratch, shown);
}"""


def edit(call_id, old, new):
    diff = {"type": "diff", "path": "billing/lease.py", "oldText": old, "newText": new}
    return tool(call_id, "edit", locations=[{"path": diff["path"]}], content=[diff])


def replies():
    push = {"kind": "execute", "title": "git push", "rawInput": {"command": "git push"}}
    done = "/touch fixed"
    scripts = {
        "The request was:": [
            say("`renew()` reads the **wall clock**, but the store uses its own."),
            edit("1", BEFORE.splitlines()[2], AFTER.splitlines()[2]),
            cost(0.83),
        ],
        "NameError": [say("I had not defined `SKEW`. It is two seconds now."), done, cost(1.12)],
        "one run in twenty": ["/error 429 Rate limit exceeded"],
        "release notes": [done, say("Drafted."), cost(0.38)],
        "lint": [done, say("Fixed."), cost(0.74)],
        "Translate": [say("German and French are done."), cost(5.2)],
        "dependencies": [cost(0.61), f"/ask {json.dumps(push)}"],
        "refund": [cost(2.05), USED_UP],
        "Postgres": [cost(1.87), "/hang"],
    }
    return {key: "\n".join(steps) for key, steps in scripts.items()}


def photograph(console, file):
    billing = console.world.work / "billing"
    billing.mkdir()
    (billing / "Makefile").write_text(MAKEFILE)
    git(billing, "init", "-q")
    git(billing, "add", ".")
    git(billing, "commit", "-m", "Begin")
    console.serve(replies=replies())
    night = {"cwd": str(billing), "worktree": True, "retry_for": 8 * 3600, "max_cost": 5}
    console.session("upgrade-deps", "Upgrade our dependencies", **night)
    console.session("postgres-17", "Migrate to Postgres 17", **night)
    console.finished_session("translations", "Translate the emails", "Translate the site", **night)
    for name, prompt in (
        ("release-notes", "Draft the release notes for 2.4"),
        ("lint", "Fix the lint warnings"),
        ("flaky-lease", "test_renew fails one run in twenty. Fix it."),
    ):
        console.session(name, **night)
        console.act("session.prompt", session_id=name, prompt=prompt, until="make test")
        console.act("session.wait", session_id=name)
    console.session("refunds", "Speed up the refund query", **night)

    page = console.open(viewport={"width": 1280, "height": 830}, device_scale_factor=1.5)
    page.clock.set_fixed_time(time.time() + 2 * 3600)
    page.goto(f"{console.daemon.url}/#/sessions/flaky-lease")
    page.reload()
    for text in ("Retry at", "Needs approval", "$1.87", "two seconds"):
        page.get_by_text(text).first.wait_for()
    expect(page.locator(".guarded[aria-disabled=true]:visible")).to_have_count(0)
    for scratch, shown in (
        (console.world.home, "~/.local/share/kandev-trio"),
        (console.world.work, "~/src"),
    ):
        page.evaluate(HIDE_THE_SCRATCH_FOLDER, [str(scratch), shown])
    page.screenshot(path=file)


if __name__ == "__main__":
    with scratch_console() as console:
        photograph(console, sys.argv[1])
