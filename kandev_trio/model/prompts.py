"""What a prompt is made of, and how large it may be."""

from kandev_trio.model import limits
from kandev_trio.model.errors import InvalidRequest
from kandev_trio.model.values import value

PROMPT_PREVIEW_CHARACTERS = 500
CONTINUATION = (
    "Your work on the request below was interrupted. Check what has been done already, "
    "then continue from there.\n\nThe request was:\n\n"
)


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


def utf8_size(text: str, what: str) -> int:
    try:
        return len(text.encode())
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"{what} is not valid UTF-8 (at character {error.start})") from None


def check_prompt(text: str, attachments: tuple[Attachment, ...]) -> None:
    if not text.strip():
        raise InvalidRequest("the prompt is empty")
    size = utf8_size(text, "the prompt")
    if size > limits.PROMPT_BYTES:
        raise InvalidRequest(f"the prompt has {size:,} bytes; the limit is 4 MiB")
    size += sum(attachment.size for attachment in attachments)
    if size > limits.PROMPT_WITH_ATTACHMENTS_BYTES:
        raise InvalidRequest(
            f"the prompt and its attachments have {size:,} bytes; the limit is 20 MiB"
        )
