"""Hypothesis strategies for what an agent may send: nearly right, and wrong in any place."""

from hypothesis import strategies as st

from kandev_trio.agentctl.tool_payloads import _BUILDERS
from kandev_trio.agentctl.updates import Normaliser

WORDS = st.sampled_from(
    [
        *("command", "path", "file_path", "pattern", "prompt", "description", "subagent_type"),
        *("output", "metadata", "todos", "exit_code", "content", "newString", "type", "text"),
        *("diff", "oldText", "newText", "terminal_output_delta", "data", "amount", "status"),
    ]
)
TEXT = WORDS | st.text(max_size=8)
SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | TEXT
JSON = st.recursive(
    SCALARS | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


def shaped(**fields):
    """An object with any of these fields, each either as given or any JSON."""
    return st.fixed_dictionaries({}, optional={key: each | JSON for key, each in fields.items()})


def few(items):
    return st.lists(items, max_size=2)


TEXT_BLOCK = st.fixed_dictionaries({"type": st.just("text"), "text": TEXT | JSON})
DIFF = st.fixed_dictionaries({"type": st.just("diff"), "path": TEXT, "oldText": JSON})
TOOL_FIELDS = shaped(
    title=TEXT,
    kind=st.sampled_from([*_BUILDERS, "other"]),
    status=st.sampled_from(["pending", "in_progress", "completed", "failed"]),
    rawInput=st.dictionaries(WORDS, JSON, max_size=3),
    rawOutput=shaped(output=TEXT, metadata=shaped(todos=few(shaped(content=TEXT)))),
    content=few(DIFF | shaped(content=TEXT_BLOCK)),
    locations=few(shaped(path=TEXT)),
    _meta=shaped(terminal_output_delta=shaped(data=TEXT)),
)
TOOL_CALL = st.builds(dict, TOOL_FIELDS, toolCallId=st.sampled_from("ab") | JSON)
OTHER_FIELDS = shaped(
    content=TEXT_BLOCK,
    entries=few(shaped(content=TEXT)),
    cost=shaped(amount=st.floats(), currency=TEXT),
    used=st.integers(),
    title=TEXT,
)
UPDATE = st.builds(
    dict, TOOL_CALL | OTHER_FIELDS, sessionUpdate=st.sampled_from(list(Normaliser._READERS)) | JSON
)
REQUEST = st.fixed_dictionaries(
    {"toolCall": TOOL_CALL | JSON, "options": few(st.builds(dict, optionId=TEXT, kind=JSON)) | JSON}
)
MESSAGE = st.one_of(
    st.builds(dict, method=st.just("session/update"), params=st.builds(dict, update=UPDATE | JSON)),
    st.builds(
        dict, id=JSON | st.integers(), method=st.just("session/request_permission"), params=REQUEST
    ),
    st.builds(
        dict, method=st.sampled_from(["$/cancel_request", "_auth/status_update"]), params=JSON
    ),
    st.builds(
        dict, id=st.just(1), result=shaped(stopReason=TEXT, usage=shaped(inputTokens=st.integers()))
    ),
    st.builds(dict, id=st.just(1), error=shaped(code=st.integers(), message=TEXT, data=JSON)),
    JSON,
)
