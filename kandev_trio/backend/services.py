"""What one boot provides to all of its sessions."""

from collections.abc import Callable, Iterator, Mapping

import attrs

from kandev_trio.backend.agents import Agents
from kandev_trio.backend.notifier import Notifier
from kandev_trio.backend.runtime.availability import Availability
from kandev_trio.backend.runtime.launcher import Launcher
from kandev_trio.backend.sessions.slots import Slots
from kandev_trio.backend.shutdown import Shutdown
from kandev_trio.backend.storage.store import Store
from kandev_trio.model.config import Config
from kandev_trio.support.home import Home
from kandev_trio.support.tasks import BulkLane
from kandev_trio.workspace.worktrees import Worktrees

Environments = dict[str, Mapping[str, str]]
"""By session id, the environment of its last client. It may hold keys, so it is never stored."""


@attrs.frozen(kw_only=True)
class Services:
    home: Home
    config: Config
    boot_tag: str
    shutdown: Shutdown
    store: Store
    launcher: Launcher
    availability: Availability
    agents: Agents
    slots: Slots
    bulk_lane: BulkLane
    notifier: Notifier
    worktrees: Worktrees
    environments: Environments
    turn_numbers: Iterator[int]
    announce: Callable[[str], None]
    """Tell the world that the state of the session with this id has changed."""
