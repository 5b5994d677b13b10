"""What a rule lets through, and what it stops."""

import posixpath
from unittest.mock import Mock

import pytest

from kandev_trio.permissions import policy
from kandev_trio.permissions.commands import read_script
from kandev_trio.protocol import link
from kandev_trio.protocol import payloads as p
from kandev_trio.protocol.config import Config, parse_config
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.rules import check_allow_rules, check_deny_rules, sift_allow_rules
from kandev_trio.protocol.settings import Policy, SettingChanges, Settings
from kandev_trio.protocol.values import evolve
from kandev_trio.session import transitions
from tests.session import machine as m
from tests.session.test_transitions import answers, at


def asking(payload, paths=(), **facts):
    request = evolve(m.request(), payload=payload, paths=paths)
    return link.Asked(request=request, user_home="/users/me", **facts)


def shell(command):
    """As agentctl completes it, where no folder is a link."""
    script = read_script(command, ("/project",))
    sure = [
        evolve(each, leads_to=each.leads_to and tuple(map(posixpath.normpath, each.leads_to)))
        for each in script.sure
    ]
    script = evolve(script, sure=sure)
    return asking(p.ShellPayload(command=command), runs_command=True, script=script)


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
ALLOWED += ("shell(PYTHONPATH=. pytest *)", "shell(timeout 9 make)", "shell(sh)")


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
        'git commit -m "$(cat <<\'EOF\'\nDon\'t `rm` $(rm) "a"\n\n1) More\nEOF\n)"',
        'git commit -F - <<-"E" && git status\n\t$(rm)\n\tE',
        *("git status >/dev/null 2>&1", "git status 2> /dev/null", "(git status) &>/dev/null"),
        *('npm test $? "status=$?"', "timeout 1.5m npm test", "timeout 9 make"),
        *("cd src && npm test", "cd a && npm test && cd ../b && npm test", "(cd a; npm test)"),
        *("timeout 5 bash -c 'cd a && git status'", "PYTHONPATH='.' timeout 60 pytest -q"),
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
        *("git commit <<E\n$(rm)\nE", "git commit <<'E' >a\nE", "git commit <<'E'\nE\nrm"),
        *("git commit $(cat <<'E'\na\nE\n)", "git commit \"$(cat <<'E'\nE\nrm\n)\""),
        *("git commit \"$(cat <<'E'\nE)$(rm)\nE\n)\"", "git commit \"$(cat a <<'E'\nE\n)\""),
        *("sh <<'E'\nrm\nE", "bash -c sh <<'E'\nrm\nE", "git status $?", "npm test $?$X"),
        *("git status >/dev/null2", "npm test &>/dev/null rm", "npm test {a}>/dev/null"),
        *(f"cd {to} && npm test" for to in ("..", "", "-", "~", "a/../..", ".git", ".claude", "*")),
        *(f"{first} cd .. && npm test" for first in ("cd a;", "(cd a) &&", "! cd a &&", "cd a ||")),
        *("cd a &>/dev/null && cd .. && npm test", 'npm test "$?[path[\\$(rm)]]"'),
        *("CDPATH=/ cd etc && npm test", "cd a && bash -c 'cd ../.. && npm test'"),
        *("timeout 5 rm", "timeout -s 1 npm test", "timeout 5 PYTHONPATH=. pytest", "make"),
        *("pytest", "PYTHONPATH=/ pytest", "A=1 PYTHONPATH=. pytest", "'PYTHONPATH=.' pytest"),
    ],
)
def test_no_other_spelling_is(line):
    assert verdict(shell(line), allow=ALLOWED) is None


