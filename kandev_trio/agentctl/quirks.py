"""What particular agents do beyond ACP.

Each quirk is known by the shape of a message, not by the command that ran the agent, so it also
holds for agents that are built on these.
"""

import re
from collections.abc import Iterable, Mapping

from kandev_trio.acp.untrusted import at, count_at, first_text, objects_at, text_at
from kandev_trio.agents.presets import ERROR_KINDS, recognise
from kandev_trio.protocol.values import Json

# Claude and Codex say how they are logged in.
AUTH_STATUS_METHOD = "_auth/status_update"

PATH_KEYS = ("file_path", "filePath", "path", "notebook_path", "dir_path", "absolute_path")
FOLDER_KEYS = ("cwd", "workdir")
QUESTION_KEYS = ("question", "message", "prompt")
QUERY_KEYS = ("pattern", "query")
OUTPUT_KEYS = ("output", "formatted_output", "aggregated_output", "stdout", "error")

_EXIT_CODE_LINE = re.compile(r"Exit code (\d{1,3})\b")
_MODE_IN_MESSAGE = re.compile(r"\[MODE_UPDATE\] (\w+)")
_PLAN_FILE_IN_TITLE = re.compile(r"Requesting plan approval for: (.+)")
_QUERY_IN_TITLE = re.compile(r"(?:Search for )?'(.+?)'(?: (?:in|within) |$)", re.DOTALL)
_FETCH_IN_TITLE = re.compile(
    r'Fetching content from: (.+)|Processing URLs and instructions from prompt: "(.+)"', re.DOTALL
)
_QUOTED_PART = re.compile(r"""'([^']*+)'|"((?:[^"\\]++|\\.)*+)"|\\(.)|([^\s'"\\]++)""", re.DOTALL)
_MOST_QUOTES = 20_000  # This runs on Trio's thread. No rule allows a script that stays quoted.


def why_it_may_not_ask(name: str | None, env: Mapping[str, str]) -> str | None:
    """Return a warning if this agent asks only with its preset's variables, and lacks them."""
    agent = recognise(name)
    variables = agent.asking_variables
    if not variables or any('"ask"' in env.get(each, "") for each in variables):
        return None
    return (
        f"{name} runs commands and edits files without asking, unless its own settings say "
        f"otherwise. Use the {agent.name} preset, and leave {variables[0]} unset"
    )


def will_report_login(capabilities: Json) -> bool:
    """Whether the agent promises a report of its log-in, as Claude and Codex do.

    The report may come after any answer, or never if the agent cannot tell.
    """
    return at(capabilities, "_meta", "authStatus") is not None


def login(params: Json) -> tuple[bool, str | None]:
    """Whether the agent is logged in, and how it describes that."""
    return text_at(params, "authStatus", "kind") != "none", text_at(params, "authStatus", "label")


def unreported_login(name: str | None, env: Mapping[str, str]) -> str | None:
    """The variable that logs this agent in, though it says that it is not: as Claude's token."""
    variable = "CLAUDE_CODE_OAUTH_TOKEN"
    return variable if recognise(name).name == "claude" and env.get(variable) else None


def reports_failure(update: Json) -> bool:
    """Whether Codex has failed. It then sends the error as text, and answers `end_turn`."""
    return text_at(update, "_meta", "codex", "threadStatus", "type") == "systemError"


def retry_notice(update: Json) -> str | None:
    """Return the text with which Codex reports that it retries after a provider's error."""
    return first_text(at(update, "_meta", "codex", "error"), "additionalDetails", "message")


def restarts_stream(chunk: Json) -> bool:
    """Whether Gemini begins its message again with this chunk, which may be a thought."""
    return at(chunk, "_meta", "retry") is True


def provider_error(error: Json) -> tuple[bool, int | None, str | None]:
    """Return whether an error is the provider's, and its HTTP status and its kind if known.

    Gemini uses the status as its JSON-RPC error code. Claude and Codex name the kind. OpenCode
    names a few kinds, and marks the others `APIError`, with their status only in the text.
    """
    code, name = count_at(error, "code"), text_at(error, "data", "errorName")
    status = code if code is not None and 400 <= code < 600 else None
    kind = first_text(at(error, "data"), "errorKind", "codexErrorInfo")
    if not kind and name in ERROR_KINDS:
        kind = name
    return bool(status or kind) or name == "APIError", status, kind


def is_budget_used_up(error: Json) -> bool:
    """Whether Claude has stopped at the budget that it was started with. Only its text says so."""
    return "Reached maximum budget" in (text_at(error, "message") or "")


def rejected_limit(update: Json) -> Json:
    """Claude's account of a limit that stops it, if this `usage_update` has one."""
    limit = at(update, "_meta", "_claude/rateLimit")
    return limit if at(limit, "status") == "rejected" and not at(limit, "isUsingOverage") else None


def reset_epoch(error: Json, limit: Json) -> int | None:
    """When a limit lifts, from Claude's `rejected_limit` or a provider's field in the error."""
    places = (limit, at(error, "data"), at(error, "data", "error"))
    found = (count_at(place, key) for place in places for key in ("resetsAt", "resets_at"))
    return next(filter(None, found), None)


def streamed_output(meta: Json) -> str | None:
    """Codex sends a command's output in pieces, outside `content`."""
    delta = text_at(meta, "terminal_output_delta", "data")
    return delta or text_at(meta, "terminal_output", "data")


