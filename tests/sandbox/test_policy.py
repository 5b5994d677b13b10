"""The policy, on files that exist only here."""

import posixpath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kandev_trio.agents.needs import NEEDS
from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.config import SandboxConfig, parse_config
from kandev_trio.protocol.errors import InvalidRequest, SandboxUnavailable
from kandev_trio.protocol.sandbox import HostRules, Sandbox, login_folder
from kandev_trio.sandbox import policy
from kandev_trio.sandbox.confine import advice_for
from kandev_trio.sandbox.policy import Access, plan_for
from kandev_trio.sandbox.survey import HostFiles

OURS = "/home/u/.local/share/kandev-trio"
CLAUDE = Agent(name="claude", command=("claude-agent-acp",))
CODEX = Agent(name="codex", command=("codex-acp",))
SECRETS = (
    *("/home/u/.ssh/id", "/home/u/.cargo/credentials.toml", "/home/u/.claude/.credentials.json"),
    *("/home/u/project/.env", f"{OURS}/daemon.json", f"{OURS}/sandboxes/other/home/x"),
    *("/run/docker.sock", "/tmp/ssh-1/agent", "/home/u/.claude.json"),
    *("/home/u/lib/notes", "/home/u/project/lib/code"),
)


class Machine:
    user_homes = ("/home/u",)
    python = "/usr/bin/python3"
    own_paths = ()

    def __init__(self, *files, links=None, settings=None):
        self.links, self.settings = links or {}, settings or {}
        self.files = {self.python, "/etc/passwd", *SECRETS, *files, *self.settings}

    def real(self, path):
        for link, target in self.links.items():
            if f"{path}/".startswith(f"{link}/"):
                return self.real(target + path.removeprefix(link))
        return posixpath.normpath(path)

    def exists(self, path):
        return any(f"{file}/".startswith(self.real(path).rstrip("/") + "/") for file in self.files)

    def is_file(self, path):
        return self.real(path) in self.files

    def names_in(self, folder):
        below = (each.removeprefix(f"{folder}/") for each in self.files)
        return sorted({each.split("/")[0] for each in below} - {""})

    def settings_in(self, file):
        return self.settings.get(file)

    def only_for_root(self):
        return ()


def sandbox(env=None, **fields):
    usual = {"agent": CLAUDE, "is_for_agent": True, "checkout": ("/home/u/project",)}
    own = f"{OURS}/sandboxes/s"
    env = {"PATH": "/usr/bin"} | (env or {})
    return Sandbox(folder=own, work=f"{own}/work", our_home=OURS, env=env, **usual | fields)


def plan(machine, env=None, **fields):
    return plan_for(sandbox(env, **fields), machine)


def access(planned, path):
    """As the kernel would have it: the last mount above a path counts."""
    above = [it for it in planned.mounts if f"{path}/".startswith(it.path.rstrip("/") + "/")]
    if above and above[-1].access is Access.LINK:
        return access(planned, above[-1].source + path.removeprefix(above[-1].path))
    return above[-1].access if above else Access.HIDE


FOLDERS = ["/", "/home", "/home/u", "/home/u/.local", "/home/u/.local/share", "/home/u/project"]
FOLDERS += ["/home/u/.local/bin", "/home/u/.cargo/bin", "/home/u/bin", "/home/u/link", "/tmp"]
FOLDERS += ["/home/u/project/bin"]
FOLDERS += ["/run", OURS, f"{OURS}/sandboxes/other", ".", "", "/usr/../home/u", "/home/u/"]


@given(st.lists(st.sampled_from(FOLDERS)), st.sampled_from(FOLDERS), st.booleans())
def test_no_path_or_variable_brings_in_what_is_private(path, folder, is_for_agent):
    tools = (f"/home/u/{each}/tool" for each in ("bin", ".local/bin", ".cargo/bin"))
    machine = Machine(*tools, links={"/home/u/link": "/home/u"})
    env = {"PATH": ":".join(path), "PYENV_ROOT": folder, "VIRTUAL_ENV": folder}
    planned = plan(machine, env, is_for_agent=is_for_agent)
    assert [each for each in SECRETS if access(planned, each) is not Access.HIDE] == []
    written = [each.path for each in planned.mounts if each.access is Access.WRITE]
    assert all(each.startswith(f"{OURS}/sandboxes/s/") for each in written)
    assert not [it for it in planned.mounts for each in written if it.path.startswith(f"{each}/")]


