"""The time between two daemons, in which kept agents work on with nobody attached."""

from kandev_trio.remote.host import remote_records
from kandev_trio.runtime.transports import local_records
from kandev_trio.storage.catalog import open_turns
from kandev_trio.support.home import Home

_GRACE_SECONDS = 5


def kept_turns(home: Home) -> int:
    """How many turns are open, if an agentctl still keeps them."""
    machines: list[str | None] = [*machines_with_agents(home)]
    if any(each.is_alive() for each in local_records(home)):
        machines.append(None)
    return open_turns(home.database, machines) if machines else 0


def machines_with_agents(home: Home) -> set[str]:
    """The machines on which agents were left at work. Their leases may have run out since."""
    return {record.machine for record in remote_records(home) if record.ends_by is None}


def machines_left_working(home: Home) -> dict[str, float]:
    """Those that could not be told to stop their agents, and when the last lease on each ends."""
    reached = (record for record in remote_records(home) if record.host)
    ends = ((end, record.machine) for record in reached if (end := record.may_work_until))
    return {machine: end for end, machine in sorted(ends)}


def kept_lease(home: Home) -> float:
    """The lease under which agents are being kept, or 0."""
    return max(
        (each.lease for each in local_records(home) if each.token and each.is_alive()), default=0
    )


async def stop_kept_turns(home: Home) -> bool:
    """Say whether there was anything to stop. Raises HomeLocked if a supervisor has come."""
    if not (local_records(home) or any(not record.has_ended for record in remote_records(home))):
        return False
    from kandev_trio.backend.boot import BootOptions
    from kandev_trio.protocol.config import Config
    from kandev_trio.protocol.errors import InvalidRequest
    from kandev_trio.supervisor import open_boot
    from kandev_trio.support.shutdown import Shutdown

    try:
        config = home.read_config()
    except InvalidRequest:  # It may be why no daemon has come, and must not keep agents running.
        config = Config()
    # Commands that would start a daemon wait for `starting`.
    async with (
        home.starting(),
        home.hold(serves_api=False),
        open_boot(BootOptions(home, config), Shutdown(_GRACE_SECONDS)),
    ):
        return True
