"""Fills in the `${...}` references and the commands' paths in a session's MCP servers.

It is done here, at each start, because the values are those of the agent's own machine and
environment, and so that no secret is ever stored.
"""

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from kandev_trio.protocol.events import AgentNotice
from kandev_trio.protocol.link import Start
from kandev_trio.protocol.masking import mask
from kandev_trio.protocol.mcp import McpServer
from kandev_trio.protocol.shell import POSIX_SHELLS
from kandev_trio.protocol.validation import shorten
from kandev_trio.protocol.values import evolve

# A default may hold references of its own, one level deep.
_REFERENCE = re.compile(r"\$\{((?:[^{}]|\$\{[^{}]*\})*)\}")
_VARIABLE = re.compile(r"(?P<env>env:)?(?P<name>[A-Za-z_]\w*)(?::-(?P<default>.*))?", re.S)
_SCRIPT_FLAG = re.compile(r"-[a-z]*c[a-z]*")
_FLAG_WITH_VALUE = re.compile(r"[-+][a-z]*[oO]|--rcfile|--init-file")


def fill_mcp_servers(start: Start) -> tuple[Start, list[AgentNotice]]:
    """Return `start` with its servers as the agent needs them, and what could not be honoured.

    What cannot be filled goes on as it was written: the agent or the server may know it.
    A notice holds names, never a variable's value. This blocks.
    """
    servers, warnings = {}, []
    for name, server in start.mcp_servers.items():
        if server.ignored_file_keys:
            warnings.append(f"MCP config: {_ignoring(server.ignored_file_keys)}")
        if server.disabled:
            continue
        filler = _Filler(server, start)
        servers[name] = filler.run()
        if problems := "; ".join(dict.fromkeys(filler.problems)):
            warnings.append(f"MCP server {shorten(name)!r}: {problems}")
    notices = [AgentNotice(code="mcp_config", message=warning) for warning in warnings]
    commands = tuple((each.command, *each.args) for each in servers.values() if each.command)
    sandbox = start.sandbox and evolve(start.sandbox, commands=commands)
    return evolve(start, mcp_servers=servers, sandbox=sandbox), notices


def _ignoring(keys: Iterable[str]) -> str:
    return f"ignoring {', '.join(repr(shorten(key)) for key in keys)}, which ACP cannot pass on"


class _Filler:
    """Fills in one server. `problems` collects what had to be left as it was written."""

    def __init__(self, server: McpServer, start: Start) -> None:
        self._server = server
        self._env = start.env
        self._folder = Path(start.cwd)
        self._editor_variables = {
            "workspaceFolder": start.cwd,
            "workspaceFolderBasename": self._folder.name,
            "userHome": start.env.get("HOME"),
            "pathSeparator": "/",
            "/": "/",
        }
        self._used: dict[str, str] = {}
        self._for_shell: dict[str, str] = {}
        self.problems = [_ignoring(server.ignored_keys)] if server.ignored_keys else []

    def run(self) -> McpServer:
        server = self._server
        if server.type != "stdio":
            url = self._fill(server.url or "")
            headers = {name: self._fill(text) for name, text in server.headers.items()}
            return evolve(server, url=url, headers=headers, variables=self._used)
        env = {name: self._fill(text) for name, text in server.env.items()}
        command = self._locate(self._fill(server.command or ""), env.get("PATH"))
        script = _script_index(command, server.args)
        args = tuple(
            _REFERENCE.sub(self._in_script if index == script else self._in_argument, argument)
            for index, argument in enumerate(server.args)
        )
        env = self._for_shell | env
        return evolve(server, command=command, args=args, env=env, variables=self._used)

    def _fill(self, text: str) -> str:
        return _REFERENCE.sub(self._value, text)

    def _value(self, reference: re.Match[str]) -> str:
        """Return what a reference stands for, or the reference itself if that is unknown."""
        if known := self._editor_variables.get(reference[1]):
            return known
        variable = _VARIABLE.fullmatch(reference[1])
        if not variable:
            return self._leave(reference, "only environment variables can be filled")
        name, default = variable["name"], variable["default"]
        if default is not None and not self._env.get(name):
            return self._fill(default)
        if name not in self._env:
            return self._leave(reference, "it is not set in the agent's environment")
        self._used[name] = self._env[name]
        return self._env[name]

    def _in_argument(self, reference: re.Match[str]) -> str:
        """Servers such as mcp-remote fill their arguments from the `env` that they are given."""
        own = self._server.env.get(reference[1])
        if own is None or any(reference[1] in inner for inner in _REFERENCE.findall(own)):
            return self._value(reference)
        return self._leave(reference, "the server's own env sets it")

    def _in_script(self, reference: re.Match[str]) -> str:
        """A value pasted into a script would be run as code, so the shell gets the variable."""
        variable = _VARIABLE.fullmatch(reference[1])
        if reference[1] in self._editor_variables or reference[1].startswith(("env:", "input:")):
            # No shell knows these spellings, but `${env:NAME}` has one that it does.
            if not (variable and variable["env"]):
                return self._value(reference)
        elif not variable:
            return reference[0]
        if (name := variable["name"]) not in self._server.env:
            self._value(reference)
            if name in self._env:
                self._for_shell[name] = self._env[name]
        return f"${{{reference[1].removeprefix('env:')}}}"

    def _leave(self, reference: re.Match[str], why: str) -> str:
        self.problems.append(f"{shorten(mask(reference[0]))} is left as written: {why}")
        return reference[0]

    def _locate(self, command: str, own_path: str | None) -> str:
        """ACP wants an absolute path. Links stay: a virtual environment's Python is one."""
        if "/" in command:
            found = shutil.which(self._folder / command)
        else:
            folders = [own_path, self._env.get("PATH", os.defpath)]
            searched = os.pathsep.join(filter(None, folders)).split(os.pathsep)
            path = os.pathsep.join(str(self._folder / each) for each in searched)
            found = shutil.which(command, path=path)
        if found is None:
            written = shorten(mask(self._server.command or ""))
            self.problems.append(f"cannot find the command {written!r}")
        return str(found or command)


def _script_index(command: str, args: tuple[str, ...]) -> int | None:
    """Return the index of the argument that is the script of `sh -c`, if one is."""
    if Path(command).name not in POSIX_SHELLS:
        return None
    has_script = False
    for at, (before, word) in enumerate(zip(("", *args), args, strict=False)):
        if word.startswith(("-", "+")):
            has_script = has_script or bool(_SCRIPT_FLAG.fullmatch(word))
        elif not _FLAG_WITH_VALUE.fullmatch(before):
            return at if has_script else None  # Flags after a file's name are the file's own.
    return None