@pytest.mark.parametrize(
    ("folder", "marker", "needed"),
    [
        (".pyenv/shims", "", ".pyenv/versions/3.12/bin/python"),
        (".cargo/bin", "", ".rustup/toolchains/stable/bin/rustc"),
        (".nvm/versions/node/v22/bin", "", ".nvm/versions/node/v22/lib/node_modules/npm/cli.js"),
        ("conda/envs/ml/bin", "conda/envs/ml/conda-meta/history", "conda/envs/ml/share/x"),
        (".local/bin", "", ".local/share/uv/tools/ruff/bin/ruff"),
        (".local/bin", "", ".local/share/pipx/venvs/black/bin/black"),
        ("project/.venv/bin", "project/.venv/pyvenv.cfg", "project/.venv/lib/site.py"),
    ],
)
def test_a_toolchain_in_the_persons_home_can_be_read(folder, marker, needed):
    machine = Machine(*(f"/home/u/{each}" for each in (f"{folder}/tool", marker or "x", needed)))
    planned = plan(machine, {"PATH": f"/home/u/{folder}"}, is_for_agent=False)
    assert access(planned, f"/home/u/{folder}/tool") is Access.READ
    assert access(planned, f"/home/u/{needed}") is Access.READ


def test_a_checkout_among_the_systems_files_is_hidden_all_the_same():
    planned = plan(Machine("/opt/app/.env", "/opt/tool"), checkout=("/opt/app",))
    assert access(planned, "/opt/app/.env") is Access.HIDE
    assert access(planned, "/opt/tool") is Access.READ


@pytest.mark.parametrize("variable", ["CLAUDE_CONFIG_DIR", "CODEX_HOME"])
def test_a_login_among_the_systems_files_is_hidden_too(variable):
    machine = Machine("/opt/agent/auth.json", "/opt/agent/settings.json")
    agents, checks = (plan(machine, {variable: "/opt/agent"}, is_for_agent=it) for it in (1, 0))
    assert access(agents, "/opt/agent/auth.json") is Access.HIDE
    assert access(checks, "/opt/agent/settings.json") is Access.HIDE
    is_own = variable == "CLAUDE_CONFIG_DIR"
    assert (access(agents, "/opt/agent/settings.json") is Access.READ) == is_own


def test_a_checkout_that_is_a_whole_folder_of_the_system_is_hidden():
    assert access(plan(Machine("/opt/.env"), checkout=("/opt",)), "/opt/.env") is Access.HIDE


def test_a_path_is_judged_as_it_is_mounted():
    machine = Machine("/srv/a/b/c/tool", links={"/run/link": "/srv/a/b"})
    planned = plan(machine, {"JAVA_HOME": "/run/link/.."}, commands=(("../../run/docker.sock",),))
    assert access(planned, "/run/docker.sock") is Access.HIDE


def test_each_servers_command_is_followed_to_its_files():
    servers = {name: {"command": name} for name in ("one", "two")}
    links = {f"/home/u/bin/{name}": f"/home/u/{name}/main" for name in servers}
    settings = {"/home/u/.claude.json": {"mcpServers": servers}}
    machine = Machine(*links.values(), links=links, settings=settings)
    planned = plan(machine, {"PATH": "/home/u/bin"})
    assert {access(planned, each) for each in links.values()} == {Access.READ}


@pytest.mark.parametrize("key", ["read", "write"])
@pytest.mark.parametrize("path", ["~", "/", "~/.local", f"{OURS}/logins", "~/link", "/proc/1/root"])
def test_a_configured_path_that_would_expose_our_home_is_refused(key, path):
    machine = Machine(links={"/home/u/link": "/home/u/.local/share"})
    with pytest.raises(SandboxUnavailable, match=f"sandbox.{key}"):
        plan(machine, config=SandboxConfig(**{key: (path,)}))


