"""Holds a turn in any one of its phases, for as long as a test likes."""

from unittest.mock import patch

import trio
from trio.testing import wait_all_tasks_blocked

from kandev_trio.backend.folders import Folder
from kandev_trio.protocol.values import evolve

PHASES = ("Preparing", "SettingUp", "Starting", "Prompted", "Judging", "Checking")


class SlowIO:
    """Stands for I/O that ends only when it is cancelled."""

    def __init__(self):
        self.is_running = False

    async def __call__(self, *args, **options):
        self.is_running = True
        try:
            await trio.sleep_forever()
        finally:
            self.is_running = False


def _need_setup(draft):
    """Really only a worktree has a set-up command, and that would take a git process."""
    draft.record = evolve(draft.record, pending_setup="npm ci")


async def turn_in(rig, phase, slow=None):
    """Prompt the session `fix`, and return the `Ending` of a turn that stays in this phase."""
    slow = slow or SlowIO()
    await rig.create()
    match phase:
        case "Preparing":
            with patch.object(Folder, "prepare", slow):
                turn = await rig.prompt()
        case "SettingUp":
            rig.session().apply(_need_setup)
            turn = await rig.prompt()
        case "Starting" | "Prompted":
            rig.manners.comes_up = phase == "Prompted"
            turn = await rig.prompt()
        case "Judging":
            rig.judge = slow
            turn = await rig.prompt(output_schema={"type": "object"})
            rig.process().answer("{}")
        case "Checking":
            turn = await rig.prompt(until="make test")
            rig.process().answer()
    await wait_all_tasks_blocked()
    assert type(rig.session().state.phase).__name__ == phase
    return turn
