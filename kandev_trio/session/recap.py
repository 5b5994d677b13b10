"""What a new conversation is told of the work so far. It is cut from the journal, with no model."""

import attrs

from kandev_trio.protocol import limits
from kandev_trio.protocol.prompts import Attachment
from kandev_trio.protocol.records import PromptRecord
from kandev_trio.protocol.values import evolve

RECAP_BYTES = 16 * limits.KIB
PROMPT_BYTES = limits.KIB
"""For each earlier prompt."""
_PROMPTS_BYTES = 4 * limits.KIB
_ANSWER_BYTES = 3 * limits.KIB
_FILES_BYTES = 1536
_OUR_WORDS_BYTES = 1536
_GAP = "\n[...]\n"
_OPENING = "This work began in an earlier conversation, which cannot go on."
_GO_ON = (
    "Your work on the unfinished request was interrupted. Check what has been done already, "
    "then continue from there."
)
_SINCE_THEN = " Since that request, you have been told:\n\n"


@attrs.frozen(kw_only=True)
class History:
    """What a session has done."""

    prompts: tuple[str, ...] = ()
    """The person's latest, oldest first, each cut to `PROMPT_BYTES`."""
    last_answer: str = ""
    files_changed: tuple[str, ...] = ()


def with_recap(prompt: PromptRecord, history: History, *, attach_whole: bool) -> PromptRecord:
    """The prompt as the first of a new conversation.

    A request that no agent has had is never cut. With `attach_whole`, one that has to be cut to fit
    into the recap also goes along as a file.
    """
    request = prompt.request or prompt.continues or ""
    told_below = {cut(each or "", PROMPT_BYTES) for each in (request, prompt.continues)}
    earlier = [each for each in history.prompts if each not in told_below]
    parts = {
        "Earlier requests, oldest first": cut("\n\n".join(earlier), _PROMPTS_BYTES),
        "The last answer": cut(history.last_answer, _ANSWER_BYTES),
        "Changed files": cut("\n".join(history.files_changed), _FILES_BYTES),
    }
    room = RECAP_BYTES - _OUR_WORDS_BYTES - sum(len(part.encode()) for part in parts.values())
    parts["The unfinished request"] = shown = cut(request, room)
    sections = "".join(f"\n\n## {heading}\n\n{part}" for heading, part in parts.items() if part)
    text, attachments = prompt.text, prompt.attachments
    if prompt.continues:
        latest = f"{_SINCE_THEN}{prompt.continues}" if prompt.request else ""
        text = _GO_ON + latest + prompt.advice
    if attach_whole and shown != request:
        attachments += (Attachment(uri="request.md", media_type="text/plain", data=request),)
    text = f"<recap>\n{_OPENING}{sections}\n</recap>\n\n{text}"
    return evolve(prompt, text=text, attachments=attachments)


def cut(text: str, most_bytes: int) -> str:
    """Keep both ends of a text that is too long: a task is often at one, and its data between."""
    data = text.encode()
    if len(data) <= most_bytes:
        return text
    half = (most_bytes - len(_GAP)) // 2
    return data[:half].decode(errors="ignore") + _GAP + data[-half:].decode(errors="ignore")
