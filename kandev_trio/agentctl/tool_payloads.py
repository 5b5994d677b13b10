"""Gives every agent's tool calls the same typed payloads.

`ToolState` holds what an agent has said of a call, in its own terms. `snapshot` picks a builder by
the call's kind, and the builder makes an immutable payload with each field cut to its limit.
"""

import re
import shlex
from collections.abc import Callable

import attrs

from kandev_trio.acp.untrusted import at, first_text, text_at, texts_of
from kandev_trio.agentctl import quirks
from kandev_trio.protocol import codec, limits
from kandev_trio.protocol.events import FINAL_TOOL_STATUSES, PermissionOption
from kandev_trio.protocol.masking import MASK
from kandev_trio.protocol.payloads import (
    Diff,
    EditPayload,
    FetchPayload,
    GenericPayload,
    MiscPayload,
    Payload,
    PlanPayload,
    QuestionPayload,
    ReadPayload,
    SearchPayload,
    ShellPayload,
    SubagentPayload,
)
from kandev_trio.protocol.values import FrozenMap, Json, evolve, freeze

CUT_NOTE = "\n[cut at 256 KiB]"
_GLOB_KEYS = ("pattern", "glob", "include")
_KNOWN_KEYS = frozenset((*quirks.PATH_KEYS, *quirks.QUERY_KEYS, *_GLOB_KEYS))
_LEAVES_ITS_FOLDER = re.compile(r"(?:^|[{,])[/~]|\.\.")


@attrs.define(eq=False, repr=False)
class ToolState:
    """All that the agent has said of one tool call. It is mutable, so it never leaves agentctl."""

    first_title: str = ""
    title: str = ""
    kind: str = "other"
    status: str = "pending"
    raw_input: Json = None
    raw_output: Json = None
    text: str = ""
    streamed: str = ""
    diffs: tuple[dict[str, Json], ...] = ()
    other_content: tuple[dict[str, Json], ...] = ()
    locations: tuple[str, ...] = ()
    exit_status: int | None = None
    plan: str | None = None
    """The plan that the call puts up for approval, if it does."""
    fitted: dict[str, tuple[Json, Json, bool]] = attrs.field(factory=dict)
    """The cache of `_Cutter.once`: JSON as it came, as it fits its limit, and if it was cut."""
    joined: tuple[Json, str | None] = (None, None)
    """The cache of `command`: an input, and its command."""

    @property
    def command(self) -> str | None:
        """The command line in the call's input, whether it came as text or as words."""
        if self.joined[0] is not self.raw_input:
            self.joined = self.raw_input, _command_in(self.raw_input)
        return self.joined[1]

    @property
    def command_folders(self) -> tuple[str, ...]:
        """The folders in which the call's input says that its command is to run."""
        named = (text_at(self.raw_input, key) for key in quirks.FOLDER_KEYS)
        return tuple(filter(None, named)) if self.command else ()

    @property
    def paths(self) -> tuple[str, ...]:
        """Every path in the call's input, locations and diffs."""
        named = (text_at(self.raw_input, key) for key in quirks.PATH_KEYS)
        return (*filter(None, named), *self.locations, *texts_of(list(self.diffs), "path"))

    @property
    def paths_read(self) -> tuple[str, ...] | None:
        """Every path that the call names, if all it does is read or search files. Otherwise None.

        A policy may allow the call on the strength of this, so any doubt gives None.
        """
        if self.kind not in ("read", "search") or self.diffs:
            return None
        if at(self.raw_input, "command") is not None or self.command:
            return None  # Codex calls some shell commands reads, by their look.
        globs = (text_at(self.raw_input, key) for key in _GLOB_KEYS)
        if any(_LEAVES_ITS_FOLDER.search(glob) for glob in globs if glob):
            return None
        searches_here = self.kind == "search" and text_at(self.raw_input, "pattern")
        if not (self.paths or searches_here):
            return None
        # Any text under a key that we do not know may be a path too.
        inputs = self.raw_input if type(self.raw_input) is dict else {}
        others = _texts_in([item for key, item in inputs.items() if key not in _KNOWN_KEYS])
        paths = (*(self.paths or (".",)), *others)
        return None if any(MASK in path for path in paths) else paths

    @property
    def output(self) -> str:
        """The output as text, from the best source that the agent has given."""
        if self.streamed:
            return self.streamed
        if type(self.raw_output) is str and self.raw_output:
            return self.raw_output
        return self.text or first_text(self.raw_output, *quirks.OUTPUT_KEYS) or ""


