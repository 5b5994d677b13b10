"""What a sandbox holds: a pure function from a `Sandbox` and this machine's files to a `Plan`.

The root starts empty, and only what is listed here is added. A list of what to hide would fail
open, and to mount something read-only is not enough: that does not stop `connect` on a socket.

Nothing is ever mounted inside a folder that the agent can write. It could put a link there, which
the next start would follow. So the person's settings are mounted at their own paths, and the
launcher, which is inside already, links to them from the session's `HOME`.
"""

import json
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import NamedTuple, Protocol

import attrs

from kandev_trio.agents.needs import NEEDS, Needs, needs_of
from kandev_trio.protocol.agent import umask_of
from kandev_trio.protocol.errors import SandboxUnavailable
from kandev_trio.protocol.sandbox import Sandbox
from kandev_trio.protocol.values import Json
from kandev_trio.sandbox import hosts

_NEEDED_TO_RUN = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc")
_SYSTEM = (
    *_NEEDED_TO_RUN,
    *("/opt", "/sys", "/nix/store", "/gnu/store", "/snap", "/home/linuxbrew/.linuxbrew"),
    "/var/lib/dpkg",
)
_HAVE_SOCKETS = ("/tmp", "/run", "/var/tmp", "/var/lib", "/dev", "/proc")
# Each with the variable that moves it, and the parts that hold no credentials.
_TOOLCHAINS = (
    ("PYENV_ROOT", ".pyenv", ("",)),
    ("CARGO_HOME", ".cargo", ("bin",)),
    ("RUSTUP_HOME", ".rustup", ("toolchains", "settings.toml")),
    ("UV_TOOL_DIR", ".local/share/uv/tools", ("",)),
    ("UV_PYTHON_INSTALL_DIR", ".local/share/uv/python", ("",)),
    ("PIPX_HOME", ".local/share/pipx", ("venvs", "shared")),
)
_BESIDE_BIN = ("lib", "lib64", "libexec", "include")
_PATH_VARIABLES = (
    *("VIRTUAL_ENV", "CONDA_PREFIX", "JAVA_HOME", "GOROOT"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE"),
)
_ALWAYS_PASSED = (
    *("PATH", "LANG", "LANGUAGE", "LC_*", "TZ", "EMAIL", "GIT_AUTHOR_*", "GIT_COMMITTER_*"),
    *("PYENV_VERSION", "RUSTUP_TOOLCHAIN", "CONDA_DEFAULT_ENV", *_PATH_VARIABLES),
)
_BASE_URL = re.compile(r"(?i).*base_?url")
_KEYS_OF_VARIABLES = ("env_key", "env_vars", "bearer_token_env_var")
_REFERENCE = re.compile(r"(?:^\$|\$\{|\{env:)([A-Z_][A-Z0-9_]*)")
_KEYS_OF_RULES = ("allow", "ask", "deny")  # These may name a variable in order to keep it away.


class Files(Protocol):
    """All that the policy asks of this machine."""

    user_homes: Sequence[str]
    """The person's home, and then any other that may be theirs."""
    python: str
    own_paths: Sequence[str]
    """kandev-trio's package and libraries, which run inside as well."""

    def real(self, path: str) -> str:
        """The path with its links resolved, but for any that an agent could have made."""

    def exists(self, path: str) -> bool: ...

    def is_file(self, path: str) -> bool: ...

    def names_in(self, folder: str) -> Sequence[str]: ...

    def settings_in(self, file: str) -> Json:
        """The contents of a file of settings. None if an agent could have written them."""

    def only_for_root(self) -> Sequence[str]:
        """If we are root, what other users cannot read in `/etc`."""


class Access(Enum):
    HIDE = auto()
    READ = auto()
    WRITE = auto()
    LINK = auto()


class Mount(NamedTuple):
    """What is at `path` inside. `source` is a path outside, or a link's target."""

    access: Access
    path: str
    source: str = ""


@attrs.define
class Plan:
    """The mounts are in order, the outer ones first."""

    folder: str
    env: dict[str, str] = attrs.field(repr=False)
    mounts: list[Mount] = attrs.Factory(list)
    own_folders: list[str] = attrs.Factory(list)
    """The writable ones in our home, which must be made first."""
    folders: list[str] = attrs.Factory(list)
    """For the launcher to make, as are `links` and `servers`."""
    links: dict[str, str] = attrs.Factory(dict)
    servers: dict[str, Json] = attrs.field(factory=dict, repr=False)
    """For each JSON file, the `mcpServers` to put in it."""
    provider: list[str] = attrs.Factory(list)
    ports: list[int] = attrs.Factory(list)
    umask: int | None = None


def plan_for(box: Sandbox, files: Files) -> Plan:
    """Raises as `check_paths` does."""
    check_paths(box, files)
    needs, given = needs_of(box.agent), box.agent.environment(box.env)
    settings, servers = _settings(needs, given, files), _servers(needs, given, files)
    texts = [*_texts_of_settings(settings, needs, given, files), *_texts(servers)]
    own = _own_variables(box, needs, given, texts)

    plan = Plan(box.folder, _matching(box.env, (*_ALWAYS_PASSED, *box.config.pass_env)))
    plan.env["PATH"] = search_path = given.get("PATH", "/usr/local/bin:/usr/bin:/bin")
    plan.umask = umask_of(given)
    plan.own_folders = [box.work, box.home, *box.shared]
    wanted = [*files.own_paths, *_toolchains(box, plan, files)]
    for path in (*box.config.read, *box.config.write):
        if _is_in(path := expanded(path, files), files.user_homes[0]):  # So that `~` finds it.
            plan.links[box.home + path.removeprefix(files.user_homes[0])] = path
    commands: list[Sequence[str]] = [[files.python], *box.commands]
    if box.is_for_agent:
        plan.env |= own
        _give_state(box, needs, plan, settings, servers)
        wanted += settings.values()
        commands += [box.agent.command, *([text] for key, text in texts if key == "command")]
        commands.append([*(text for key, text in texts if key == "args"), *own.values()])
        _give_login(box, needs, plan, files)
    plan.env["HOME"] = box.home
    for command in commands:
        wanted += _files_of(command, search_path, files)

    plan.mounts = _in_order(_mounts(box, plan, wanted, files))
    names, ports = hosts.places_of(_base_urls(box, needs, own, texts))
    plan.provider = [*needs.hosts, *names]
    plan.ports = sorted({*ports, *box.config.ports} - set(box.rules.own_ports))
    return plan


def check_paths(box: Sandbox, files: Files) -> None:
    """Raise SandboxUnavailable if `[sandbox]` would expose our home."""
    for key, paths in (("read", box.config.read), ("write", box.config.write)):
        for path in paths:
            real = files.real(expanded(path, files))
            if _is_in(box.our_home, real) or _is_in(real, box.our_home) or _is_in(real, "/proc"):
                raise SandboxUnavailable(
                    f"sandbox.{key} in config.toml has {path}, which would expose kandev-trio's "
                    f"home, {box.our_home}; name narrower paths"
                )


def lacks_login(box: Sandbox, files: Files) -> bool:
    """Whether we can tell that the agent would have neither a key nor a login."""
    needs, given = needs_of(box.agent), box.agent.environment(box.env)
    if not needs.keys or _has_key(given, needs) or files.exists(login_file(box.login, needs)):
        return False
    texts = _texts_of_settings(_settings(needs, given, files), needs, given, files)
    return not _has_key(dict(texts), needs)


# The agent's own.


def _persons_path(path: str, needs: Needs, env: Mapping[str, str], files: Files) -> str:
    """Where the person keeps what the agent would look for at `~/PATH`."""
    top, _, rest = path.partition("/")
    for variable, moves in needs.moved_by.items():
        if env.get(variable) and top in moves:
            return posixpath.normpath(posixpath.join(env[variable], moves[top], rest))
    return posixpath.join(files.user_homes[0], path)


def _settings(needs: Needs, env: Mapping[str, str], files: Files) -> dict[str, str]:
    """The person's settings: where the agent looks for each, and where it is."""
    found: dict[str, str] = {}
    for entry in needs.settings:
        path = entry.removesuffix("/*")
        outside = _persons_path(path, needs, env, files)
        if path != entry:
            names = (name for name in files.names_in(outside) if not name.startswith("."))
            found |= {f"{path}/{name}": f"{outside}/{name}" for name in names}
        elif files.exists(outside):
            found[path] = outside
    return found


def _servers(needs: Needs, env: Mapping[str, str], files: Files) -> Json:
    if not needs.servers_file:
        return None
    content = files.settings_in(_persons_path(needs.servers_file, needs, env, files))
    return content.get("mcpServers") if isinstance(content, dict) else None


def _texts_of_settings(
    settings: Mapping[str, str], needs: Needs, env: Mapping[str, str], files: Files
) -> Iterator[tuple[str, str]]:
    """Read the person's files of settings. Some agents also take settings in a variable."""
    for file in settings.values():
        yield from _texts(files.settings_in(file))
    for text in _matching(env, needs.variables).values():
        with suppress(ValueError, RecursionError):
            yield from _texts(json.loads(text))


def _texts(item: Json, key: str = "") -> Iterator[tuple[str, str]]:
    """Every text in some settings, at any depth, with the key that it stands under."""
    if isinstance(item, str):
        yield key, item
    elif isinstance(item, list):
        for each in item:
            yield from _texts(each, key)
    elif isinstance(item, dict):
        for name, each in item.items():
            yield from _texts(each, name)


def _own_variables(
    box: Sandbox, needs: Needs, given: Mapping[str, str], texts: Iterable[tuple[str, str]]
) -> dict[str, str]:
    """The variables that the agent is known to read, that its settings name, or its table sets."""
    names = {*needs.variables, *box.agent.env}
    for key, text in texts:
        if key in _KEYS_OF_VARIABLES and text.isidentifier():
            names.add(text)
        elif key not in _KEYS_OF_RULES:
            names.update(_REFERENCE.findall(text))
    own = _matching(given, names)
    return {name: text for name, text in own.items() if name not in needs.moved_by}


def _base_urls(
    box: Sandbox, needs: Needs, own: Mapping[str, str], texts: Iterable[tuple[str, str]]
) -> Iterator[str]:
    """The URLs of the agent's provider, but not those that MCP servers or a project read."""
    urls = [(key, text) for key, text in (*own.items(), *texts) if _BASE_URL.fullmatch(key)]
    read_by_agent = _matching(dict(urls), (*needs.variables, *box.agent.env))
    for key, text in urls:
        if key in read_by_agent or not key.isupper():
            reference = _REFERENCE.match(text)
            yield own.get(reference[1], "") if reference else text


def _has_key(found: Mapping[str, str], needs: Needs) -> bool:
    return any(_matching(found, needs.keys).values())


def _matching(env: Mapping[str, str], patterns: Iterable[str]) -> dict[str, str]:
    return {name: env[name] for pattern in patterns for name in env if fnmatchcase(name, pattern)}


def _give_state(
    box: Sandbox, needs: Needs, plan: Plan, settings: Mapping[str, str], servers: Json
) -> None:
    plan.own_folders.append(box.agent_state)
    plan.folders += [f"{box.agent_state}/{path}" for path in needs.state if path.endswith("/")]
    for path in (each.rstrip("/") for each in needs.state):
        plan.links[f"{box.home}/{path}"] = f"{box.agent_state}/{path}"
    plan.links |= {f"{box.home}/{path}": outside for path, outside in settings.items()}
    if needs.servers_file:
        plan.servers[f"{box.agent_state}/{needs.servers_file}"] = servers or {}


def _give_login(box: Sandbox, needs: Needs, plan: Plan, files: Files) -> None:
    """With no login there is no folder for one either, so that no key is stored there for all."""
    if needs.login_file and files.exists(login_file(box.login, needs)):
        plan.own_folders.append(box.login)
        if needs.login_variable:
            plan.env[needs.login_variable] = box.login
        else:
            plan.links[f"{box.home}/{needs.login_file}"] = login_file(box.login, needs)
    elif _has_key(plan.env, needs):
        plan.env = {**needs.with_key, **plan.env}


def login_file(folder: str, needs: Needs) -> str:
    return f"{folder}/{posixpath.basename(needs.login_file or '')}"


# Programs.


def _toolchains(box: Sandbox, plan: Plan, files: Files) -> Iterator[str]:
    """Yield the person's toolchains. Tools look for them in `HOME`, so `plan` gets links there."""
    for variable, default, parts in _TOOLCHAINS:
        root = box.env.get(variable) or f"{files.user_homes[0]}/{default}"
        for part in parts:
            if files.exists(path := posixpath.normpath(f"{root}/{part}")):
                yield path
                if variable == "PYENV_ROOT":
                    plan.env[variable] = path
                elif variable == "RUSTUP_HOME":
                    plan.links[f"{box.home}/{default}/{part}"] = path
                elif variable == "UV_PYTHON_INSTALL_DIR":  # One by one: uv may add its own.
                    names = (name for name in files.names_in(path) if not name.startswith("."))
                    plan.links |= {f"{box.home}/{default}/{it}": f"{path}/{it}" for it in names}
    yield from _matching(box.env, _PATH_VARIABLES).values()
    for folder in plan.env["PATH"].split(":"):
        if folder.startswith("/"):
            yield from _installation(posixpath.normpath(folder), files)


def _installation(folder: str, files: Files) -> Iterator[str]:
    """A folder of programs, and what those need. Not its parent, which may hold credentials."""
    yield folder
    parent, name = posixpath.split(folder)
    if files.exists(f"{parent}/conda-meta"):
        yield parent
    elif files.exists(f"{parent}/pyvenv.cfg"):
        yield parent
        base = posixpath.dirname(files.real(f"{folder}/python"))
        yield from (base, *(posixpath.join(posixpath.dirname(base), it) for it in _BESIDE_BIN))
    elif name == "bin":
        yield from (posixpath.join(parent, each) for each in _BESIDE_BIN)


def _files_of(command: Sequence[str], search_path: str, files: Files) -> Iterator[str]:
    """The files that a command names, and the packages that they are part of."""
    bare = [word for word in command[:1] if "/" not in word]
    found = [f"{folder}/{word}" for word in bare for folder in search_path.split(":")]
    named = [word for word in (*found, *command) if word.startswith("/") and files.is_file(word)]
    for file in (*named, *map(files.real, named)):
        yield file
        packages, is_packaged, _ = file.partition("/node_modules/")
        if is_packaged:
            yield f"{packages}/node_modules"
        elif posixpath.basename(folder := posixpath.dirname(file)) == "bin":
            yield from _installation(folder, files)


# Mounts.


def _is_in(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def expanded(path: str, files: Files) -> str:
    return posixpath.normpath(files.user_homes[0] + path[1:] if path.startswith("~") else path)


def _mounts(box: Sandbox, plan: Plan, wanted: Iterable[str], files: Files) -> Iterator[Mount]:
    """Yield every mount. Of two at one path, the later counts."""
    private = {files.real(path) for path in (*files.user_homes, *box.checkout, box.our_home)}
    read = [expanded(path, files) for path in box.config.read]
    write = [expanded(path, files) for path in box.config.write]
    writable = {*plan.own_folders, *map(files.real, write)}

    def is_harmless(path: str) -> bool:
        """Judge a path that nobody has asked for: `~` on the `PATH` must not bring all of it."""
        real = files.real(path)
        holds_more = any(_is_in(each, real) for each in (*private, *_HAVE_SOCKETS))
        is_ours = _is_in(real, box.our_home) or _is_in(real, "/proc") or _is_in(real, "/dev")
        parent, name = posixpath.split(real)
        return not (holds_more or is_ours or (name in _BESIDE_BIN and parent in private))

    def visible(paths: Iterable[str], access: Access) -> Iterator[Mount]:
        for path in map(posixpath.normpath, paths):
            real = files.real(path)
            # The agent could make such a path a link to anything, which bubblewrap would follow.
            is_agents = any(real.startswith(f"{each}/") for each in writable)
            if files.exists(path) and not is_agents:
                yield Mount(Access.LINK, path, real)
                yield Mount(access, real, real)

    named = {posixpath.normpath(path) for path in wanted if path.startswith("/")}
    yield from visible((*_SYSTEM, *filter(is_harmless, sorted(named))), Access.READ)
    envs = (box.env, box.agent.env)  # These may put the person's own logins under /opt.
    moved = (env.get(it, "") for env in envs for needs in NEEDS.values() for it in needs.moved_by)
    hidden = private | {files.real(path) for path in moved if path.startswith("/")}
    for path in filter(files.exists, hidden - {"/", "/tmp", *_NEEDED_TO_RUN}):
        yield Mount(Access.HIDE, path)
    for path in files.only_for_root():
        is_file = files.is_file(path)
        yield Mount(Access.READ, path, "/dev/null") if is_file else Mount(Access.HIDE, path)
    yield Mount(Access.READ, files.real("/etc/passwd"), box.passwd)
    yield from visible((*read, *box.readable), Access.READ)
    yield from visible(write, Access.WRITE)
    yield from (Mount(Access.WRITE, folder, folder) for folder in plan.own_folders)


def _in_order(mounts: Iterable[Mount]) -> list[Mount]:
    """Sort them from the root down, and leave out those that add nothing to the one around them."""
    kept: dict[str, Mount] = {}
    for path, mount in sorted({mount.path: mount for mount in mounts}.items()):
        parents = (kept.get(str(parent)) for parent in PurePosixPath(path).parents)
        around = next((each.access for each in parents if each), Access.HIDE)
        is_plain_read = mount.access is Access.READ and mount.source == path
        adds_nothing = around is not Access.HIDE and (is_plain_read or mount.access is Access.LINK)
        if not (adds_nothing or around is Access.LINK):
            kept[path] = mount
    return list(kept.values())
