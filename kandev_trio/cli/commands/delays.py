"""Tells a person who waits why a session's job has not started."""

from kandev_trio.api.port import Port
from kandev_trio.cli.commands.asking import Asker
from kandev_trio.cli.render import describe


async def watch_job(port: Port, session_id: str, asker: Asker) -> None:
    """Say each new reason that Slurm gives, until cancelled."""
    told = None
    while not port.is_closed and (session := port.latest(session_id)):
        if session.waiting_reason and session.waiting_reason != told:
            asker.tell(session.name, describe.waiting_job(session))
        told = session.waiting_reason
        await port.session_changed(session_id)
