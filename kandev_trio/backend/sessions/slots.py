"""`max_running_turns`: which sessions may run their next turn. The oldest prompt goes first."""

from collections.abc import Callable
from math import inf

Rank = tuple[int, int]
"""A turn's place, which a follow-up takes from its prompt, and its own number."""


class Slots:
    """At most `limit` sessions hold one at a time."""

    def __init__(self, limit: float = inf) -> None:
        self.limit = limit
        self._running: dict[str, Rank] = {}
        self._waiting: dict[str, tuple[Rank, Callable[[], None]]] = {}

    def is_waiting(self, session_id: str) -> bool:
        return session_id in self._waiting

    def occupy(self, session_id: str, turn: Rank) -> None:
        """A turn that runs already has a slot, even if the limit has been lowered since."""
        self._running[session_id] = turn

    def claim(self, session_id: str, turn: Rank | None, wake: Callable[[], None]) -> None:
        """Say which turn heads the session's queue, if any.

        Giving a slot back and asking for the next are one step, so no later prompt slips between.
        """
        if turn is not None and self._running.get(session_id) == turn:
            return
        self._running.pop(session_id, None)
        self._waiting.pop(session_id, None)
        if turn is not None:
            self._waiting[session_id] = (turn, wake)
        while self._waiting and len(self._running) < self.limit:
            oldest = min(self._waiting, key=lambda each: self._waiting[each][0])
            self._running[oldest], wake_oldest = self._waiting.pop(oldest)
            wake_oldest()
