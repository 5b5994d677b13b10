"""Keeps keys and tokens out of errors and logs."""

import re
from collections.abc import Iterable, Mapping
from urllib.parse import parse_qsl, urlsplit

from kandev_trio.model.records import McpServer

MASK = "***"
_SHORTEST_SECRET = 6
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
# Group 1 is what introduces the secret, and stays.
_SECRET_SHAPES = re.compile(
    r"""(?x)
      (\b(?:sk|pk|rk)-) [\w-]{8,}
    | (\b(?:AIza|AKIA|gh[pousr]_|github_pat_|xox[a-z]-|ya29\.)) [\w.-]{12,}
    | (\beyJ) [\w-]{8,} \. [\w.-]{8,}
    | ((?i:\b(?:bearer|authorization:\ basic))\ ) [\w.~+/=-]{8,}
    | ((?i:api[_-]?key|[?&]key|token|secret|password)\\?["']?\ ?[:=]\ ?\\?["']?) [^\s"'&,\\]{6,}
    | (://[^\s/:@]{1,100}:) [^\s/@]{1,200} (?=@)
    """
)


def mask(text: str, secrets: Iterable[str] = ()) -> str:
    for secret in secrets:
        text = text.replace(secret, MASK)
    return _SECRET_SHAPES.sub(lambda found: found[found.lastindex or 0] + MASK, text)


def secrets_in(env: Mapping[str, str], servers: Iterable[McpServer]) -> list[str]:
    """The values that an agent was given and might print, longest first."""
    found = {text for name, text in env.items() if _SECRET_NAME.search(name)}
    for server in servers:
        found.update(server.env.values())
        found.update(word for text in server.headers.values() for word in text.split()[-1:])
        found.update(text for _, text in parse_qsl(urlsplit(server.url or "").query))
        for before, argument in zip(("", *server.args), server.args, strict=False):
            flag, _, text = argument.partition("=")
            if text and _SECRET_NAME.search(flag):
                found.add(text)
            elif before.startswith("-") and _SECRET_NAME.search(before):
                found.add(argument)
    return sorted((text for text in found if len(text) >= _SHORTEST_SECRET), key=len, reverse=True)