@pytest.mark.parametrize(
    "line",
    [
        *("printf -v PATH .; ls", "printf -vPATH .", "printf -? PATH .", "read PATH", "let A=1"),
        *("test -v 'a[$(rm)]'", "test ! -v 'a[$(rm)]'", "'export' PATH=.", "wait -np PATH"),
        *("printf %d 'path[$(rm)]'", "printf -- %n PATH", "test -t PATH=1", "exit 'path[$(rm)]'"),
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
        *("noglob rm a", "repeat 2 rm a", "timeout inf rm a", "env -iS'rm a'", "sh -c -- '-x; rm'"),
        *("eval -- rm a", "timeout .5 rm a", "bash -o pipefail -c 'rm a'"),
        *("git >/dev/null push", "ls\n\\rm a", "cat <<E\n`rm a`\nE", "echo ${a:-$(rm a)}"),
        *("git -C a push", "git -c a=b --no-pager push", 'sudo git --git-dir "$D" push'),
        *("bash -euo pipefail <<'E'\nrm a\nE", "cat <<E | sudo sh\nrm a\nE", "sh <<<'rm a'"),
        *("case a in (a|b) rm a;; esac", "f() { rm a; }", "a=(b $(rm a))", "[[ a && $(rm a) ]]"),
    ],
)
def test_a_line_is_denied_if_any_command_in_it_is(line):
    rules = {"allow": ["shell"], "deny": ["shell(rm *)", "shell(git push *)"]}
    assert verdict(shell(line), **rules) == "reject"


