"""Tells when an agent is going round in circles."""

from collections import Counter
from collections.abc import Hashable

FAILURES = 20


class LoopDetector:
    """Counts how often each tool call has failed in a turn, since the last successful edit.

    A call is known by any key that is equal for the same tool with the same input.
    """

    def __init__(self) -> None:
        self.looping: str | None = None
        """The title of the call that has failed `FAILURES` times, until the agent gets past it."""
        self._culprit: Hashable = None
        self._counts = Counter[Hashable]()

    def failed(self, key: Hashable, title: str) -> None:
        self._counts[key] += 1
        if self._counts[key] >= FAILURES and self.looping is None:
            self.looping, self._culprit = title, key

    def succeeded(self, key: Hashable) -> None:
        """The agent may only have been waiting, as for a server to come up."""
        if key == self._culprit:
            self.looping = None

    def edited(self) -> None:
        """With other files, the same call may well have another result."""
        self._counts.clear()
        self.looping = None
