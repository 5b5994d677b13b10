"""What a rule lets through, and what it stops."""

import pytest

from kandev_trio.permissions import policy
from kandev_trio.protocol import link
from kandev_trio.protocol import payloads as p
from kandev_trio.protocol.config import Config, parse_config
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.rules import check_allow_rules
from kandev_trio.protocol.settings import Policy
from kandev_trio.protocol.values import evolve
from kandev_trio.session import transitions
from tests.session import machine as m
from tests.session.test_transitions import answers, at


def asking(payload, paths=(), **facts):
    request = evolve(m.request(), payload=payload, paths=paths)
    return link.Asked(request=request, user_home="/users/me", **facts)


def shell(command):
    return asking(p.ShellPayload(command=command), runs_command=True)


def edit(*paths, named=None):
    real = tuple(path if path.startswith("/") else f"/project/{path}" for path in paths)
    return asking(p.EditPayload(), named or paths, real_paths=real)


def read(path, payload=p.ReadPayload):
    return asking(payload(), (path,), reads_only=(path,), real_paths=(path,))


def fetch(url):
    return asking(p.FetchPayload(url=url))


def verdict(asked, permissions=Policy.ASK, **rules):
    session = m.record_with(permissions=permissions, **rules)
    answer = policy.judge(asked, session, Config(), m.HOME)
    return answer and answer.option_id.removesuffix("_once")


ALLOWED = ("shell(git status)", "Bash(npm test:*)", "shell(git commit *)", "shell(head -?)")


@pytest.mark.parametrize(
    "line",
    [
        "git status",
        "  'git'   st\\atus # why",
        "npm test",
        "npm test -- src/*.js 2>&1",
        "git commit -m 'a; rm -rf ~' && git status",
        'git commit \\\n  -m "two\nlines"',
        "/bin/bash -lc 'git status | npm test'",
        "cd /project && (git status; npm test)",
    ],
)
def test_a_line_is_allowed_if_each_of_its_commands_is(line):
    assert verdict(shell(line), allow=ALLOWED) == "allow"


@pytest.mark.parametrize(
    "line",
    [
        *(f"git status{between}rm -rf ~" for between in ("; ", "\n", " & ", " | ", "||", "\n\\")),
        *(f"git commit {word}" for word in ("$(rm)", "`rm`", '"$(rm)"', "<(rm)", "$X", "$'a'")),
        *(f"git status {redirect}" for redirect in ("> a", ">>a", "< a", ">&a", "2>&1 --more")),
        *("git status --short", "git statusx", "'git status'", "npm testing", "git stat*"),
        *("A=1 git status", "env git status", "./git status", "./bash -c 'git status'", "head -1"),
        *("git status\\\nrm", "git status '", "", "# git status", "cd /else && git status"),
        *("git() { rm; }; git status", "bash -c 'git status' more", "bash -c 'git status; rm'"),
    ],
)
def test_no_other_spelling_is(line):
    assert verdict(shell(line), allow=ALLOWED) is None


@pytest.mark.parametrize(
    "line",
    [
        *("printf -v PATH .; ls", "printf -vPATH .", "printf -? PATH .", "read PATH", "let A=1"),
        *("test -v 'a[$(rm)]'", "test ! -v 'a[$(rm)]'", "'export' PATH=.", "wait -np PATH"),
    ],
)
def test_a_builtin_cannot_assign_or_substitute_in_the_shells_place(line):
    assert verdict(shell(line), allow=["shell"]) is None
    assert verdict(shell("test -f a && printf '%s' -v *.py"), allow=["shell"]) == "allow"


@pytest.mark.parametrize(
    "line",
    [
        *("rm", "ls && /bin/rm -rf a", "r\\m a", "'r'm a", "echo $(rm a)", "echo `rm a`"),
        *("sh -c 'rm a'", "env A=1 rm a", "sudo -u me rm a", "timeout 5 nice rm a", "eval rm a"),
        *("sudo sh -ec 'env rm a'", "ls | xargs -0 rm", "find . -exec rm {} +", "env -S 'rm a'"),
        *("if true; then rm a; fi", "A=$(rm a) ls", "cat <(rm a)", "git push origin", "! rm a"),
        *("eval -- rm a", "timeout .5 rm a", "bash -o pipefail -c 'rm a'"),
    ],
)
def test_a_line_is_denied_if_any_command_in_it_is(line):
    rules = {"allow": ["shell"], "deny": ["shell(rm *)", "shell(git push *)"]}
    assert verdict(shell(line), **rules) == "reject"


