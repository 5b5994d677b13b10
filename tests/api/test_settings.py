"""The library's keywords are the declared settings."""

import inspect

import pytest

import kandev_trio
from kandev_trio.api.session import SettingKeywords
from kandev_trio.protocol.settings import SETTINGS

FIXED = {name for name, setting in SETTINGS.items() if setting.fixed}


def test_the_keywords_are_the_settings_that_can_change():
    assert SettingKeywords.__annotations__.keys() == SETTINGS.keys() - FIXED


@pytest.mark.parametrize("name", SETTINGS)
def test_each_setting_is_explained(name):
    method = kandev_trio.Client.create_session if name in FIXED else kandev_trio.Session.update
    assert f"\n    {name}: " in inspect.getdoc(method)


def test_a_fixed_setting_is_a_parameter_of_create_session():
    assert inspect.signature(kandev_trio.Client.create_session).parameters.keys() >= FIXED


async def test_a_keyword_that_is_no_setting_is_a_type_error_even_if_the_request_has_it(world):
    async with kandev_trio.open_supervisor() as supervisor:
        with pytest.raises(TypeError, match="unexpected keyword argument 'request_id'"):
            await supervisor.create_session(agent="demo", request_id="r")
        session = await supervisor.create_session(agent="demo")
        with pytest.raises(TypeError, match="unexpected keyword argument 'env'"):
            await session.update(env={})
