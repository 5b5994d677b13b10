"""Caps what a run of rounds may use, and says what each batch has used and left behind."""

import os
import threading
import time
from contextlib import suppress

import psutil


class Meter:
    """It counts every process that it can see, so it is for the run's own PID namespace."""

    def __init__(self, most_mib, most_processes):
        self._most = (most_mib, most_processes)
        self._strangers = set(psutil.pids()) - {os.getpid()}
        self._peak = (0, 0)
        threading.Thread(target=self._watch, daemon=True).start()

    def report(self):
        peak, self._peak = self._peak, (0, 0)
        return "at most {} MiB in {} processes; left: {} MiB in {}".format(*peak, *self._read())

    def _watch(self):
        while True:
            now = self._read()
            self._peak = tuple(map(max, self._peak, now))
            if any(used > most for used, most in zip(now, self._most, strict=True)):
                print("Over the cap, with {} MiB in {} processes.".format(*now), flush=True)
                os._exit(1)  # The namespace ends with us, and all that is in it.
            time.sleep(1)

    def _read(self):
        sizes = []
        for pid in set(psutil.pids()) - self._strangers:
            with suppress(psutil.Error):
                sizes.append(psutil.Process(pid).memory_info().rss)
        return sum(sizes) >> 20, len(sizes)
