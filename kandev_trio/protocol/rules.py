"""The syntax of a permission rule: `KIND` or `KIND(PATTERN)`. `permissions` does the matching."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.payloads import PAYLOAD_KINDS
from kandev_trio.protocol.validation import check_text, shorten

if TYPE_CHECKING:  # Every command imports this module, so what few need is imported late.
    from pathspec import GitIgnoreSpec

PATH_KINDS = ("read", "edit", "search")
AGENTS_SETTINGS = (
    *(".claude", ".codex", ".gemini", ".opencode"),
    *("opencode.json", "opencode.jsonc", ".mcp.json"),
)
"""Through these an agent sets its own permissions or hooks."""
TAKE_A_VARIABLE = frozenset(
    {"read", "readarray", "mapfile", "getopts", "let"}
    | {"declare", "typeset", "local", "export", "readonly", "unset"}
)
"""These builtins take a variable's name. They assign to it, and run a `$(...)` in its subscript."""
SEPARATOR = "\0"
"""Joins the words of a command, and those of a pattern, to compare them."""

_CLAUDES_NAMES = {"bash": "shell", "webfetch": "fetch", "write": "edit"}
_CLAUDES_SPELLING = re.compile(r"\s*(?:mcp__|(?!(?:Shell|Fetch|Search)\b)[A-Z][a-z])")
_INDEXED_WORDS = 4


class Rule:
    """`text` is the rule as it was written. With no `pattern`, it fits all of its kind."""

    def __init__(self, text: str, kind: str, pattern: str | None = None) -> None:
        self.text, self.kind, self.pattern = text, kind, pattern


class ShellRule(Rule):
    """A rule for commands. Each of its globs is a pattern, split at its stars."""

    def __init__(self, text: str, pattern: str | None) -> None:
        from kandev_trio.protocol.shell import ASSIGNMENT

        spaced = pattern and re.sub(r"\s*:\*$", " *", pattern)
        super().__init__(text, "shell", spaced)
        words = shlex.split(spaced or "*")
        self.assignments = tuple(takewhile(ASSIGNMENT.match, words))
        self.words = tuple(words[len(self.assignments) :])
        glob = SEPARATOR.join(self.words)
        bare = glob.removesuffix(f"{SEPARATOR}*")
        self.globs = [each.split("*") for each in dict.fromkeys((glob, bare))]
        # `deploy:*` may well mean `deploy:prod` too.
        as_written = glob if spaced == pattern else f"{bare}:*"
        self.deny_globs = [*self.globs, *([as_written.split("*")] if as_written != glob else [])]
        literal = takewhile(lambda word: "*" not in word, as_written.split(SEPARATOR))
        self.start = tuple(literal)[:_INDEXED_WORDS]
        """The words with which every command that it fits begins."""


class PathRule(Rule):
    """A rule for files. `glob` starts at `base`: `/`, `~`, or `.` for the session's folder."""

    def __init__(self, text: str, kind: str, pattern: str) -> None:
        if pattern.startswith(("!", "#")) or ".." in pattern.split("/") or "\n" in pattern:
            raise ValueError(
                "the pattern cannot start with ! or #, or have .. or a line break in it"
            )
        pattern = pattern.removeprefix(".") if pattern.startswith("./") else pattern
        super().__init__(text, kind, pattern)
        self.base = pattern[0] if pattern.startswith(("//", "~/")) else "."
        self.glob = pattern if self.base == "." else pattern[1:]
        self.is_anywhere = "/" not in pattern.rstrip("/") or pattern.startswith("**/")
        parts = [part for part in self.glob.split("/") if part]
        self.names = frozenset(part.casefold() for part in parts)
        self.stem = "/".join(takewhile(lambda part: not re.search(r"[*?\[\\]", part), parts))
        """Its path as far as the first wildcard."""
        self.landmark = f"{self.base.rstrip('/')}/{self.stem}" if self.stem else None

    @cached_property
    def spec(self) -> "GitIgnoreSpec":
        from pathspec import GitIgnoreSpec

        return GitIgnoreSpec.from_lines([self.glob])

    @cached_property
    def in_any_case(self) -> list[re.Pattern[str]]:
        found = (getattr(each, "regex", None) for each in self.spec.patterns)
        return [re.compile(regex.pattern, re.IGNORECASE) for regex in found if regex]


