"""bash itself says what a line runs. With an empty PATH, it can only tell us the commands' names.

RULE_EXAMPLES=20000 makes a long run of it.
"""

import os
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kandev_trio.protocol.settings import Policy
from tests.permissions.test_rules import shell, verdict

BASH = shutil.which("bash")
pytestmark = pytest.mark.skipif(not BASH, reason="needs bash")

RECORDER = 'command_not_found_handle() { local IFS=$\'\\1\'; printf "%s\\0" "$*" >> "$RECORD"; }\n'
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
WORDS = ["git status", "git status", "git", "status", "ok", "ok a", "bad", "bad a", "b", "ad"]
WRAPPERS = ["%s", "%s", "ok $(%s)", 'ok "$(%s)"', "ok `%s`", "(%s)", "{ %s; }", "ok <<E\n%s\nE"]
PIECE = st.tuples(st.lists(st.sampled_from(GLUE), max_size=2), st.sampled_from(WORDS))
LINES = st.builds(
    lambda wrapper, first, pieces, last: (
        wrapper % (first + "".join("".join(glue) + word for glue, word in pieces) + last)
    ),
    st.sampled_from(WRAPPERS),
    st.sampled_from(WORDS),
    st.lists(PIECE, min_size=1, max_size=3),
    st.sampled_from(["", "", "", *GLUE]),
)
EXAMPLES = settings(max_examples=int(os.environ.get("RULE_EXAMPLES", "600")))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("bash")
    (root / "recorder").write_text(RECORDER)

    def commands_and_files(line):
        shutil.rmtree(folder := root / "work", ignore_errors=True)
        folder.mkdir()
        (record := root / "record").write_text("")
        env = {"PATH": folder, "HOME": folder, "BASH_ENV": root / "recorder", "RECORD": record}
        # Its output is read to the end, so this waits for background jobs too.
        subprocess.run([BASH, "-c", line], cwd=folder, env=env, input=b"", capture_output=True)
        return record.read_bytes().decode().replace(" ", "_").replace("\1", " ").split("\0")[
            :-1
        ], list(folder.iterdir())

    return commands_and_files


def test_the_recorder_sees_what_bash_runs(run):
    commands, files = run("git status; ok `bad a` > f")
    assert commands == ["git status", "bad a", "ok"]
    assert len(files) == 1


@EXAMPLES
@given(line=LINES)
def test_an_allowed_line_runs_only_allowed_commands_and_writes_no_file(run, line):
    if verdict(shell(line), allow=["shell(git status)", "shell(ok *)"]):
        commands, files = run(line)
        assert all(each == "git status" or each.split(" ")[0] == "ok" for each in commands)
        assert not files


@EXAMPLES
@given(line=LINES)
def test_a_line_that_gets_past_a_deny_rule_does_not_run_that_command(run, line):
    if verdict(shell(line), Policy.ALLOW, deny=["shell(bad *)", "shell(git status)"]) == "allow":
        commands, _ = run(line)
        assert not any(each == "git status" or each.split(" ")[0] == "bad" for each in commands)
