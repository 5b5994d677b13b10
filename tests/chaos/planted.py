"""`python -m tests.chaos.planted`: the checker must find faults planted in a copy of the tree.

Both are in what agentctl sends after a gap. They keep the frames' numbers in order, so the product
itself notices nothing.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
SPOOL = "kandev_trio/model/spool.py"
PLACE = "\n    def unacknowledged("
_FAULTY_RESUME = """
    def resume(self, after, plain=resume):
        plain(self, after)
        if self._unsent and all(b"message.chunk" in each for each in self._unsent[0].split(b"\\n")):
            self._unsent.%s
"""
FAULTS = {
    "a lost frame": _FAULTY_RESUME % "popleft()",
    "a doubled frame": _FAULTY_RESUME % "appendleft(self._unsent[0])",
}
SEEDS = range(1, 41)


def hunt(fault, folder):
    """Return the first seed whose round breaks the promise Whole, and the checker's words."""
    for name in ("kandev_trio", "tests"):
        shutil.copytree(ROOT / name, folder / name)
    before, after = (folder / SPOOL).read_text().split(PLACE)
    (folder / SPOOL).write_text(before + fault + PLACE + after)
    for seed in SEEDS:
        command = [sys.executable, "-m", "tests.chaos", f"--seed={seed}", "--rounds=1"]
        env = os.environ | {"TMPDIR": str(folder)}
        out = subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True).stdout
        if found := [line.strip() for line in out.splitlines() if line.startswith("  whole: ")]:
            return f"seed {seed}, {found[0]}"


def main():
    missed = 0
    for name, fault in FAULTS.items():
        with tempfile.TemporaryDirectory(prefix="planted-") as folder:
            caught = hunt(fault, Path(folder))
        print(f"{name}: {caught or f'MISSED in {len(SEEDS)} rounds'}", flush=True)
        missed += not caught
    return missed


if __name__ == "__main__":
    sys.exit(main())
