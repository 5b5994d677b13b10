"""A ticket lets one browser fetch the token, so that the token itself is never in a URL."""

import hashlib
import secrets
import time
from collections.abc import Mapping

TICKET_SECONDS = 120


class Tickets:
    def __init__(self, expiries: Mapping[str, float] | None = None) -> None:
        # By digest, so that the time a look-up takes says nothing about a live ticket.
        self.expiries: dict[str, float] = dict(expiries or {})

    def issue(self) -> str:
        # The wall clock, because it goes on while a laptop sleeps.
        now = time.time()
        self.expiries = {key: end for key, end in self.expiries.items() if end > now}
        ticket = secrets.token_urlsafe(24)
        self.expiries[_digest(ticket)] = now + TICKET_SECONDS
        return ticket

    def redeem(self, ticket: str) -> bool:
        return self.expiries.pop(_digest(ticket), 0) > time.time()


def _digest(ticket: str) -> str:
    return hashlib.sha256(ticket.encode()).hexdigest()
