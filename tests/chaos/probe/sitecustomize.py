"""On the soak's PYTHONPATH. SIGUSR1 makes a process report what cannot be seen from outside."""

import gc
import json
import os
import signal
from pathlib import Path


def report(*_):
    import trio

    gc.collect()
    tasks = trio.lowlevel.current_statistics().tasks_living
    draft = Path(f"{os.getpid()}.draft")
    draft.write_text(json.dumps({"tasks": tasks, "objects": len(gc.get_objects())}))
    draft.replace(f"{os.getpid()}.probe")


signal.signal(signal.SIGUSR1, report)
