"""Keeps the retries of one agent apart, so that many sessions on one account do not hammer it."""

from collections import defaultdict
from collections.abc import Hashable
from math import inf

import trio

from kandev_trio.session.chains import RETRY_SPACING_SECONDS


class Pacer:
    """Retries that are due stand in one line for each agent.

    The first stays there until its prompt has gone, however long its slot and its agent take, and
    the pause counts from then. A time that was only planned would let late ones bunch up.
    """

    def __init__(self) -> None:
        self._lines: defaultdict[Hashable, list[str]] = defaultdict(list)
        self._standing: dict[str, tuple[Hashable, int]] = {}
        self._free_at: dict[Hashable, float] = {}

    def seconds_to_wait(self, session_id: str, turn_number: int, agent: Hashable) -> float:
        """Join the line, if need be. Infinite while another is first, so ask again later."""
        if session_id not in self._standing:
            self._standing[session_id] = (agent, turn_number)
            self._lines[agent].append(session_id)
        if self._lines[agent][0] != session_id:
            return inf
        return self._free_at.get(agent, -inf) - trio.current_time()

    def update(self, session_id: str, unstarted_retry: int | None) -> None:
        """Say which retry the session has yet to start, if any. Any other leaves the line."""
        agent, number = self._standing.get(session_id, (None, unstarted_retry))
        if number != unstarted_retry:
            del self._standing[session_id]
            if self._lines[agent][0] == session_id:
                self._free_at[agent] = trio.current_time() + RETRY_SPACING_SECONDS
            self._lines[agent].remove(session_id)
