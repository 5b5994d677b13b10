"""The commands that hints and reports offer."""

import shlex

import pytest

from kandev_trio.protocol.events import AgentNotice, Failure, TurnEnded, TurnStalled
from kandev_trio.protocol.outcome import Code, SessionState
from kandev_trio.protocol.values import evolve
from kandev_trio.session import advice
from tests.session.machine import Driver, request


def failure(code, rule="any", remedy="Do this."):
    return Failure(
        code=code, message="", confidence="", rule=rule, retryable=False, hint="old", remedy=remedy
    )


def info(state, **fields):
    return evolve(Driver().info, state=SessionState(state), **fields)


@pytest.mark.parametrize("code", Code)
def test_every_code_has_a_hint(code):
    assert advice.hint(failure(code), "fix") not in ("", "old")


@pytest.mark.parametrize(
    ("error", "ending"),
    [
        (failure("auth_required", remedy="Set {KEY}."), "Set {KEY}. Then: kandev-trio resume fix"),
        (failure("context_overflow"), "kandev-trio resume fix --fresh"),
        (failure("start_failed", rule="phase.settings"), "kandev-trio resume fix ..."),
        (failure("from_a_later_release"), "old"),
        (failure("auth_required", remedy=None), "old"),
    ],
)
def test_a_hint_ends_with_what_to_type(error, ending):
    assert advice.hint(error, "fix").endswith(ending)


def test_the_hint_after_a_check_is_to_check_again_as_the_caller_spells_it():
    hint = advice.hint_after_check(
        failure("rate_limited"), ["codex"], lambda *words: "+".join(words)
    )
    assert hint.endswith("agents+--check+codex")


def test_a_name_stays_one_word_in_a_shell():
    assert shlex.split(advice.command_line("resume", "it's $a; b"))[1:] == ["resume", "it's $a; b"]


@pytest.mark.parametrize(
    ("session", "command"),
    [
        (info("running", pending_permissions=(request("a"), request("b"))), "approve fix a"),
        (info("running"), "logs fix --follow"),
        (info("stopped"), "resume fix"),
        (info("idle", attention="unfinished"), "resume fix"),
        (info("failed", last_agent_error=failure("agent_exited")), "resume fix"),
        (info("failed", last_agent_error=failure("resume_failed")), "resume fix --fresh"),
        (
            info("failed", last_agent_error=failure("start_failed", rule="phase.settings")),
            "resume fix --model ... --mode ...",
        ),
        (
            info(
                "failed",
                last_agent_error=failure("start_failed", rule="phase.settings"),
                agent_options={"effort": "huge"},
            ),
            "resume fix --model ... --mode ... --agent-option effort=...",
        ),
    ],
)
def test_a_session_that_is_not_at_rest_has_a_next_command(session, command):
    assert advice.step_command(advice.urgent_step(session), session) == f"kandev-trio {command}"


def test_a_session_at_rest_needs_nothing():
    assert advice.urgent_step(info("idle")) is None


DONE = TurnEnded(outcome="completed", reason="end_turn")
SHOUTS = evolve(failure("agent_exited"), message="It\n\x1b[1mdied.")


@pytest.mark.parametrize(
    ("event", "fields", "sentence"),
    [
        (request(), {}, "fix needs approval for Run."),
        (TurnStalled(seconds=300), {}, "fix has been silent for 5m."),
        (DONE, {}, "fix is done."),
        (DONE, {"open_turns": ("t2",)}, "fix has finished a prompt, and goes on."),
        (
            DONE,
            {"attention": "unfinished"},
            "fix has a prompt that is not finished.",
        ),
        (evolve(DONE, error=SHOUTS), {}, "fix failed (agent_exited): It [1mdied."),
        (
            AgentNotice(code="looping", message="it loops"),
            {"looping": "make"},
            "fix needs attention: it loops.",
        ),
    ],
)
def test_a_summary_is_one_plain_sentence(event, fields, sentence):
    assert advice.summary(event, info("idle", **fields)) == sentence
