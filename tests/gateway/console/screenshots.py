"""Photographs each state of the console: python -m tests.gateway.console.screenshots FOLDER"""

import os
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

from playwright.sync_api import expect

from tests.gateway.console.driver import NARROW, WIDE, Console, open_browser, wait
from tests.gateway.console.scenes import night, working_day
from tests.harness import World


@contextmanager
def scratch_console():
    """What the `console` fixture gives, for a script."""
    with tempfile.TemporaryDirectory() as folder, open_browser(folder) as browser:
        with closing(World(Path(folder))) as world, closing(Console(browser, world)) as console:
            os.environ.update(HOME=str(world.user), KANDEV_TRIO_HOME=str(world.home))
            yield console
        assert console.problems == [], console.problems


def photograph(console, folder):
    def shoot(name, awaited):
        page.get_by_text(awaited).filter(visible=True).first.wait_for()
        page.mouse.move(0, 0)
        for width, size in (("narrow", NARROW), ("wide", WIDE)):
            page.set_viewport_size(size)
            for scheme in ("light", "dark"):
                page.emulate_media(color_scheme=scheme)
                page.evaluate("new Promise(requestAnimationFrame)")
                expect(page.locator(".guarded[aria-disabled=true]:visible")).to_have_count(0)
                page.screenshot(path=folder / f"{name}-{width}-{scheme}.png")

    def visit(route):
        page.goto(f"{console.daemon.url}/#/{route}")

    console.expects_refusals = True
    console.serve()
    page = console.new_page()
    page.goto(console.daemon.url)
    shoot("signed-out", "Sign in")
    page = console.open()
    shoot("empty", "No sessions yet. A")
    page.get_by_label("new git worktree").check()
    page.get_by_text("More options").click()
    shoot("options", "Setup command")
    wait(console.daemon.stop())

    working_day(console)
    night(console)
    tunnel = console.tunnel()
    page = console.open(device_scale_factor=1.5)
    shoot("list", "Needs approval")
    visit("review")
    shoot("review", "at a total cost")
    visit("sessions/skew")
    page.get_by_role("button", name="Until…").click()
    shoot("check-failed", "Check 2")
    page.get_by_role("button", name="Changes").click()
    page.get_by_role("button", name="Merge…").click()
    shoot("changes", "SKEW")
    for name, session, awaited in (
        ("retry", "refunds", "The retry starts"),
        ("cap", "translations", "German"),
        ("asking", "flaky-lease", "Found it"),
        ("running", "postgres-17", "rebuilding"),
        ("failed", "dark-theme", "Looking at"),
        ("idle", "release-notes", "Release 2.4"),
    ):
        visit(f"sessions/{session}")
        shoot(name, awaited)
    page.get_by_role("button", name="Details").click()
    page.get_by_text("Retries, caps and rules").click()
    shoot("details", "1 turn")
    console.act("system.restart")
    visit("sessions/postgres-17")
    shoot("stopped", "Resuming sends")
    page = console.open("release-notes", through=tunnel)
    console.daemon.agentctl.kill()
    shoot("outage", "runtime has stopped")
    tunnel.cut()
    shoot("outage-offline", "Connection lost")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    with scratch_console() as console:
        photograph(console, Path(sys.argv[1]))
