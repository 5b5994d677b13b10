"""This machine's files, as the policy asks about them. All of it blocks."""

import os
import pwd
import re
import stat
import sys
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import orjson

from kandev_trio.protocol.sandbox import Sandbox
from kandev_trio.protocol.values import Json
from kandev_trio.sandbox.policy import expanded

PYTHON = os.path.realpath(sys.executable)
_MOST_LINKS = 40
_ASSIGNMENT = re.compile(r"""^(?:export )?(\w+)=["']?([^"'\s]*)""", re.MULTILINE)


class HostFiles:
    """The policy's `Files`, for one sandbox."""

    def __init__(self, box: Sandbox) -> None:
        homes = [box.env.get("HOME"), os.environ.get("HOME")]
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
        written = (os.path.realpath(expanded(path, self)) for path in box.config.write)
        self._agents_folders = tuple(f"{folder}/" for folder in (box.our_home, *written))
        self._resolved = {"/": "/", "": "/"}

    def real(self, path: str, links_left: int = _MOST_LINKS) -> str:
        if path not in self._resolved:  # Once only, so that what is judged is what is mounted.
            parent, _, name = path.rpartition("/")
            folder = self.real(parent, links_left)
            found = os.path.normpath(Path(folder, name))
            if links_left and not found.startswith(self._agents_folders):
                with suppress(OSError):  # It is no link.
                    found = self.real(str(Path(folder, Path(found).readlink())), links_left - 1)
            self._resolved[path] = found
        return self._resolved[path]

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
        if f"{self.real(file)}/".startswith(self._agents_folders):
            return None
        import pyjson5  # It takes 2 MiB, which a process with no sandbox can spare.

        with suppress(OSError, ValueError, RecursionError, pyjson5.Json5Exception):
            text = Path(file).read_text()
            if file.endswith(".toml"):
                return tomllib.loads(text)
            if file.endswith(".env"):
                return dict(_ASSIGNMENT.findall(text))
            return pyjson5.decode(text)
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