@pytest.mark.parametrize(
    "asked",
    [
        *map(shell, ("$CMD a", "r? a", "git $VERB", "echo rm | sh", "ls '", "", "sudo $CMD")),
        *map(shell, ("git >/dev/null push", "ls\n\\rm a", "cat <<E\n`rm a`\nE", "git pu{sh,}")),
        *map(shell, ("bash -euo pipefail <<'E'\nrm a\nE", "echo rm | bash -es a")),
        asking(p.ShellPayload(command="ls", truncated=True)),
        asking(p.GenericPayload(input={"script": "rm"}), runs_command=True),
        asking(p.EditPayload()),
        asking(p.EditPayload(), ("loop",)),
        fetch("https://good.org\\@bad.org/"),
    ],
)
def test_what_cannot_be_read_is_allowed_by_no_rule_and_beside_a_denial_by_no_policy(asked):
    deny = ["shell(rm *)", "shell(git push *)", "edit(.env)", "fetch(bad.org)"]
    assert verdict(asked, allow=["shell", "edit", "fetch", "generic"], deny=deny) is None
    assert verdict(asked, Policy.ALLOW, deny=deny) == "reject"
    assert verdict(asked, Policy.ALLOW, deny=["subagent"]) == "allow"


@pytest.mark.parametrize(
    "line",
    [
        *("echo rm $HOME > a", "git log $X", "env A=1 make $X", "sh build.sh", "grep -r rm *.py"),
        "git commit -m \"$(cat <<'E'\nUse `rm`\nE\n)\"",
        'for f in *.py; do wc -l "$f"; done',
    ],
)
def test_a_deny_rule_leaves_other_lines_to_the_policy(line):
    assert verdict(shell(line), Policy.ALLOW, deny=["shell(rm *)", "shell(git push *)"]) == "allow"


@pytest.mark.parametrize(
    ("asked", "rule", "allowed"),
    [
        (edit("src/a/b.py"), "edit(src/**)", True),
        (edit("src/a.py"), "Edit(./src/**)", True),
        (edit("src/a.py", "setup.py"), "edit(src/**)", False),
        (edit("lib/src/a.py"), "edit(src/**)", False),
        (edit("setup.py"), "edit(*/*)", False),
        (read("/project/src", p.SearchPayload), "search(src/**)", True),
        (edit("/etc/passwd", named=("src/link",)), "edit(**)", False),
        (edit("src/.git/config"), "edit", False),
        (read("/project/a"), "read", True),
        (read("/projects/a"), "Read(**)", False),
        (read("/project/a"), "edit", False),
        (fetch("https://Docs.Python.org:443/3"), "fetch(*.python.org)", True),
        (fetch("https://python.org.bad.org/"), "WebFetch(domain:python.org)", False),
        (fetch("https://docs.python.org@bad.org/"), "fetch(*.python.org)", False),
    ],
)
def test_every_path_must_be_allowed_and_within_the_folder(asked, rule, allowed):
    assert verdict(asked, allow=[rule]) == ("allow" if allowed else None)


def test_no_rule_allows_our_home_outside_the_sessions_own_worktree():
    token, own = read(f"{m.HOME}/daemon.json"), f"{m.HOME}/worktrees/a"
    assert verdict(token, allow=["read"], cwd="/users/me") is None
    assert verdict(read(f"{own}/x"), allow=["read"], cwd=f"{m.HOME}/worktrees") is None
    assert verdict(read(f"{own}/x"), allow=["read"], cwd=own) == "allow"


