"""A ticket lets one browser fetch the token, so that the token itself is never in a URL."""

import hashlib
import secrets
import time

TICKET_SECONDS = 120


class Tickets:
    def __init__(self) -> None:
        # By digest, so that the time a look-up takes says nothing about a live ticket.
        self._expiries: dict[bytes, float] = {}

    def issue(self) -> str:
        # The wall clock, because it goes on while a laptop sleeps.
        now = time.time()
        self._expiries = {key: end for key, end in self._expiries.items() if end > now}
        ticket = secrets.token_urlsafe(24)
        self._expiries[_digest(ticket)] = now + TICKET_SECONDS
        return ticket

    def redeem(self, ticket: str) -> bool:
        return self._expiries.pop(_digest(ticket), 0) > time.time()


def _digest(ticket: str) -> bytes:
    return hashlib.sha256(ticket.encode()).digest()
