"""`[machines]` tables, the command lines made from them, and the reading of `squeue`."""

import shlex
import shutil
import subprocess

import pytest

from kandev_trio.protocol import codec
from kandev_trio.protocol.config import MachineConfig, parse_config
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.packets import DetachedStart
from kandev_trio.remote import commands
from kandev_trio.remote.relay import client_environment

AWKWARD = """it's a "$(b)" `c`;\n~"""


def job(state, exit_status=0):
    return commands.Job("7", state, exit_status, "ours-s", "None")


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("", "exactly one of ssh, slurm and command"),
        ('ssh = "a"\nslurm = []', "exactly one of"),
        ('ssh = "-v"', "must be one destination"),
        ('ssh = "a -p 22"', "must be one destination"),
        ("command = []", "command is empty"),
        ('ssh = "a"\nprogram = ""', "program is empty"),
        ('ssh = "a"\nfolder = "\\u0000"', "NUL"),
        ('slurm = ["--array=1-3"]', "cannot have --array"),
        ('slurm = ["--wait-all-nodes=1", "--arr=1-3"]', "cannot have --arr="),
        ('slurm = ["-pagents", "-vW"]', "cannot have -vW"),
        ('slurm = "--mem=1G"', "slurm"),
        ('ssh = "a"\nkeep_turns = "soon"', "keep_turns"),
        ('ssh = "a"\nmax_running_turns = -1', "max_running_turns"),
        ("slurm = []\nforward_agent = true", "forward_agent is only for ssh"),
        ('ssh = "a"\nport = 22', "port"),
    ],
)
def test_a_mistake_in_a_machines_table_is_named(table, words):
    with pytest.raises(InvalidRequest, match=f"config.toml.*{words}"):
        parse_config(f"[machines.far]\n{table}", "config.toml")


def test_words_are_quoted_for_a_shell_and_never_for_a_command():
    program = (AWKWARD, "x y")
    words = [*program, "agentctl", "relay"]
    over_ssh = commands.relay_command(MachineConfig(ssh="me@far", program=program), None)
    assert over_ssh[-3:-1] == ["--", "me@far"]
    assert shlex.split(over_ssh[-1])[-4:] == words
    assert "BatchMode=yes" in over_ssh
    assert not any("HostKey" in word for word in over_ssh)
    behind = MachineConfig(command=("door",), program=program)
    assert commands.relay_command(behind, None) == ["door", *words]
    at_home = MachineConfig(ssh="far", program=("~/my bin/trio",))
    assert commands.relay_command(at_home, None)[-1].endswith(" ~/'my bin/trio' agentctl relay")


@pytest.mark.parametrize("shell", ["sh", "bash", "tcsh"])
def test_any_login_shell_runs_the_program_or_shows_that_the_fault_lasts(tmp_path, shell):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")

    def run(*program):
        line = commands.relay_command(MachineConfig(ssh="far", program=program), None)[-1]
        env = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}
        return subprocess.run([shell, "-c", line], env=env, capture_output=True, text=True)

    (tmp_path / "my trio").symlink_to(shutil.which("echo"))
    assert run("~/my trio", "it's $a !b").stdout == "it's $a !b agentctl relay\n"
    (tmp_path / "plain").touch()
    for program in ("no-trio", "~/plain"):
        assert commands.is_set_up_fault(run(program).returncode, "")


def test_a_lease_under_slurm_ends_before_a_silent_node_can_be_given_up():
    tables = '[machines.a]\nslurm = []\n[machines.b]\nslurm = []\nkeep_turns = "1h"\n'
    machines = parse_config(f'{tables}[machines.c]\nssh = "c"', "config.toml").machines
    assert [each.keep_turns for each in machines.values()] == [180, 3600, 600]


def test_slurms_programs_get_the_account_and_the_controller_and_nothing_harmful(monkeypatch):
    kept = {"SBATCH_ACCOUNT", "SBATCH_PARTITION", "SLURM_CONF", "SLURM_CONF_SERVER"}
    harmful = {"SBATCH_ARRAY_INX", "SBATCH_WAIT", "SLURM_JOB_ID", "SLURM_JWT", "SQUEUE_STATES"}
    for name in kept | harmful:
        monkeypatch.setenv(name, "x")
    assert client_environment().keys() & (kept | harmful) == kept


def test_a_job_execs_its_agentctl_and_our_options_outrank_the_users():
    machine = MachineConfig(slurm=("--nodes=3",))
    start = DetachedStart(runtime="r", tag="t", token_hash="h", lease=1, folder=AWKWARD)
    *words, argument = shlex.split(commands.job_script(machine, start).partition("\n")[2])
    assert words == ["exec", "kandev-trio", "agentctl", "serve"]
    assert codec.decode(argument.encode(), DetachedStart) == start
    assert commands.sbatch_command(machine, "name")[:3] == ["sbatch", "--nodes=3", "--nodes=1"]


def test_only_our_own_jobs_are_read_and_none_of_them_is_passed_over():
    odd = ["9_1|PENDING|0|ours-t|y", "10|RUNNING|n/a|ours-u|None", "11 RUNNING ours-v"]
    lines = ["A banner", "7|PENDING|0|ours-s|a|b", "8|RUNNING|0|theirs|ours-s|None", "1_2|x", *odd]
    ours = [commands.Job("7", "PENDING", 0, "ours-s", "a|b")]
    assert commands.read_jobs("\n".join(lines), "ours-") == (ours, odd)


@pytest.mark.parametrize(
    ("printed", "status"), [("32512", 127), ("9", 0), ("127:0", 127), ("0:9", 0), ("", 0)]
)
def test_an_exit_code_is_read_in_each_of_its_forms(printed, status):
    row = f"7|FAILED|{printed}|ours-s|None"
    assert commands.read_jobs(row, "ours-") == ([job("FAILED", status)], [])


@pytest.mark.parametrize("state", ["REQUEUED", "REQUEUE_HOLD", "SPECIAL_EXIT", "NOT_INVENTED_YET"])
def test_a_job_that_is_not_known_to_have_ended_waits_and_can_be_cancelled(state):
    assert job(state).is_waiting and job(state).can_be_cancelled


def test_only_a_cancelled_job_is_halted_for_good():
    halts = [commands.halt_by(job(state)) for state in ("CANCELLED", "TIMEOUT", "PREEMPTED")]
    assert [each.for_good for each in halts] == [True, False, False]
    assert commands.halt_by(job("NODE_FAIL")) is commands.halt_by(None) is None
    assert "not found there" in commands.describe_end(job("FAILED", 127), MachineConfig())


def test_a_fault_of_the_set_up_is_told_from_one_that_may_pass():
    assert commands.is_set_up_fault(255, "me@box: Permission denied (publickey).")
    assert not commands.is_set_up_fault(255, "ssh: connect to host box port 22: No route to host")
    failed = "sbatch: error: Batch job submission failed: "
    assert commands.is_refusal(failed + "Invalid partition name specified")
    assert not commands.is_refusal(failed + "Unable to contact slurm controller (connect failure)")
    assert not commands.is_refusal(f"sbatch: error: QOSMaxSubmitJobPerUserLimit {failed}")
