"""Every field of every request has a limit, and a refusal names it in a few words."""

import base64

import attrs
import pytest

from kandev_trio import InvalidRequest
from kandev_trio.protocol import codec, limits
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.settings import SETTINGS, SettingChanges

HUGE = "x" * (9 * limits.MIB)
USUAL = {"session_id": "s", "cwd": "/", "agent": "demo", "turn_id": "t", "prompt": "hi"}
USUAL |= {"permission_id": "p", "option_id": "o", "machine": "m"}


def make(action, **given):
    cls = r.ACTIONS[action]
    usual = {name: USUAL[name] for name in attrs.fields_dict(cls) if name in USUAL}
    return codec.validate(usual | given, cls, action)


def refusal(action, **given):
    with pytest.raises(InvalidRequest) as caught:
        make(action, **given)
    assert len(str(caught.value)) < 1000
    return str(caught.value)


def attached(count=1, **given):
    return {"attachments": [{"uri": "a", "media_type": "image/png", "data": ""} | given] * count}


def served(**given):
    return {"mcp_servers": {"one": {"command": "x"} | given}}


@pytest.mark.parametrize("action", r.ACTIONS)
def test_no_field_takes_megabytes_or_repeats_them(action):
    make(action)
    for name in attrs.fields_dict(r.ACTIONS[action]).keys() - {"option_id"}:
        for huge in (HUGE, [HUGE], {HUGE: ""}, {HUGE: 1}):
            assert name in refusal(action, **{name: huge})
    assert "unknown key" in refusal(action, **{HUGE: 1})


@pytest.mark.parametrize(
    ("action", "given", "cause"),
    [
        ("session.create", {"cwd": "~\0"}, "cwd must not contain a NUL"),
        ("session.create", {"command": ["a", "\0"]}, "command.1 must not contain a NUL"),
        ("session.create", {"command": [1] * 500}, "and 490 more"),
        ("session.create", {"command": [1] * 100_001}, "command has 100,001 items"),
        ("session.resume", {"env": {"A=B": ""}}, "'A=B' cannot name a variable"),
        ("session.resume", {"env": {"": ""}}, "'' cannot name a variable"),
        ("session.resume", {"env": {"A": "\0"}}, "env.A must not contain a NUL"),
        ("session.update", served(args=["\0"]), "args must not contain a NUL"),
        ("session.update", served(env={"=": ""}), "cannot name a variable"),
        ("session.update", served(type="x" * 9000), "type must be"),
        ("session.update", {"mcp_servers": {1: {}}}, "mcp_servers cannot be sent"),
        ("session.prompt", attached(uri=HUGE), "attachments.0.uri has"),
        ("session.prompt", attached(media_type=HUGE), "attachments.0.media_type has"),
        ("session.prompt", attached(data="not base64!"), "must be base64"),
        ("session.prompt", attached(data="é"), "must be base64"),
        ("session.prompt", attached(media_type="text/plain", data="\ud83d"), "not valid UTF-8"),
        ("session.prompt", attached(1001), "1,001 attachments"),
        ("session.prompt", {"timeout": float("nan")}, "timeout must be"),
        ("session.subscribe", {"after": -1}, "after must be"),
        ("session.subscribe", {"after": 2**63}, "after must be"),
    ],
)
def test_a_bad_field_is_refused_by_name(action, given, cause):
    assert cause in refusal(action, **given)


def test_what_is_odd_but_works_is_taken():
    env = {"BASH_FUNC_f%%": "() {\n:\n}", "a.b": "c=d", "EMPTY": ""}
    wrapped = base64.encodebytes(bytes(200)).decode()
    request = make("session.prompt", prompt="a\0b", env=env, **attached(data=wrapped))
    assert request.prompt == "a\0b"
    assert request.env == env
    assert request.attachments[0].data == wrapped
    assert make("session.update", model="", mcp_servers={}).model == ""
    assert make("permission.respond", option_id=HUGE).option_id == HUGE


def test_a_request_made_in_python_is_checked_too():
    with pytest.raises(InvalidRequest, match="model has 5,000 characters"):
        r.CreateSession(cwd="/", model="m" * 5000)


@pytest.mark.parametrize("name", SETTINGS)
def test_every_setting_can_be_given_at_creation_and_changed_unless_it_is_fixed(name):
    assert name in attrs.fields_dict(r.CreateSession)
    assert (name in attrs.fields_dict(r.UpdateSession)) is not SETTINGS[name].fixed


def test_a_request_changes_only_settings_that_are_declared():
    assert attrs.fields_dict(SettingChanges).keys() <= SETTINGS.keys()