def _command_in(raw_input: Json) -> str | None:
    words = at(raw_input, "command")
    command = shlex.join(words) if _are_words(words) else None
    command = command or first_text(raw_input, "command", "cmd")
    arguments = at(raw_input, "args")
    if command and _are_words(arguments):
        return f"{command} {shlex.join(arguments)}"
    return command


def _are_words(items: Json) -> bool:
    return type(items) is list and bool(items) and all(type(word) is str for word in items)


def _texts_in(items: list[Json]) -> list[str]:
    texts = []
    while items:
        if type(item := items.pop()) is str:
            texts.append(item)
        elif type(item) in (list, dict):
            items.extend(item.values() if type(item) is dict else item)
    return texts


class _Cutter:
    """Keeps fields within their limit, and remembers whether it had to cut."""

    did_cut = False

    def text(self, text: str) -> str:
        if len(text) * 4 > limits.TOOL_FIELD_BYTES:
            data = text[: limits.TOOL_FIELD_BYTES + 1].encode()
            if len(data) > limits.TOOL_FIELD_BYTES:
                self.did_cut = True
                room = limits.TOOL_FIELD_BYTES - len(CUT_NOTE)
                return data[:room].decode(errors="ignore") + CUT_NOTE
        return text

    def optional(self, text: str | None) -> str | None:
        return text and self.text(text)

    def once(self, tool: ToolState, name: str, item: Json) -> Json:
        """Like `json`, but done only once however many updates leave this item as it is."""
        if item is None:
            return None
        known = tool.fitted.get(name)
        if known is None or known[0] is not item:
            cut = _Cutter()
            known = tool.fitted[name] = (item, cut.json(item), cut.did_cut)
        _, fitted, was_cut = known
        self.did_cut |= was_cut
        return fitted

    def json(self, item: Json) -> Json:
        """Freeze JSON. If it is too large, cut its members, or else give it as cut text."""
        if item is None or type(item) is str:
            return item and self.text(item)
        item = freeze(item)
        encoded = codec.encode(item)
        if len(encoded) <= limits.TOOL_FIELD_BYTES:
            return item
        if type(item) is FrozenMap:  # One long member should not cost the others their shape.
            item = {key: self.json(member) for key, member in item.items()}
            if len(codec.encode(item)) <= 2 * limits.TOOL_FIELD_BYTES:
                return item
        return self.text(encoded.decode())


def _path(tool: ToolState, cut: _Cutter) -> str | None:
    return cut.optional(next(iter(tool.paths), None))


def _read(tool: ToolState, cut: _Cutter) -> Payload:
    return ReadPayload(path=_path(tool, cut), output=cut.text(tool.output))


def _edit(tool: ToolState, cut: _Cutter) -> Payload:
    diffs = tuple(
        Diff(
            path=cut.text(text_at(diff, "path") or ""),
            old_text=cut.optional(text_at(diff, "oldText") or None),  # Some say "" for a new file.
            new_text=cut.text(text_at(diff, "newText") or ""),
        )
        for diff in tool.diffs or quirks.diffs_in_input(tool.raw_input)
    )
    action = tool.kind if tool.kind in ("delete", "move") else None
    path, output = _path(tool, cut), cut.text(tool.output)
    return EditPayload(path=path, diffs=diffs, output=output, action=action)


def _shell(tool: ToolState, cut: _Cutter) -> Payload:
    # Gemini has the command nowhere but in the title.
    command = tool.first_title if tool.raw_input is None else tool.command or ""
    return ShellPayload(
        command=cut.text(command), output=cut.text(tool.output), exit_status=tool.exit_status
    )


def _query(tool: ToolState, cut: _Cutter) -> str | None:
    return cut.optional(first_text(tool.raw_input, *quirks.QUERY_KEYS))


