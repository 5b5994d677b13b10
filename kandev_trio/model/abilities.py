"""What an agent offers. Clients show it too, and need nothing else of the link."""

from collections.abc import Mapping

import attrs

from kandev_trio.model.values import value


@value
class Abilities:
    """What an agent said of itself as it came up."""

    name: str | None = None
    version: str | None = None
    capabilities: tuple[str, ...] = ()
    modes: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    agent_options: Mapping[str, tuple[str, ...]] = attrs.field(factory=dict)
    """The values of each of its other options, with its default model."""
    auth_methods: tuple[str, ...] = ()
    account: str | None = None
    logged_in: bool | None = None

    @property
    def can_continue(self) -> bool:
        return "load" in self.capabilities or "resume" in self.capabilities
