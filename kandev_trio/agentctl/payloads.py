"""Gives every agent's tool calls the same typed payloads."""

import re
import shlex
from collections.abc import Callable

import attrs

from kandev_trio.agentctl import quirks
from kandev_trio.agentctl.untrusted import at, first_text, text_at, texts_of
from kandev_trio.model import codec, limits
from kandev_trio.model.events import FINAL_TOOL_STATUSES
from kandev_trio.model.payloads import (
    Diff,
    EditPayload,
    FetchPayload,
    GenericPayload,
    MiscPayload,
    Payload,
    ReadPayload,
    SearchPayload,
    ShellPayload,
    SubagentPayload,
)
from kandev_trio.model.values import FrozenMap, Json, evolve, freeze

CUT_NOTE = "\n[cut at 256 KiB]"
_LEAVES_ITS_FOLDER = re.compile(r"(?:^|[{,])[/~]|\.\.")


@attrs.define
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
    cut_input: tuple[Json, bool] | None = None
    """`raw_input` frozen within its limit, and whether that cut it. Made once for each input."""

    @property
    def paths(self) -> tuple[str, ...]:
        named = (text_at(self.raw_input, key) for key in quirks.PATH_KEYS)
        return (*filter(None, named), *self.locations, *texts_of(list(self.diffs), "path"))

    @property
    def paths_read(self) -> tuple[str, ...] | None:
        """Every path that it names, if all it does is read or search files."""
        if self.kind not in ("read", "search") or self.diffs:
            return None
        if at(self.raw_input, "command") is not None:
            return None  # Codex calls some shell commands reads, by their look.
        globs = (text_at(self.raw_input, key) for key in ("pattern", "glob", "include"))
        if any(_LEAVES_ITS_FOLDER.search(glob) for glob in globs if glob):
            return None
        if self.kind == "search" and not self.paths and text_at(self.raw_input, "pattern"):
            return (".",)
        return self.paths or None

    @property
    def output(self) -> str:
        if self.streamed:
            return self.streamed
        if type(self.raw_output) is str and self.raw_output:
            return self.raw_output
        return self.text or first_text(self.raw_output, *quirks.OUTPUT_KEYS) or ""


class _Cutter:
    """Keeps fields within their limit, and remembers whether it had to cut."""

    did_cut = False

    def text(self, text: str) -> str:
        if len(text) * 4 > limits.TOOL_FIELD_BYTES:
            data = text.encode()
            if len(data) > limits.TOOL_FIELD_BYTES:
                self.did_cut = True
                room = limits.TOOL_FIELD_BYTES - len(CUT_NOTE)
                return data[:room].decode(errors="ignore") + CUT_NOTE
        return text

    def optional(self, text: str | None) -> str | None:
        return text and self.text(text)

    def input_of(self, tool: ToolState) -> Json:
        if tool.cut_input is None:
            cut = _Cutter()
            tool.cut_input = (cut.json(tool.raw_input), cut.did_cut)
        self.did_cut |= tool.cut_input[1]
        return tool.cut_input[0]

    def json(self, item: Json) -> Json:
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
    return EditPayload(path=_path(tool, cut), diffs=diffs, output=cut.text(tool.output))


def _shell(tool: ToolState, cut: _Cutter) -> Payload:
    words = at(tool.raw_input, "command")
    if type(words) is list and all(type(word) is str for word in words):
        command = shlex.join(words)
    elif tool.raw_input is None:
        command = tool.first_title  # Gemini has the command nowhere else.
    else:
        command = first_text(tool.raw_input, "command", "cmd") or ""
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
    url = cut.optional(text_at(tool.raw_input, "url"))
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
    parts = {"input": cut.input_of(tool), "output": cut.json(_result(tool))}
    return MiscPayload(details={"tool_kind": tool.kind, **parts})


def _generic(tool: ToolState, cut: _Cutter) -> Payload:
    return GenericPayload(input=cut.input_of(tool), output=cut.json(_result(tool)))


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
    """The tool's payload as it stands. Being a value, it shares nothing with `tool`."""
    build = _BUILDERS.get(tool.kind, _edit if tool.diffs else _generic)
    if build in (_misc, _generic) and quirks.starts_subagent(
        tool.kind, tool.first_title, tool.raw_input
    ):
        build = _subagent
    cut = _Cutter()
    payload = build(tool, cut)
    return evolve(payload, truncated=True) if cut.did_cut else payload
