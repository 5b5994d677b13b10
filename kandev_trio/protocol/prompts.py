"""What a prompt is made of, and how large it may be."""

import base64
from enum import StrEnum

from kandev_trio.protocol import limits
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.validation import check_text, utf8_size
from kandev_trio.protocol.values import value

CHECK_HAS_FAILED = "The work is not done yet: its check "
"""How the prompt begins that gives the agent a failed check."""
OUTPUT_IS_INVALID = "Your last message is not the JSON that was asked for: "
"""How the prompt begins that tells the agent why its typed answer was refused."""
STOPPED_AT_DENIAL = "You stopped because a request was denied: "
"""How the prompt begins that asks an agent to find another way."""
MERGE = "Merge the work into its target."
"""The prompt of a turn that is a merge. No agent gets it."""
NOT_MERGED = "Your work could not be merged: "
"""How the prompt begins that asks an agent to fix what has stopped a merge."""
DEFAULT_ATTEMPTS = 3
PROMPT_PREVIEW_CHARACTERS = 500
CONTINUATION = (
    "Your work on the request below was interrupted. Check what has been done already, "
    "then continue from there.\n\nThe request was:\n\n"
)


class Purpose(StrEnum):
    """What a prompt of our own is for, in the words that every face shows in its place."""

    CONTINUE = "the agent is asked to continue"
    TRY_AGAIN = "the agent is asked to try again"
    FAILED_CHECK = "the agent is given the failed check"
    INVALID_OUTPUT = "the agent is told what is wrong with its output"
    DENIAL = "the agent is asked to go on without what was denied"
    CHECK_AGAIN = "the check runs again"
    MERGE = "the work goes to its target"
    FIX = "the agent is told what has stopped the merge"


@value
class Attachment:
    """A file sent with a prompt. `data` is the text itself, or base64 for an image."""

    uri: str
    media_type: str
    data: str

    @property
    def is_image(self) -> bool:
        return self.media_type.startswith("image/")

    @property
    def size(self) -> int:
        return len(self.data) * 3 // 4 if self.is_image else len(self.data.encode())


def check_prompt(text: str, attachments: tuple[Attachment, ...]) -> None:
    """Raise InvalidRequest if the prompt is empty, too large, or has a malformed attachment."""
    if not text.strip():
        raise InvalidRequest("the prompt is empty")
    size = utf8_size(text, "the prompt")
    if size > limits.PROMPT_BYTES:
        raise InvalidRequest(f"the prompt has {size:,} bytes; the limit is 4 MiB")
    if len(attachments) > limits.ATTACHMENTS:
        raise InvalidRequest(
            f"the prompt has {len(attachments):,} attachments; the limit is {limits.ATTACHMENTS:,}"
        )
    for index, attachment in enumerate(attachments):
        _check_attachment(attachment, f"attachments.{index}")
    size += sum(attachment.size for attachment in attachments)
    if size > limits.PROMPT_WITH_ATTACHMENTS_BYTES:
        raise InvalidRequest(
            f"the prompt and its attachments have {size:,} bytes; the limit is 20 MiB"
        )


def _check_attachment(attachment: Attachment, what: str) -> None:
    # Not a validator of the class: prompts that are stored already must still load.
    check_text(attachment.uri, f"{what}.uri", limits.URI_CHARACTERS)
    check_text(attachment.media_type, f"{what}.media_type")
    if not attachment.is_image:
        utf8_size(attachment.data, f"{what}.data")
        return
    try:  # The `base64` command breaks its output into lines.
        base64.b64decode(attachment.data.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        raise InvalidRequest(f"{what}.data must be base64, since it is an image") from None


def with_instructions(instructions: str, text: str) -> str:
    """Put the instructions before a prompt, for an agent whose system prompt is closed to us."""
    return f"<instructions>\n{instructions}\n</instructions>\n\n{text}"
