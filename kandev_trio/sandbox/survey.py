"""This machine's files, as the policy asks about them. All of it blocks."""

import os
import pwd
import re
import stat
import sys
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import orjson

from kandev_trio.protocol.values import Json

PYTHON = os.path.realpath(sys.executable)
_ASSIGNMENT = re.compile(r"""^(?:export )?(\w+)=["']?([^"'\s]*)""", re.MULTILINE)


class HostFiles:
    """The policy's `Files`, for the person whose environment is `env`."""

    def __init__(self, env: Mapping[str, str]) -> None:
        homes = [env.get("HOME"), os.environ.get("HOME")]
        self.user = "user"
        with suppress(KeyError):
            account = pwd.getpwuid(os.getuid())
            homes.append(account.pw_dir)
            self.user = account.pw_name if account.pw_uid else self.user
        found = [os.path.normpath(home) for home in homes if home and home.startswith("/")]
        self.user_homes: Sequence[str] = found or ["/"]
        self.python = sys.executable
        package, libraries = Path(__file__).parent.parent, Path(orjson.__file__).parent.parent
        self.own_paths: Sequence[str] = (str(package), str(libraries), f"{sys.base_prefix}/lib")
        self._real = cache(os.path.realpath)  # So what is judged is what is mounted.

    def real(self, path: str) -> str:
        return str(self._real(path))

    def exists(self, path: str) -> bool:
        return os.path.exists(path)  # noqa: PTH110 (unlike Path's, it never raises)

    def is_file(self, path: str) -> bool:
        return os.path.isfile(path)  # noqa: PTH113

    def names_in(self, folder: str) -> Sequence[str]:
        with suppress(OSError):
            return sorted(entry.name for entry in Path(folder).iterdir())
        return ()

    def settings_in(self, file: str) -> Json:
        """A file that we cannot read is the agent's to complain of."""
        if not (file.endswith((".json", ".jsonc", ".toml", ".env")) and self.is_file(file)):
            return None
        with suppress(OSError, ValueError, RecursionError):
            text = Path(file).read_text()
            if file.endswith(".toml"):
                return tomllib.loads(text)
            if file.endswith(".env"):
                return dict(_ASSIGNMENT.findall(text))
            with suppress(ValueError):
                return orjson.loads(text)
            import json5  # It takes comments, but is slow.

            return json5.loads(text)
        return None

    def only_for_root(self) -> Sequence[str]:
        """Root has no privilege inside, but still owns its files, such as `/etc/shadow`."""
        return () if os.getuid() else list(_closed_to_others("/etc"))


def _closed_to_others(folder: str) -> Iterator[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                if entry.is_symlink():
                    continue
                if not entry.stat().st_mode & stat.S_IROTH:
                    yield entry.path
                elif entry.is_dir():
                    yield from _closed_to_others(entry.path)