def _search(tool: ToolState, cut: _Cutter) -> Payload:
    query = _query(tool, cut) or cut.optional(quirks.query_in_title(tool.first_title))
    if query is None and tool.raw_input is None:
        query = cut.optional(tool.first_title or None)
    return SearchPayload(query=query, path=_path(tool, cut), output=cut.text(tool.output))


def _fetch(tool: ToolState, cut: _Cutter) -> Payload:
    url = cut.optional(text_at(tool.raw_input, "url") or quirks.url_in_title(tool.first_title))
    return FetchPayload(url=url, query=_query(tool, cut), output=cut.text(tool.output))


def _subagent(tool: ToolState, cut: _Cutter) -> Payload:
    return SubagentPayload(
        description=cut.text(text_at(tool.raw_input, "description") or tool.first_title),
        prompt=cut.optional(text_at(tool.raw_input, "prompt")),
        output=cut.text(tool.output),
    )


def _result(tool: ToolState) -> Json:
    # While the tool runs, text is preferred: only text can be sent on as what was appended.
    if tool.status not in FINAL_TOOL_STATUSES and (text := tool.output):
        return text
    if tool.raw_output is not None:
        return tool.raw_output
    return tool.output or tool.other_content or None


def _misc(tool: ToolState, cut: _Cutter) -> Payload:
    given, result = cut.once(tool, "input", tool.raw_input), cut.once(tool, "output", _result(tool))
    return MiscPayload(details={"tool_kind": tool.kind, "input": given, "output": result})


def _generic(tool: ToolState, cut: _Cutter) -> Payload:
    given, result = cut.once(tool, "input", tool.raw_input), cut.once(tool, "output", _result(tool))
    return GenericPayload(input=given, output=result)


def _plan(tool: ToolState, cut: _Cutter) -> Payload:
    return PlanPayload(plan=cut.text(tool.plan or ""))


def _question(tool: ToolState, cut: _Cutter) -> Payload:
    question = first_text(tool.raw_input, *quirks.QUESTION_KEYS) or tool.text or tool.title
    return QuestionPayload(question=cut.text(question))


_BUILDERS: dict[str, Callable[[ToolState, _Cutter], Payload]] = {
    "read": _read,
    "edit": _edit,
    "delete": _edit,
    "move": _edit,
    "execute": _shell,
    "search": _search,
    "fetch": _fetch,
    "think": _misc,
    "switch_mode": _misc,
}


def snapshot(tool: ToolState) -> Payload:
    """Return the call's payload as it stands. Being a value, it shares nothing with `tool`."""
    if tool.plan:
        return _built(_plan, tool)
    build = _BUILDERS.get(tool.kind, _edit if tool.diffs else _generic)
    if build in (_misc, _generic) and quirks.starts_subagent(
        tool.kind, tool.first_title, tool.raw_input
    ):
        build = _subagent
    elif build is _shell and not tool.command and quirks.is_mcp_call(tool.raw_input):
        build = _generic
    return _built(build, tool)


def request_payload(tool: ToolState, options: tuple[PermissionOption, ...]) -> Payload:
    """Return the payload for a permission request, which must show all that would be allowed."""
    if _is_question(tool, options):
        return _built(_question, tool)
    if tool.command and tool.kind in ("read", "search"):
        return _built(_shell, tool)
    if tool.kind == "execute" and tool.raw_input and not tool.command:
        return _built(_generic, tool)
    return snapshot(tool)


def _is_question(tool: ToolState, options: tuple[PermissionOption, ...]) -> bool:
    """ACP has no kind for a question: agents offer each of its choices as a way to allow.

    A call that does something, such as run a command or start on a plan, may have several too.
    """
    acts = tool.kind in _BUILDERS and tool.kind != "think"
    if acts or tool.command or tool.diffs or tool.plan:
        return False
    choices = [each for each in options if each.kind == "allow_once"]
    choices = choices or [each for each in options if each.kind == "allow_always"]
    return len(choices) > 1 and not quirks.is_permission_profile(
        tool.raw_input, choices[0].option_id
    )


def _built(build: Callable[[ToolState, _Cutter], Payload], tool: ToolState) -> Payload:
    cut = _Cutter()
    payload = build(tool, cut)
    return evolve(payload, truncated=True) if cut.did_cut else payload