class RuleList:
    """Allow rules or deny rules, arranged so that a request meets only those that may fit it."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._by_kind: dict[str, list[Rule]] = defaultdict(list)
        self._by_start: dict[tuple[str, ...], list[ShellRule]] = defaultdict(list)
        self._going_on: dict[tuple[str, ...], ShellRule] = {}
        for rule in map(parse_rule, texts):
            self._by_kind[rule.kind].append(rule)
            if isinstance(rule, ShellRule):
                self._by_start[rule.start].append(rule)
                for length in range(len(rule.start)):
                    self._going_on.setdefault(rule.start[:length], rule)

    def of_kind(self, kind: str) -> Sequence[Rule]:
        return self._by_kind.get(kind, ())

    def for_command(self, words: tuple[str, ...]) -> Iterator[ShellRule]:
        """The rules that may fit a command, the narrowest first."""
        for length in range(min(len(words), _INDEXED_WORDS), -1, -1):
            yield from self._by_start.get(words[:length], ())

    def going_on_from(self, words: tuple[str, ...]) -> ShellRule | None:
        """A rule that `for_command` would give only if more words followed these."""
        return self._going_on.get(words)


class Rules(NamedTuple):
    """The rules of one session, or of `config.toml`, which keeps them compiled."""

    allow: RuleList
    deny: RuleList
    landmarks: tuple[str, ...]
    """The paths in its deny rules, any of which may go through a link."""

    @classmethod
    def compile(cls, allow: Iterable[str], deny: Iterable[str]) -> "Rules":
        """Takes rules that have been checked, by this release or an earlier one."""
        denying = RuleList(deny)
        rules = (rule for kind in PATH_KINDS for rule in denying.of_kind(kind))
        landmarks = (rule.landmark for rule in rules if isinstance(rule, PathRule))
        return cls(RuleList(allow), denying, tuple(filter(None, landmarks)))


def parse_rule(text: str) -> Rule:
    """Read a rule, or raise a ValueError that says what is wrong with it."""
    found = re.fullmatch(r"([\w-]+)\s*(?:\((.*)\))?", text.strip(), re.DOTALL)
    if not found:
        raise ValueError("write KIND or KIND(PATTERN), such as shell(git commit *)")
    kind = _CLAUDES_NAMES.get(found[1].lower(), found[1].lower())
    if kind.startswith("mcp__"):
        raise ValueError("no rule names one MCP tool; `generic` matches them all")
    if kind not in PAYLOAD_KINDS:
        raise ValueError(f"the kind must be one of {', '.join(PAYLOAD_KINDS)}")
    pattern = found[2] and found[2].strip()
    if pattern == "":
        raise ValueError(f"the pattern is empty; for all of a kind, write just {found[1]}")
    if kind == "shell":
        return ShellRule(text, pattern)
    if pattern is None:
        return Rule(text, kind)
    if kind == "fetch":
        return Rule(text, kind, _host_pattern(pattern))
    if kind in PATH_KINDS:
        return PathRule(text, kind, pattern)
    raise ValueError(f"{kind} takes no pattern")


def _host_pattern(pattern: str) -> str:
    host = pattern.lower().removeprefix("domain:").strip().removesuffix(".")
    if not re.fullmatch(r"[a-z0-9*_-]+(?:\.[a-z0-9*_-]+)*", host):
        raise ValueError("the pattern must be a host name, such as *.python.org")
    return host


# Checks of the rules that people give.


class Sifted(NamedTuple):
    """A list of allow rules, sorted by what becomes of them. The bad ones come with the reason."""

    usable: tuple[str, ...]
    skipped: tuple[str, ...]
    refused: tuple[str, ...]

    @property
    def warning(self) -> str | None:
        listed = "".join(f"\n  {each}" for each in self.skipped)
        return f"skipping the allow rules that cannot be applied:{listed}" if listed else None


@lru_cache(maxsize=8)  # One request's list is checked, then stored, and then warned of.
def sift_allow_rules(texts: tuple[str, ...]) -> Sifted:
    """A mistake in our own spelling is refused. What else cannot be applied is only skipped."""
    usable, skipped, refused = [], [], []
    for text in texts:
        try:
            reason = _why_it_never_allows(_checked(text, allows=True))
        except ValueError as error:
            if _is_two_rules(text) or not _CLAUDES_SPELLING.match(text):
                refused.append(_invalid(text, error))
                continue
            reason = str(error)
        if reason:
            skipped.append(f"{shorten(text)!r}: {reason}")
        else:
            usable.append(text)
    return Sifted(tuple(usable), tuple(skipped), tuple(refused))


def check_allow_rules(texts: Sequence[str], what: str = "allow") -> None:
    """Raise InvalidRequest, naming them all, if any rules are to be refused."""
    for text in texts:
        check_text(text, what)
    _refuse(sift_allow_rules(tuple(texts)).refused, what)


def check_usable_allow_rule(text: str, what: str) -> None:
    """For a rule that is given alone, which it would be pointless to skip."""
    check_allow_rules([text], what)
    _refuse(sift_allow_rules((text,)).skipped, what)


def check_deny_rules(texts: Sequence[str], what: str = "deny") -> None:
    """Raise InvalidRequest, naming them all, if any rules cannot be applied."""
    refused = []
    for text in texts:
        check_text(text, what)
        try:
            _checked(text, allows=False)
        except ValueError as error:
            refused.append(_invalid(text, error))
    _refuse(refused, what)


def _invalid(text: str, error: ValueError) -> str:
    return f"{shorten(text)!r} is not a valid rule: {error}"


def _refuse(reasons: Sequence[str], what: str) -> None:
    if reasons:
        raise InvalidRequest(f"{what}: " + "\n  ".join(reasons))


def _checked(text: str, *, allows: bool) -> Rule:
    if _is_two_rules(text):
        raise ValueError("it is several rules written as one; give each by itself")
    rule = parse_rule(text)
    if allows and rule.kind == "question":
        raise ValueError("only a person answers a question")
    if isinstance(rule, ShellRule) and rule.pattern:
        _check_command(rule, rule.pattern)
    if isinstance(rule, PathRule):
        if not any(each.include for each in rule.spec.patterns):
            raise ValueError("the pattern is not one that .gitignore takes, or names no file")
        if allows and rule.base != ".":
            raise ValueError("an allow rule's path is within the session's folder")
    return rule


def _is_two_rules(text: str) -> bool:
    """Whether a name follows the bracket that closes the first rule, or a comma follows a name."""
    if re.match(r"\s*(?:shell|bash)\b", text, re.IGNORECASE):
        text = re.sub(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*\"""", "_", text)
    depth = 0
    for bracket in re.finditer(r"[()]", text):
        depth += 1 if bracket[0] == "(" else -1
        if depth == 0 and re.match(r"[\s,;]*[\w-]+\s*(?:[(,]|$)", text[bracket.end() :]):
            return True
    return bool(re.match(r"\s*[\w*-]+\s*,\s*\w", text))


def _check_command(rule: ShellRule, pattern: str) -> None:
    from kandev_trio.protocol.shell import UNKNOWN, read_line

    line = read_line(pattern)
    found = line.commands[0].words if line.plain and len(line.commands) == 1 else []
    pairs = zip(found, rule.words, strict=False)
    has_status = any(word == UNKNOWN and "$?" in given for word, given in pairs)
    if not found or len(found) != len(rule.words) or has_status or line.quoting:
        raise ValueError(
            "the pattern must be one command, with no operator, redirection or substitution, "
            "and no wildcard in an assignment; give each command a rule of its own"
        )


def _why_it_never_allows(rule: Rule) -> str | None:
    if isinstance(rule, ShellRule) and rule.words[0] in TAKE_A_VARIABLE:
        return "no rule allows a command that sets a variable"
    if isinstance(rule, PathRule) and ".git" in rule.names:
        return "no rule allows anything in .git"
    return None
