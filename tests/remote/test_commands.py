"""`[machines]` tables, the command lines made from them, and the reading of `squeue`."""

import shlex

import pytest

from kandev_trio.protocol import codec
from kandev_trio.protocol.config import MachineConfig, parse_config
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.packets import DetachedStart
from kandev_trio.remote import commands

AWKWARD = """it's a "$(b)" `c`;\n~"""


def job(state, wait_status=0):
    return commands.Job("7", state, wait_status, "ours-s", "None")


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
    assert shlex.split(over_ssh[-1]) == words
    assert "BatchMode=yes" in over_ssh
    assert not any("HostKey" in word for word in over_ssh)
    behind = MachineConfig(command=("door",), program=program)
    assert commands.relay_command(behind, None) == ["door", *words]
    at_home = MachineConfig(ssh="far", program=("~/my bin/trio",))
    assert commands.relay_command(at_home, None)[-1] == "~/'my bin/trio' agentctl relay"


def test_a_job_execs_its_agentctl_and_our_options_outrank_the_users():
    machine = MachineConfig(slurm=("--nodes=3",))
    start = DetachedStart(runtime="r", tag="t", token_hash="h", lease=1, folder=AWKWARD)
    *words, argument = shlex.split(commands.job_script(machine, start).partition("\n")[2])
    assert words == ["exec", "kandev-trio", "agentctl", "serve"]
    assert codec.decode(argument.encode(), DetachedStart) == start
    assert commands.sbatch_command(machine, "name")[:3] == ["sbatch", "--nodes=3", "--nodes=1"]


def test_only_our_own_jobs_are_read():
    listing = "A banner\n7|PENDING|0|ours-s|a|b\n8|RUNNING|0|theirs|ours-s|None\n9_1|X|0|ours-t|y\n"
    assert commands.read_jobs(listing, "ours-") == [
        commands.Job("7", "PENDING", 0, "ours-s", "a|b")
    ]


def test_only_a_cancelled_job_is_halted_for_good():
    halts = [commands.halt_by(job(state)) for state in ("CANCELLED", "TIMEOUT", "PREEMPTED")]
    assert [each.for_good for each in halts] == [True, False, False]
    assert commands.halt_by(job("NODE_FAIL")) is commands.halt_by(None) is None
    assert "not found there" in commands.describe_end(job("FAILED", 127 << 8), MachineConfig())


def test_a_fault_of_the_set_up_is_told_from_one_that_may_pass():
    assert commands.is_set_up_fault(255, "me@box: Permission denied (publickey).")
    assert not commands.is_set_up_fault(255, "ssh: connect to host box port 22: No route to host")
    failed = "sbatch: error: Batch job submission failed: "
    assert commands.is_refusal(failed + "Invalid partition name specified")
    assert not commands.is_refusal(failed + "Unable to contact slurm controller (connect failure)")
    assert not commands.is_refusal(f"sbatch: error: QOSMaxSubmitJobPerUserLimit {failed}")
