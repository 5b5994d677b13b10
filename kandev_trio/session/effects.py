"""What a transition asks to have done. None of it happens before the step is committed."""

import attrs

from kandev_trio.protocol import link
from kandev_trio.protocol.events import Event, Failure
from kandev_trio.protocol.info import TurnInfo


@attrs.frozen
class Send:
    """Send this command to the agent."""

    command: link.Message
    number: int = attrs.field(default=0, eq=False)


@attrs.frozen
class Abort:
    """Hear no more from the agent, and kill it. It is then gone, with this fault."""

    fault: link.Fault | None


@attrs.frozen
class KillCommand:
    """End the check or the set-up command that is running."""


@attrs.frozen
class Notify:
    """Call for a person, through `notify_command`."""

    event: Event


@attrs.frozen
class Started:
    """Log that the agent is up."""

    pid: int
    turn_id: str | None


@attrs.frozen
class Classified:
    """Log a real failure."""

    error: Failure
    turn_id: str | None


@attrs.frozen
class Ended:
    """Set the turn's `done` event."""

    turn: TurnInfo
    suppressed_error: bool
    """Its agent answered a shutdown with an error, which is no failure."""


Effect = Send | Abort | KillCommand | Notify | Started | Classified | Ended
