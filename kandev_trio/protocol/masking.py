"""Keeps keys and tokens out of errors and logs."""

import re
from collections.abc import Iterable, Iterator, Mapping

from kandev_trio.protocol.mcp import McpServer

MASK = "***"
_SHORTEST_SECRET = 6
_SHORTEST_UNMISTAKABLE_SECRET = 12
_SECRET_NAME = re.compile(
    r"KEYS?(?![A-Z])|TOKEN|SECRET|PASSW|CREDENTIAL|AUTH(?![A-Z])|AUTHORIZATION|COOKIE"
    r"|_(?:PAT|PASS)$",
    re.I,
)
# Unlike JIRA_PROJECT_KEY or TOKEN_URL, a name that ends so can hold nothing but a secret.
_CERTAIN_NAME = re.compile(r"(API.?KEY|TOKEN|SECRET|PASSWORD|AUTHORIZATION|COOKIE)$", re.I)
_RANDOM_LOOKING = re.compile(r"(?=.*\d)(?=.*[a-z])[\w+=-]+", re.I)
_HEADER_ARGUMENT = re.compile(r"([\w-]+): ?(?:\S+ )?(\S+)")
_URL_PASSWORD = re.compile(r"://[^\s/:@]*:([^\s/@]+)@")
_URL_PARAMETER = re.compile(r"[?&]([\w.-]+)=([^\s&#]+)")
# Group 1 is what introduces the secret, and stays.
_SECRET_SHAPES = re.compile(
    r"""(?x)
      (\b(?:sk|pk|rk)-) [\w-]{8,}
    | (\b(?:AIza|AKIA|gh[pousr]_|github_pat_|xox[a-z]-|ya29\.)) [\w.-]{12,}
    | (\beyJ) (?:(?!-eyJ)[\w-]){8,} \. [\w.-]{8,}  # Or a run of starts takes quadratic time.
    | ((?i:\b(?:bearer|authorization:\ basic))\ ) (?![a-z]{1,15}\.?(?![\w.~+/=-])) [\w.~+/=-]{8,}
    | ((?i:api[_-]?key|[?&]key|token(?!:\ [a-z]{1,15}(?![\w-]))|secret|password)
       \\?["']?\ ?[:=]\ ?\\?["']?) [^\s"'&,\\]{6,}
    | (://[^\s/:@]{1,100}:) [^\s/@]{1,200} (?=@)
    """
)


def mask(text: str, secrets: Iterable[str] = ()) -> str:
    """Replace each of `secrets`, and whatever has the shape of a key or token, with `MASK`."""
    for secret in secrets:
        text = text.replace(secret, MASK)
    return _SECRET_SHAPES.sub(lambda found: found[found.lastindex or 0] + MASK, text)


def secrets_in(env: Mapping[str, str], servers: Iterable[McpServer]) -> list[str]:
    """The values that an agent was given and might print in an error, longest first."""
    found = {text for name, text in env.items() if _SECRET_NAME.search(name)}
    for server in servers:
        found.update(text for _, text in _settings(server))
    return _longest_first(found, _SHORTEST_SECRET)


def mcp_secrets(servers: Mapping[str, McpServer]) -> list[str]:
    """The MCP credentials to mask in everything that an agent sends, longest first.

    Stricter than `secrets_in`, because masking an ordinary word would corrupt the transcript.
    """
    found = {
        text
        for server in servers.values()
        for name, text in _settings(server)
        if _CERTAIN_NAME.search(name)
        or (_SECRET_NAME.search(name) and _RANDOM_LOOKING.fullmatch(text))
    }
    return _longest_first(found, _SHORTEST_UNMISTAKABLE_SECRET)


def _settings(server: McpServer) -> Iterator[tuple[str, str]]:
    """Each value that may be a secret, with its name."""
    yield from server.env.items()
    # A variable such as HOME, filled into a path, is no secret.
    yield from (each for each in server.variables.items() if _SECRET_NAME.search(each[0]))
    yield from ((name, word) for name, text in server.headers.items() for word in text.split()[-1:])
    for text in (server.url or "", *server.args, *server.env.values()):
        yield from (("password", found) for found in _URL_PASSWORD.findall(text))
        yield from _URL_PARAMETER.findall(text)
    for before, argument in zip(("", *server.args), server.args, strict=False):
        flag, _, text = argument.partition("=")
        if (header := _HEADER_ARGUMENT.fullmatch(argument)) and _SECRET_NAME.search(header[1]):
            yield header[1], header[2]
        elif text and _SECRET_NAME.search(flag):
            yield flag, text
        elif before.startswith("-") and "=" not in before and _SECRET_NAME.search(before):
            yield before, argument


def _longest_first(texts: set[str], shortest: int) -> list[str]:
    return sorted((text for text in texts if len(text) >= shortest), key=len, reverse=True)
