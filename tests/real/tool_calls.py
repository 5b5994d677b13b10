"""How a model asks each agent for the same thing. The agent is known by its shell tool's name."""

import json
import re

from tests.real.dialects import ToolCall

SHELL_TOOLS = {
    "Bash": "claude",
    "exec_command": "codex",
    "run_shell_command": "gemini",
    "bash": "opencode",
    "exit_plan_mode": "gemini",  # In plan mode it has no shell.
}


def _exec(command, **more):
    return ToolCall("exec_command", {"cmd": command, "yield_time_ms": 30_000, **more})


def _patch(*lines):
    return ToolCall("apply_patch", "\n".join(("*** Begin Patch", *lines, "*** End Patch\n")))


def shell(command):
    described = {"command": command, "description": "stub command"}
    return {
        "claude": [ToolCall("Bash", described)],
        # Codex asks only when the model wants to leave the sandbox.
        "codex": [_exec(command, sandbox_permissions="require_escalated", justification="stub")],
        "gemini": [ToolCall("run_shell_command", described)],
        "opencode": [ToolCall("bash", {"command": command})],
    }


def sandboxed(command):
    return shell(command) | {"codex": [_exec(command)]}


def read(path):
    return {
        "claude": [ToolCall("Read", {"file_path": path})],
        "codex": [_exec(f"cat {path}")],
        "gemini": [ToolCall("read_file", {"file_path": path})],
        "opencode": [ToolCall("read", {"filePath": path})],
    }


def write(words):
    path, text = words.split(" ", 1)
    return {
        "claude": [ToolCall("Write", {"file_path": path, "content": f"{text}\n"})],
        "codex": [_patch(f"*** Add File: {path}", f"+{text}")],
        "gemini": [ToolCall("write_file", {"file_path": path, "content": f"{text}\n"})],
        "opencode": [ToolCall("write", {"filePath": path, "content": f"{text}\n"})],
    }


def edit(words):
    """`PATH OLD NEW`, where OLD is a whole line. Most agents edit only what they have read."""
    path, old, new = words.split()
    change = {"file_path": path, "old_string": old, "new_string": new}
    edits = {
        "claude": ToolCall("Edit", change),
        "codex": _patch(f"*** Update File: {path}", "@@", f"-{old}", f"+{new}"),
        "gemini": ToolCall("replace", {**change, "instruction": "stub edit"}),
        "opencode": ToolCall("edit", {"filePath": path, "oldString": old, "newString": new}),
    }
    return {agent: [*read(path)[agent], call] for agent, call in edits.items()}


def search(words):
    pattern, path = words.split()
    return {
        "claude": shell(f"grep -rn {pattern} {path}")["claude"],  # It has no search tool.
        "codex": [_exec(f"grep -rn {pattern} {path}")],
        "gemini": [ToolCall("grep_search", {"pattern": pattern, "dir_path": path})],
        "opencode": [ToolCall("grep", {"pattern": pattern, "path": path})],
    }


def subagent(prompt):
    task = {"description": "stub task", "prompt": prompt}
    foreground = {"subagent_type": "general-purpose", "run_in_background": False}
    return {
        "claude": [ToolCall("Agent", task | foreground)],
        "codex": [ToolCall("spawn_agent", {"message": prompt}, "multi_agent_v1")],
        "gemini": [ToolCall("invoke_agent", {"agent_name": "cli_help", "prompt": prompt})],
        "opencode": [ToolCall("task", task | {"subagent_type": "general"})],
    }


def plan(step):
    todo = {"content": step, "status": "pending", "priority": "high"}
    return {
        "claude": [ToolCall("TaskCreate", {"subject": step, "description": step})],
        "codex": [ToolCall("update_plan", {"plan": [{"step": step, "status": "pending"}]})],
        "gemini": [
            ToolCall("write_todos", {"todos": [{"description": step, "status": "pending"}]})
        ],
        "opencode": [ToolCall("todowrite", {"todos": [todo]})],
    }


def propose(text, request):
    """Put a plan up for approval. Codex's model does that in its answer, with no tool.

    Claude Code tells its model which file to write, and asks about what is in that file.
    """
    named = re.search(r"[^\s\"]+/\.claude/plans/[\w-]+\.md", json.dumps(request))
    return {
        "claude": [
            ToolCall("Write", {"file_path": named and named[0], "content": text}),
            ToolCall("ExitPlanMode", {}),
        ],
        "codex": [[f"<proposed_plan>\n{text}\n</proposed_plan>\n"]],
        "gemini": [
            ToolCall("write_file", {"file_path": "plan.md", "content": text}),
            ToolCall("exit_plan_mode", {"plan_filename": "plan.md"}),
        ],
    }


def profile(_):
    return {
        "codex": [ToolCall("request_permissions", {"permissions": {"network": {"enabled": True}}})]
    }


def fetch(url):
    return {"opencode": [ToolCall("webfetch", {"url": url, "format": "text"})]}


def mcp(words):
    """`SERVER TOOL [ARGUMENTS]`, the last as JSON."""
    server, tool, *rest = words.split(maxsplit=2)
    arguments = json.loads(rest[0]) if rest else {}
    return {
        "claude": [ToolCall(f"mcp__{server}__{tool}", arguments)],
        "codex": [ToolCall(tool, arguments, f"mcp__{server}")],
        "gemini": [ToolCall(f"mcp_{server}_{tool}", arguments)],
        "opencode": [ToolCall(f"{server}_{tool}", arguments)],
    }


VERBS = {
    verb.__name__.upper(): verb
    for verb in (
        shell,
        sandboxed,
        read,
        write,
        edit,
        search,
        subagent,
        plan,
        propose,
        profile,
        fetch,
        mcp,
    )
}


def calls_for(verb, argument, tools, request):
    # A subagent of OpenCode's is offered no shell.
    agent = next((agent for name, agent in SHELL_TOOLS.items() if name in tools), "opencode")
    calls = propose(argument, request) if verb == "PROPOSE" else VERBS[verb](argument)
    return calls[agent]
