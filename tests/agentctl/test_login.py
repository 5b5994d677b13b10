"""The `PATH` of a login, for an agentctl that sshd has started."""

import shutil

import pytest

from kandev_trio.agentctl.login import login_path

ADD = "export PATH=/found:/usr/bin:/bin"


@pytest.mark.parametrize(
    ("shell", "file", "text"),
    [
        ("bash", ".profile", f"printf Welcome; case $- in *i*) {ADD};; esac"),
        ("bash", ".profile", f"{ADD}; case $- in *i*) exec false;; esac"),
        ("tcsh", ".login", "setenv PATH /found:/usr/bin:/bin"),
    ],
)
async def test_a_logins_folders_come_behind_those_that_only_we_have(tmp_path, shell, file, text):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    (tmp_path / file).write_text(f"{text}\n")
    env = {"HOME": str(tmp_path), "SHELL": shutil.which(shell), "PATH": "/usr/bin:/bin:/ours"}
    assert await login_path(env, f"{tmp_path.name}/login") == "/ours:/found:/usr/bin:/bin"


@pytest.mark.parametrize("shell", ["false", "/no/such/shell"])
async def test_a_shell_that_does_not_tell_changes_nothing(tmp_path, shell):
    env = {"SHELL": shell, "PATH": "/usr/bin:/bin"}
    assert await login_path(env, f"{tmp_path.name}/login") == env["PATH"]