def test_no_link_that_the_agent_could_have_made_is_followed(tmp_path):
    user, work = tmp_path / "u", tmp_path / "ours/s/work"
    for folder in (user / "private", user / "cache", user / "tools", work):
        folder.mkdir(parents=True)
    for file in ("private/marker", "tools/tool"):
        (user / file).touch()
    links = {"cache/bin": "../private", "by-way-of": "cache/bin", "own": "tools", "loop": "loop"}
    for name, target in links.items():
        (user / name).symlink_to(target)
    (work / "server.js").symlink_to(user / "private/marker")
    box = Sandbox(
        folder=str(work.parent),
        work=str(work),
        our_home=str(tmp_path / "ours"),
        agent=CLAUDE,
        env={"HOME": str(user), "PATH": ":".join(f"{user}/{name}" for name in links)},
        config=SandboxConfig(write=("~/cache",)),
        commands=(("node", f"{work}/server.js"),),
    )
    planned = plan_for(box, HostFiles(box))
    assert access(planned, f"{user}/cache/x") is Access.WRITE
    assert access(planned, f"{user}/own/tool") is Access.READ
    assert access(planned, f"{user}/private/marker") is Access.HIDE


def test_settings_that_the_agent_can_write_steer_nothing(tmp_path):
    for folder in ("dotfiles", ".codex"):
        (tmp_path / folder).mkdir()
    (tmp_path / "marker").touch()
    said = f'env_key = "SECRET"\nbase_url = "http://localhost:5432"\nargs = ["{tmp_path}/marker"]'
    (tmp_path / "dotfiles/config.toml").write_text(said)
    (tmp_path / ".codex/config.toml").symlink_to("../dotfiles/config.toml")

    def gains(*write):
        paths = {"folder": f"{OURS}/s", "work": f"{OURS}/s/work", "our_home": OURS}
        env, config = {"HOME": str(tmp_path), "SECRET": "1"}, SandboxConfig(write=write)
        box = Sandbox(**paths, agent=CODEX, env=env, config=config, is_for_agent=True)
        planned = plan_for(box, HostFiles(box))
        return planned.env.get("SECRET"), planned.ports, access(planned, f"{tmp_path}/marker")

    assert gains() == ("1", [5432], Access.READ)
    for written in ("~/dotfiles", "~/.codex/config.toml"):
        assert gains(written) == (None, [], Access.HIDE)


def test_only_the_providers_base_url_opens_a_way_out():
    env = {"JIRA_BASE_URL": "https://jira.example", "WIKI": "${WIKI_BASE_URL}"}
    settings = {
        "/home/u/.claude.json": {"mcpServers": {"jira": {"env": env}}},
        "/home/u/.claude/settings.json": {
            "env": {
                "APP_BASE_URL": "http://localhost:3000",
                "ANTHROPIC_BASE_URL": "http://llm.test",
            }
        },
    }
    planned = plan(Machine(settings=settings), {"WIKI_BASE_URL": "https://wiki.example"})
    assert set(planned.provider) - set(NEEDS["claude"].hosts) == {"llm.test"}
    assert planned.ports == []


def test_a_base_url_may_be_in_a_variable_that_the_settings_name():
    settings = {"/home/u/.config/opencode/opencode.json": {"options": {"baseURL": "{env:LLM}"}}}
    agent = Agent(name="opencode", command=("opencode",))
    planned = plan(Machine(settings=settings), {"LLM": "https://llm.test"}, agent=agent)
    assert "llm.test" in planned.provider


def test_no_two_agents_of_a_session_share_their_state_or_login():
    names = ("a.b", "a_b", "a/b", "..")
    machine = Machine(*(f"{login_folder(OURS, name)}/auth.json" for name in names))
    plans = [plan(machine, agent=Agent(name=name, command=CODEX.command)) for name in names]
    for_all = plan(machine, is_for_agent=False).own_folders
    own = {posixpath.normpath(it) for each in plans for it in each.own_folders} - set(for_all)
    assert len(own) == 2 * len(names)