@pytest.mark.parametrize(
    "asked",
    [
        *map(shell, ("$CMD a", "r? a", "git $VERB", "echo rm | sh", "ls '", "", "sudo $CMD")),
        *map(shell, ("git pu{sh,}", "git -C $D status", "git -c alias.p=push p", "sh <<E\n$A\nE")),
        *map(
            shell,
            (
                "bash <<'E' <a\nls\nE",
                "echo rm | bash -es a",
                "bash //dev/stdin <<'E'\nrm\nE",
                ". ../../dev/stdin <<'E'\nrm\nE",
                "ls;" * 1001,
                "ls" + " a" * 10_000,
                "$(" * 5000,
            ),
        ),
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
        *("python3 - <<'EOF'\nprint('rm')\nEOF", "bash <<'E'\nls\nE", "cat >a <<E\n$(date) rm\nE"),
        *('git -C "$PWD" status', "git -C push log", "[ -f a ] && echo $((1 << 2)) ${#a[@]}"),
        *(
            "if [[ $a =~ ^(b|c)$ ]]; then ls; fi",
            "for ((i=0; i<3; i++)); do ls; done",
            "ls;" * 1000,
        ),
        *("while read -r a; do echo $'\\t'; done < <(ls)", "case $a in rm) ls;; *) ;; esac"),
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
        (edit(".claude/settings.json"), "edit(**)", False),
        (edit("lib/.Codex/rules/a"), "edit", False),
        (edit("opencode.json"), "edit(*.json)", False),
        (edit("shared.json", named=(".mcp.json",)), "edit(**)", False),
        (edit(".claude/.mcp.json"), "edit(.claude/**)", False),
        (edit(".claude/settings.json"), "edit(.claude/**)", True),
        (edit("opencode.jsonc"), "edit(/opencode.jsonc)", True),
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
    assert verdict(read("/users/me/.Kandev-Trio/a"), allow=["read"], cwd="/users/me") is None
    assert verdict(read(f"{own}/x"), allow=["read"], cwd=f"{m.HOME}/worktrees") is None
    assert verdict(read(f"{own}/x"), allow=["read"], cwd=own) == "allow"


@pytest.mark.parametrize(
    ("asked", "rule", "denied"),
    [
        (edit("a.py", "deep/.env"), "edit(.env)", True),
        (edit("/elsewhere/.env"), "edit(.env)", True),
        (edit(".ENV"), "edit(.env)", True),
        (edit("/Project/secret/a"), "edit(Secret/**)", True),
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
        *("fetch(https://a.org/b)", "subagent(a)", "question", "shel(ls)", "shell(A=* make)"),
    ],
)
def test_a_rule_that_cannot_work_is_refused_by_name(rule):
    with pytest.raises(InvalidRequest) as refusal:
        check_allow_rules([rule])
    assert repr(rule) in str(refusal.value)


PASTED = ("Bash(cd a && make)", "Bash(export:*)", "mcp__a-b__c", "Read(~/.profile)", "WebSearch")


def test_pasted_allow_rules_that_cannot_apply_are_skipped_and_all_named():
    given = ("Bash(ls:*)", *PASTED)
    check_allow_rules(given)
    assert Settings().changed_by(SettingChanges(allow=given)).allow == ("Bash(ls:*)",)
    assert all(repr(rule) in sift_allow_rules(given).warning for rule in PASTED)
    assert policy.judge(shell("ls"), m.RECORD, Config(allow=given), m.HOME).rule == "Bash(ls:*)"


def test_deny_rules_that_cannot_apply_are_refused_all_at_once():
    with pytest.raises(InvalidRequest) as refusal:
        check_deny_rules(PASTED)
    assert [rule in str(refusal.value) for rule in PASTED] == [True, False, True, False, True]


@pytest.mark.parametrize("check", [check_allow_rules, check_deny_rules])
def test_two_rules_written_as_one_are_refused(check):
    for rule in ("edit(.env), edit(secrets/**)", "Bash(a) Bash(b)", "Read, Edit", "Edit(a),Read"):
        with pytest.raises(InvalidRequest, match="several rules"):
            check([rule])
    check(["edit(app/(auth)/(a) b(c)/**)", "shell(python -c 'f()), g(1)')"])


def test_rules_that_an_earlier_release_stored_still_load():
    stored = ["edit(.env), edit(secrets/**)", "shell(read *)", "shell((ls))", "edit(.git/**)"]
    assert verdict(shell("make"), allow=[*stored, "shell(make)"], deny=stored) == "allow"


@pytest.mark.parametrize(
    ("line", "answer"),
    [("B=2 A=1 make", "reject"), ("export A=1; make", "reject"), ("A=2 make", "allow")],
)
def test_a_denial_may_name_an_assignment(line, answer):
    assert verdict(shell(line), Policy.ALLOW, deny=["shell(A=1 make *)"]) == answer


@pytest.mark.parametrize(
    ("script", "answer"), [("deploy x", "reject"), ("deploy:prod", "reject"), ("deployed", "allow")]
)
def test_a_denial_takes_a_colon_and_a_star_in_both_senses(script, answer):
    deny = ["Bash(npm run deploy:*)"]
    assert verdict(shell(f"npm run {script}"), Policy.ALLOW, deny=deny) == answer


@pytest.mark.parametrize(
    ("text", "after", "answer"),
    [
        ("fix(cli): don't `a` (as `b` does) (#1)\n\n1) More", "&& git status", "allow"),
        *((text, "", None) for text in ("1) `rm`", "1) (`rm`)", 'a)"; rm; "(', "'(' ) $(rm)")),
        ("(", "')$(rm)'", None),
        ("\\\nE\\\n\nrm", "", None),
    ],
)
def test_on_a_mac_a_here_document_may_not_move_the_end_of_its_substitution(
    text, after, answer, monkeypatch
):
    monkeypatch.setattr("kandev_trio.protocol.shell.HAS_OLD_BASH", True)
    line = f"git commit -m \"$(cat <<'E'\n{text}\nE\n)\" {after}"
    assert verdict(shell(line), allow=ALLOWED) == answer


def test_a_path_is_not_read_again_for_each_rule_and_each_other_path(monkeypatch):
    asked = edit(*(f"src/{n}.py" for n in range(30)))
    deny = [f"edit(secret{n}/**)" for n in range(30)]
    monkeypatch.setattr("kandev_trio.permissions.matching.posixpath", spy := Mock(wraps=posixpath))
    assert verdict(asked, allow=["edit(src/**)"], deny=deny) == "allow"
    assert 30 <= spy.normpath.call_count <= 60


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
        (shell("cd a && A='b c' timeout 5 make"), "shell(A='b c' make)"),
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