def exit_status(meta: Json, raw_output: Json, status: str, output: str) -> int | None:
    """A command's exit status, from any of the places in which agents put it."""
    for found in (
        count_at(meta, "terminal_exit", "exit_code"),  # Codex
        count_at(raw_output, "metadata", "exit"),  # OpenCode
        count_at(raw_output, "exit_code"),
        count_at(raw_output, "exitCode"),
    ):
        if found is not None:
            return found
    # Claude reports a status only in the first line of a failed command's output.
    if text_at(meta, "claudeCode", "toolName") != "Bash":
        return None
    if status == "failed" and (line := _EXIT_CODE_LINE.match(output)):
        return int(line[1])
    return 0 if status == "completed" else None


def describes_call(text: str, kind: str, status: str, raw_input: Json) -> bool:
    """Until a command or a subagent runs, Claude and Gemini describe it in place of its output."""
    if status != "pending":
        return False
    if kind == "think":
        return text == text_at(raw_input, "prompt")
    return kind == "execute" and (
        text == text_at(raw_input, "description")
        or text.startswith(("[current working directory ", "[in "))
    )


def starts_subagent(kind: str, first_title: str, raw_input: Json) -> bool:
    """Whether a tool call starts a subagent, for which ACP has no kind.

    Codex names the receiving threads, and the others call it thinking.
    """
    if type(raw_input) is dict and not {"subagent_type", "receiverThreadIds"}.isdisjoint(raw_input):
        return True
    return kind == "think" and (
        first_title in ("Task", "task") or first_title.startswith("Delegating to agent ")
    )


def is_mcp_call(raw_input: Json) -> bool:
    """Whether this is a call of an MCP tool, to which Codex gives the kind of a command."""
    return bool(text_at(raw_input, "server") and text_at(raw_input, "tool"))


def mcp_server_asked_about(params: Json, raw_input: Json) -> str | None:
    """Return the MCP server whose tool a permission request is about, if the agent names one.

    The title is never read for this, because the model can choose it.
    """
    if at(params, "_meta", "is_mcp_tool_approval") is True:  # Codex
        return text_at(raw_input, "server")
    meta = at(params, "toolCall", "_meta")
    return text_at(meta, "claudeCode", "mcpServer", "name") or text_at(
        meta, "gemini-cli", "mcp", "server_name"
    )


def mcp_server_in_title(tool: Json, servers: Iterable[str]) -> str | None:
    """OpenCode names the server only in the title, `SERVER_TOOL`, of a request with no input.

    Each request whose title the model can choose has that text in its input too.
    """
    title = text_at(tool, "title") or ""
    if text_at(tool, "kind") != "other" or at(tool, "rawInput") != {}:
        return None
    fitting = [each for each in servers if title.startswith(re.sub(r"[^\w-]", "_", each) + "_")]
    return fitting[0] if len(fitting) == 1 else None


def query_in_title(title: str) -> str | None:
    """Read a search's query from its title, the only place where Codex and Gemini give it."""
    found = _QUERY_IN_TITLE.match(title)
    return found[1] if found else None


def url_in_title(title: str) -> str | None:
    """Read a fetch's URL from its title, the only place where Gemini gives it.

    Return None unless it is surely the only one: Gemini may fetch several, and cuts a long prompt.
    """
    found = _FETCH_IN_TITLE.fullmatch(title)
    text = (found[1] or found[2]) if found else ""
    urls = [word for word in text.split() if "://" in word]
    return urls[0] if len(urls) == 1 and not text.endswith("...") else None


def without_quotes_around_command(tool: dict[str, Json]) -> dict[str, Json]:
    """Codex removes its `bash -lc`, but leaves the script quoted if that took both kinds of quote.

    Its title is then the script itself.
    """
    command, title = text_at(tool, "rawInput", "command"), text_at(tool, "title")
    if not (command and title and len(title) < len(command) and _unquoted(command) == title):
        return tool
    return {**tool, "rawInput": {**tool["rawInput"], "command": title}}


def _unquoted(word: str) -> str | None:
    """As `shlex.split` for one word, which takes quadratic time over a long one."""
    if sum(map(word.count, "'\"\\")) > _MOST_QUOTES:
        return None
    parts, end = [], 0
    while found := _QUOTED_PART.match(word, end):
        text, end = found[found.lastindex or 0], found.end()
        parts.append(re.sub(r'\\(["\\])', r"\1", text) if found[2] else text)
    return "".join(parts) if end == len(word) else None


def mode_in_message(text: str) -> str | None:
    """Gemini reports a change of mode as a chunk of its answer.

    A model could write the same, so it counts only right after a plan has been approved.
    """
    found = _MODE_IN_MESSAGE.fullmatch(text)
    return found[1] if found else None


def plan_file(title: str) -> str | None:
    """Gemini asks to have a plan approved by naming the file that it wrote it to."""
    found = _PLAN_FILE_IN_TITLE.fullmatch(title)
    return found[1] if found else None


def is_permission_profile(raw_input: Json, option_id: str) -> bool:
    """Codex offers two ways to widen its sandbox for a turn, and both mean yes."""
    return type(at(raw_input, "permissions")) is dict or option_id.startswith("allow_permissions_")


def plan_in_result(update: Json) -> Json:
    """OpenCode sends no plans, only the results of its to-do tool."""
    if at(update, "rawOutput", "metadata", "todos") is None:
        return None
    return {"entries": objects_at(update, "rawOutput", "metadata", "todos")}


def diffs_in_input(raw_input: Json) -> tuple[dict[str, Json], ...]:
    """OpenCode sends a change as a diff only once it is made, if at all."""
    path = first_text(raw_input, *PATH_KEYS)
    new = text_at(raw_input, "newString")
    new = text_at(raw_input, "content") if new is None else new
    if path is None or new is None:
        return ()
    return ({"path": path, "oldText": text_at(raw_input, "oldString"), "newText": new},)