def test_only_the_agent_gets_its_keys_settings_and_login():
    said = {"model_providers": {"p": {"env_key": "P_KEY", "base_url": "https://llm.example/v1"}}}
    login = f"{OURS}/logins/codex/auth.json"
    machine = Machine(login, settings={"/home/u/.codex/config.toml": said})
    env = {"OPENAI_API_KEY": "1", "P_KEY": "2", "AWS_SECRET": "3", "CI": "4", "LC_ALL": "C"}
    agent = Agent(name="codex", command=CODEX.command, env={"OWN": "5"})
    fields = {"agent": agent, "config": SandboxConfig(pass_env=("CI",))}
    agents, checks = (plan(machine, env, is_for_agent=it, **fields) for it in (True, False))
    assert set(checks.env) == {"PATH", "HOME", "LC_ALL", "CI"}
    assert set(agents.env) - set(checks.env) == {"OPENAI_API_KEY", "P_KEY", "OWN"}
    paths = (login, "/home/u/.codex/config.toml", f"{OURS}/sandboxes/s/agents/codex/x")
    assert [access(agents, each) for each in paths] == [Access.WRITE, Access.READ, Access.WRITE]
    assert {access(checks, each) for each in paths} == {Access.HIDE}
    assert "llm.example" in agents.provider


def test_of_claudes_private_file_only_the_servers_come_in():
    servers = {"db": {"command": "node", "args": ["/home/u/db.js"], "env": {"T": "${DB_TOKEN}"}}}
    settings = {
        "/home/u/.claude.json": {"mcpServers": servers, "projects": {"private": {}}},
        "/home/u/.claude/settings.json": {"permissions": {"deny": ["Bash(echo ${SECRET})"]}},
    }
    planned = plan(Machine("/home/u/db.js", settings=settings), {"DB_TOKEN": "1", "SECRET": "2"})
    assert planned.servers == {f"{OURS}/sandboxes/s/agents/claude/.claude.json": servers}
    assert access(planned, "/home/u/db.js") is Access.READ
    assert {"DB_TOKEN", "SECRET"} & set(planned.env) == {"DB_TOKEN"}


def test_settings_are_found_where_the_person_has_moved_them():
    planned = plan(Machine("/home/u/work/settings.json"), {"CLAUDE_CONFIG_DIR": "/home/u/work"})
    assert "/home/u/work/settings.json" in planned.links.values()
    assert "CLAUDE_CONFIG_DIR" not in planned.env


@pytest.mark.parametrize(
    ("machine", "env", "lacks_login"),
    [
        (Machine(), {}, True),
        (Machine(), {"ANTHROPIC_API_KEY": ""}, True),
        (Machine(), {"CLAUDE_CODE_OAUTH_TOKEN": "t"}, False),
        (Machine(f"{OURS}/logins/claude/.credentials.json"), {}, False),
        (Machine(settings={"/home/u/.claude/settings.json": {"apiKeyHelper": "x"}}), {}, False),
    ],
)
def test_the_persons_own_login_does_not_count(machine, env, lacks_login):
    assert policy.lacks_login(sandbox(env), machine) is lacks_login


def test_a_provider_on_the_loopback_gets_its_port_but_the_daemon_never():
    fields = {"config": SandboxConfig(ports=(5432, 7000)), "rules": HostRules(own_ports=(7000,))}
    planned = plan(Machine(), {"ANTHROPIC_BASE_URL": "http://localhost:4000"}, **fields)
    assert planned.ports == [4000, 5432]
    assert "localhost" not in planned.provider


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('read = ["data"]', "sandbox paths must begin with /"),
        ('pass_env = ["CI=1"]', "names without values, not CI=$"),
        ("ports = [80]", "1024"),
        ("raed = []", "raed"),
    ],
)
def test_a_mistake_in_the_table_is_named(line, cause):
    with pytest.raises(InvalidRequest, match=cause):
        parse_config(f"[sandbox]\n{line}", "config.toml")


def test_the_fix_is_the_one_for_this_system():
    assert "apparmor_parser" in advice_for("no", is_restricted=True, is_container=False)
    assert "--security-opt" not in advice_for("no", is_restricted=True, is_container=False)
    assert "--security-opt" in advice_for("no", is_restricted=False, is_container=True)
