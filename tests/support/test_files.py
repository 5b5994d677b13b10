"""Files as people save them give the clean result, or the file, the place and the cause."""

import pytest

from kandev_trio import InvalidRequest
from kandev_trio.support.files import read_attachment
from kandev_trio.support.home import Home

CLEAN = 'default_agent = "café"\n[agents."café"]\ncommand = ["agent"]\nenv = { A = "é" }\n'


def read(folder, data):
    (folder / "config.toml").write_bytes(data)
    return Home(folder).read_config()


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", " \t\n\n  "),
        CLEAN.rstrip(),
    ],
)
def test_config_as_saved_gives_the_clean_result(tmp_path, saved):
    assert read(tmp_path, saved.encode()) == read(tmp_path, CLEAN.encode())


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (CLEAN.encode("cp1252"), "line 1: not UTF-8"),
        (CLEAN.encode("utf-16"), "line 1: not UTF-8"),
        (b"\nautostart = True", "line 2"),
        (b"Autostart = true", "unknown key 'Autostart'"),
        (b"[agents.a]\ncomand = []", "unknown key 'agents.a.comand'"),
        (b'[agents.a]\ncommand = "agent --acp"', "agents.a.command must be a list"),
        (b'notify_command = "say done"', "notify_command must be a list"),
        (b'start_timeout = "60x"', "start_timeout: '60x' is not a duration"),
        (b"max_running_turns = 0", "max_running_turns must be above 0"),
        (b"max_running_turns = 1.5", "max_running_turns must be a whole number"),
        (b"permission_timeout = -1", "permission_timeout must be 0 or more"),
        (b"stall_notice = nan", "stall_notice must be 0 or more"),
        (b"[agents.a]\nenv = { PORT = 80 }", "agents.a.env.PORT must be text"),
    ],
)
def test_a_mistake_in_config_is_named(tmp_path, data, cause):
    with pytest.raises(InvalidRequest, match=f"config.toml.*{cause}"):
        read(tmp_path, data)


@pytest.mark.parametrize(
    ("data", "media_type"),
    [
        (b"\xff\xd8\xff\xe0", "image/jpeg"),
        (b"RIFF\n\0\0\0WEBP", "image/webp"),
        (b"404", "text/plain"),
    ],
)
def test_an_attachments_type_is_that_of_its_bytes(tmp_path, data, media_type):
    (tmp_path / "shot.png").write_bytes(data)
    assert read_attachment(tmp_path / "shot.png").media_type == media_type
