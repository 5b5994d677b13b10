"""The library's keywords are the declared settings."""

import inspect
from types import SimpleNamespace

import pytest

import kandev_trio
from kandev_trio.protocol.settings import SETTINGS

FIXED = {name for name, setting in SETTINGS.items() if setting.fixed}
EXAMPLES = {
    "auto_merge": True,
    "squash": True,
    "protect": ("tests/**",),
    "permissions": "reads",
    "model": "large",
    "mode": "plan",
    "agent_options": {"effort": "high"},
    "mcp_servers": {"files": {"command": "serve-files"}},
    "instructions": "Be brief.",
    "retry_for": 60,
    "fallback": "codex",
    "max_cost": 2,
    "max_tokens": 1000,
    "max_plan": 80,
    "allow": ("shell(make)",),
    "deny": ("shell(rm *)",),
}


def test_the_keywords_of_update_are_the_settings_that_can_change():
    keywords = inspect.signature(kandev_trio.Session.update).parameters.keys() - {"self"}
    assert keywords == SETTINGS.keys() - FIXED


@pytest.mark.parametrize("name", SETTINGS)
def test_each_setting_is_explained(name):
    method = kandev_trio.Client.create_session if name in FIXED else kandev_trio.Session.update
    assert f"\n    {name}: " in inspect.getdoc(method)


def test_each_setting_is_a_keyword_of_create_session():
    assert inspect.signature(kandev_trio.Client.create_session).parameters.keys() >= SETTINGS.keys()


class Recorder:
    """A port that keeps the last request."""

    async def call(self, request):
        self.request = request


@pytest.mark.parametrize("name", sorted(SETTINGS.keys() - FIXED))
async def test_each_keyword_reaches_the_request(name):
    port, given = Recorder(), EXAMPLES[name]
    await kandev_trio.Client(port).create_session(**{name: given})
    assert getattr(port.request, name) == given
    await kandev_trio.Session(port, SimpleNamespace(id="s")).update(**{name: given})
    assert getattr(port.request, name) == given