@pytest.mark.parametrize(
    ("asked", "rule", "denied"),
    [
        (edit("a.py", "deep/.env"), "edit(.env)", True),
        (edit("/elsewhere/.env"), "edit(.env)", True),
        (edit("a\nb/.env"), "edit(.env)", True),
        (edit("/elsewhere/src/a"), "edit(src/**)", False),
        (edit("secret/a", named=("link",)), "edit(secret/**)", True),
        (edit("/target", named=("secret/link",)), "edit(secret/**)", True),
        (read("/users/me/.ssh/id"), "read(~/.ssh/**)", True),
        (read("/etc/passwd"), "read(//etc/**)", True),
        (read("/project/etc/passwd"), "read(//etc/**)", False),
        (read("/project/secret", p.SearchPayload), "read(secret/**)", True),
        (fetch("http://BAD.org./a"), "fetch(bad.org)", True),
    ],
)
def test_one_denied_path_is_enough(asked, rule, denied):
    assert verdict(asked, Policy.ALLOW, deny=[rule]) == ("reject" if denied else "allow")


def test_a_deny_rule_outranks_an_allow_rule_which_outranks_the_policy():
    config = Config(allow=["shell(make *)"], deny=["shell(make clean)"])
    session = m.record_with(permissions=Policy.DENY)
    found = [policy.judge(shell(line), session, config, m.HOME) for line in ("make", "make clean")]
    assert [(each.option_id, each.by, each.rule) for each in found] == [
        ("allow_once", "rule", "shell(make *)"),
        ("reject_once", "rule", "shell(make clean)"),
    ]


@pytest.mark.parametrize(
    "rule",
    [
        *("", "shell(", "shell()", "run(make)", "shell(a; b)", "shell(a > b)", "shell(a $X)"),
        *("shell(a ')", "shell(a &)", "edit(../a)", "edit(!a)", "edit(~/a)", "read(//etc)"),
        *("fetch(https://a.org/b)", "subagent(a)", "question"),
    ],
)
def test_a_rule_that_cannot_work_is_refused_by_name(rule):
    with pytest.raises(InvalidRequest) as refusal:
        check_allow_rules([rule])
    assert repr(rule) in str(refusal.value)


@pytest.mark.parametrize(
    ("script", "answer"), [("deploy x", "reject"), ("deploy:prod", "reject"), ("deployed", "allow")]
)
def test_a_denial_takes_a_colon_and_a_star_in_both_senses(script, answer):
    deny = ["Bash(npm run deploy:*)"]
    assert verdict(shell(f"npm run {script}"), Policy.ALLOW, deny=deny) == answer


def test_a_denial_on_suspicion_says_so():
    session = m.record_with(permissions=Policy.ALLOW, deny=["shell(rm *)"])
    sure, unsure = (policy.judge(shell(x), session, Config(), m.HOME) for x in ("rm a", "$RM a"))
    assert sure.notice is None
    assert unsure.notice.code == "request_unreadable"


def test_a_bad_rule_in_the_settings_is_named():
    with pytest.raises(InvalidRequest, match=r"config.toml: deny: 'rm \*' is not a valid rule"):
        parse_config('deny = ["rm *"]', "config.toml")


@pytest.mark.parametrize(
    ("asked", "rule"),
    [
        (shell("bash -lc 'make  test'"), "shell(make test)"),
        (edit("src/a.py"), "edit(/src/a.py)"),
        (fetch("https://python.org/a"), "fetch(python.org)"),
        *((shell(line), None) for line in ("make; ls", "echo '*'", "ls *.py", "ls > a")),
        (edit("/etc/passwd"), None),
    ],
)
def test_the_suggested_rule_allows_the_request_and_no_more(asked, rule):
    assert policy.suggest_rule(asked, m.RECORD, m.HOME) == rule


def test_a_kept_rule_answers_those_that_wait_and_a_bad_one_changes_nothing():
    session = at("started")
    first = shell("make")
    session.report(first, evolve(first, request=evolve(first.request, permission_id="p_2")))
    with pytest.raises(InvalidRequest, match="not a valid rule"):
        session.apply(transitions.respond, "p_1", "allow_once", rule="make")
    rule = session.info.pending_permissions[0].suggested_rule
    session.apply(transitions.respond, "p_1", "allow_once", rule=rule)
    assert answers(session) == [("allow_once", "user"), ("allow_once", "rule")]
    assert session.info.allow == ("shell(make)",)
