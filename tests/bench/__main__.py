"""`python -m tests.bench`: installs the peers, then measures with no network and no environment."""

import os
import subprocess
import sys
import tempfile

from tests.bench import peers
from tests.bench.rounds import MEASURES, parse_options

options = parse_options()
if not options.no_peers and any(MEASURES[measure] for measure in options.only):
    peers.install()
with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
    env = {
        "PATH": f"{peers.TOOLS / 'node/bin'}{os.pathsep}{os.environ['PATH']}",
        "HOME": scratch,
        "TMPDIR": scratch,
        "PYTHONPATH": str(peers.ROOT),
    }
    inside = [sys.executable, "-m", "tests.bench.rounds", *sys.argv[1:]]
    sys.exit(subprocess.call([peers.ROOT / "tests/real/offline.sh", *inside], env=env))
