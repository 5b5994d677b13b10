"""A scripted working day, with one session in each state, for tests and for screenshots."""

import json
from pathlib import Path

from tests.gateway.console.driver import git, output, say, update

BEFORE = """\
async def renew(self) -> Lease:
    lease = await self._store.read(self.key)
    if lease.expires_at > time.time():
        return lease
    return await self._store.extend(lease, self.ttl)
"""
AFTER = BEFORE.replace("time.time():", "self._clock.now() + SKEW:")
FAILING = """\
FAILED tests/test_lease.py::test_renews_before_expiry - LeaseExpired
3 failed, 47 passed in 4.12s
"""
USED_UP = "/error -32603 You've hit your usage limit. Try again in 3 hours."
STEPS = ("Reproduce the failure", "Read the clock in one place", "Run the whole suite")


def plan(done):
    statuses = ["completed"] * done + ["in_progress"] + ["pending"] * len(STEPS)
    entries = [{"content": c, "status": s} for c, s in zip(STEPS, statuses, strict=False)]
    return update("plan", entries=entries)


def cost(amount):
    return update(
        "usage_update", used=41000, size=200000, cost={"amount": amount, "currency": "USD"}
    )


def tool(call_id, kind, status="completed", **fields):
    return update("tool_call", toolCallId=call_id, title=kind, kind=kind, status=status, **fields)


def replies(project):
    path = f"{project}/billing/lease.py"
    diff = {"type": "diff", "path": path, "oldText": BEFORE, "newText": AFTER}
    run = {"rawInput": {"command": "pytest tests/test_lease.py --count 50 -q"}}
    asking = {"kind": "execute", "title": "make test", "rawInput": {"command": "make test"}}
    scripts = {
        "test_lease": [
            plan(0),
            "/think It passes alone and fails under load, so it probably depends on timing.",
            tool("1", "execute", content=output(FAILING), rawOutput={"exit_code": 1}, **run),
            tool("2", "read", locations=[{"path": path}], content=output(BEFORE)),
            say(
                "Found it. `renew()` checks the lease against the **wall clock**, while the store "
                "uses its own. A lease with a few milliseconds left passes here and expires there."
            ),
            tool("3", "edit", locations=[{"path": path}], content=[diff]),
            plan(2),
            cost(0.42),
            f"/ask {json.dumps(asking)}",
            say("All **1,240 tests** pass."),
        ],
        "release notes": [
            say(
                "## Release 2.4\n\nTwo changes need a word to users:\n\n"
                "1. Invoices round **per line**, as the [guide](https://example.com/tax) asks.\n"
                "2. `--dry-run` no longer writes a lock file.\n\n"
                "| Endpoint | Before | After |\n|---|--:|--:|\n| `/invoices` | 412 ms | 96 ms |\n"
                "| `/refunds` | 88 ms | 85 ms |\n\n> Run the migration first.\n\n"
                "```sh\nbilling migrate --to 2.4\n```\n"
            ),
            cost(0.08),
        ],
        "Postgres 17": [plan(1), cost(1.87), "/say I am rebuilding the indexes first.", "/hang"],
        "dark theme": ["/say Looking at the tokens.", "/error -32603 API Error: 529 Overloaded"],
        "dependencies": [cost(0.31), "/say Checking the lock file.", "/hang"],
        "refunds": ["/say The query is the slow part.", USED_UP],
        "Translate": ["/say German and French are done.", cost(5.2)],
        "clock skew": ["/say Done."],
        "its check": ["/say That should fix it."],
    }
    return {key: "\n".join(steps) for key, steps in scripts.items()}


def working_day(console):
    """Return the page, which shows the list once every session has reached its state."""
    folders = {name: console.world.work / name for name in ("billing", "storefront")}
    for folder in folders.values():
        folder.mkdir()
    console.serve(replies=replies(folders["billing"]))
    billing, storefront = ({"cwd": str(folder)} for folder in folders.values())
    console.finished_session("release-notes", "Draft the release notes for 2.4", **billing)
    console.finished_session("dark-theme", "Add a dark theme to the checkout", **storefront)
    console.session("postgres-17", "Upgrade to Postgres 17", "Then update the runbook", **billing)
    console.session("audit", "Audit our dependencies", **storefront)
    console.session("flaky-lease", "test_lease fails one run in twenty. Fix it.", **billing)
    page = console.open()
    for text in ("$1.87", "$0.31", "Needs approval"):
        page.get_by_role("navigation").get_by_text(text).wait_for()
    return page


def night(console):
    """Add a retry that waits, a cap, a check that fails, and a worktree to merge, to the day."""
    billing = console.world.work / "billing"
    (billing / "lease.py").write_text(BEFORE)
    git(billing, "init", "-q")
    git(billing, "add", ".")
    git(billing, "commit", "-m", "Begin")
    here = {"cwd": str(billing)}
    console.session("refunds", "Speed up refunds", "Then add a benchmark", retry_for=28800, **here)
    console.finished_session("translations", "Translate it", "Then proofread", max_cost=5, **here)
    console.session("skew", worktree=True, setup="true", **here)
    until = {"until": "cat VERSION", "max_attempts": 2}
    console.act("session.prompt", session_id="skew", prompt="Allow for clock skew", **until)
    tree = Path(console.act("session.wait", session_id="skew")["cwd"])
    (tree / "lease.py").write_text(AFTER)
    (tree / "NEWS.md").write_text("Leases allow for clock skew.\n")
