"""bash itself says what a line runs. Its PATH has nothing that writes, so it only tells us of them.

RULE_EXAMPLES=20000 makes a long run of it.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kandev_trio.protocol.settings import Policy
from tests.permissions.test_rules import shell, verdict

BASH = shutil.which("bash")
# A Mac's own is 3.2, which has no `command_not_found_handle` for the recorder.
IS_RECENT = BASH and subprocess.run([BASH, "-c", "((BASH_VERSINFO >= 4))"]).returncode == 0
pytestmark = pytest.mark.skipif(not IS_RECENT, reason="needs bash 4 or later")

# `timeout` is a function, so that the command behind it is recorded like any other.
RECORDER = """
command_not_found_handle() { local IFS=$'\\1'; printf '%s\\0' "$PWD$IFS$A$IFS$*" >> "$RECORD"; }
timeout() { shift; (command -- "$@"); }
"""
GLUE = [
    *(" ", " ", " ", "", "\t", "\n", "\r", ";", " ; ", "&", "&&", " || ", "|", "|&", "\\\n"),
    *("\\", "\\ ", "\n\\", "#", " #", "'", '"', "''", '""', "`", "\\`", "$(", "(", ")", "{ ", " }"),
    *("{", "}", ",", "$", "${x:-", "$'", '$"', "$((", "))", "((", "<(", ">(", "<<E\n", "\nE\n"),
    *(
        "<<'E'\n",
        "<<<",
        " 2>&1",
        ">&2",
        " >&-",
        ">f",
        "<f",
        " x=",
        "x=1 ",
        "!",
        "! ",
        "*",
        "[",
        "]",
    ),
    *("\u00a0", "=", "-", "time ", "eval ", "coproc ", "command ", "if ", "then ", "; fi", "[[ "),
    *(" ]]", "case ", " in ", "$x", "\\\\", "\\'", '\\"'),
]
GLUE += [
    *(">/dev/null", " 2>/dev/null ", " &>/dev/null ", "$?", ' "$?" ', "$$", "<<-E\n\t", "\nE)"),
    *("\nE\\\n", "\n\tE\n", '\nE\n)"', " \"$(cat <<'E'\n", ";;", " esac", "x=(", "[[ a =~ (", "$["),
]
WORDS = ["git status", "git status", "git", "status", "ok", "ok a", "bad", "bad a", "b", "ad"]
WORDS += ["cd a", "cd ..", "timeout 5 ok", "timeout 5", "A=1 py", "A=2", "py", "git -C a", "bash"]
WRAPPERS = [
    *("%s", "%s", "ok $(%s)", 'ok "$(%s)"', "ok `%s`", "(%s)", "{ %s; }", "ok <<E\n%s\nE"),
    *("ok <<'E'\n%s\nE", "ok \"$(cat <<'E'\n%s\nE\n)\"", "bash <<'E'\n%s\nE", "bash <<E\n%s\nE"),
    *("cat <<'E' | bash\n%s\nE", "cd a && %s", "timeout 5 %s", "%s >/dev/null", "git -c a=b %s"),
    *("case a in a) %s;; esac", "for x in a; do %s; done", 'ok "${x:-%s}"', "f() { %s; }; f"),
]
GLUES = st.one_of(
    st.sampled_from([" ", " && ", "; ", " | ", " || ", "\n"]),
    st.lists(st.sampled_from(GLUE), max_size=2).map("".join),
)
LINES = st.builds(
    lambda wrapper, first, pieces, last: wrapper % (first + "".join(map("".join, pieces)) + last),
    st.sampled_from(WRAPPERS),
    st.sampled_from(WORDS),
    st.lists(st.tuples(GLUES, st.sampled_from(WORDS)), max_size=3),
    st.one_of(st.just(""), st.sampled_from(GLUE)),
)
EXAMPLES = settings(max_examples=int(os.environ.get("RULE_EXAMPLES", "600")))
ALLOW = ["shell(git status)", "shell(ok *)", "shell(A=1 py *)"]
DENY = ["shell(bad *)", "shell(git status)"]


def open_recorder(root):
    """Return a function that gives a line's commands, and the files that it has written.

    Each command is whether it ran inside the folder, the value of A, and its words.
    """
    (root / "recorder").write_text(RECORDER)
    (root / "bin").mkdir()
    for program in ("bash", "cat"):
        (root / "bin" / program).symlink_to(shutil.which(program))
    top = root / "top"
    folder = top / "1/2/3/4/work"  # No line climbs out of `top`.

    def run(line):
        shutil.rmtree(top, ignore_errors=True)
        (folder / "a").mkdir(parents=True)
        (record := root / "record").write_text("")
        env = {"PATH": root / "bin", "HOME": top, "BASH_ENV": root / "recorder", "RECORD": record}
        # Its output is read to the end, so this waits for background jobs too.
        subprocess.run([BASH, "-c", line], cwd=folder, env=env, input=b"", capture_output=True)
        calls = [each.split("\1") for each in record.read_bytes().decode().split("\0")[:-1]]
        commands = [(Path(at).is_relative_to(folder), a, words) for at, a, *words in calls]
        return commands, [path for path in top.rglob("*") if path.is_file()]

    return run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return open_recorder(tmp_path_factory.mktemp("bash").resolve())


def test_the_recorder_sees_what_bash_runs(run):
    commands, files = run("timeout 5 git status; cd ..; A=1 ok `bash <<<'bad a'` > f")
    assert commands == [
        (True, "", ["git", "status"]),
        (False, "", ["bad", "a"]),
        (False, "1", ["ok"]),
    ]
    assert len(files) == 1


def check_allowed(run, line):
    commands, files = run(line)
    for is_inside, a, words in commands:
        assert is_inside
        assert (a, words[0]) in (("", "ok"), ("1", "py")) or (a, words) == ("", ["git", "status"])
    assert not files


def check_not_denied(run, line):
    for _, _, words in run(line)[0]:
        assert words[0] != "bad"
        assert not re.fullmatch(r"git(\0-[Cc]\0[^\0]*)*\0status", "\0".join(words))


@EXAMPLES
@given(line=LINES)
def test_an_allowed_line_runs_only_allowed_commands_in_the_folder_and_writes_no_file(run, line):
    if verdict(shell(line), allow=ALLOW):
        check_allowed(run, line)


@EXAMPLES
@given(line=LINES)
def test_a_line_that_gets_past_a_deny_rule_does_not_run_that_command(run, line):
    if verdict(shell(line), Policy.ALLOW, deny=DENY) == "allow":
        check_not_denied(run, line)
