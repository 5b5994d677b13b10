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
    # The product's own. Others come and go: Trio keeps up to 1,000 dead deadlines, for one.
    objects = sum(str(type(each).__module__).startswith("kandev_trio") for each in gc.get_objects())
    draft = Path(f"{os.getpid()}.draft")
    draft.write_text(json.dumps({"tasks": tasks, "objects": objects}))
    draft.replace(f"{os.getpid()}.probe")


signal.signal(signal.SIGUSR1, report)
