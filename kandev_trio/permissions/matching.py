"""Says which rule, if any, fits a permission request.

Doubt never allows: an allow rule must fit every part of a request for certain, while a deny rule
that only might fit is reported too. This runs on Trio's thread, so it parses nothing: agentctl has
read the request's command, and the rules come compiled.
"""

import fnmatch
import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import attrs

from kandev_trio.protocol.payloads import FetchPayload, ShellPayload
from kandev_trio.protocol.rules import (
    AGENTS_SETTINGS,
    PATH_KINDS,
    SEPARATOR,
    PathRule,
    Rule,
    Rules,
    ShellRule,
    sift_allow_rules,
)
from kandev_trio.protocol.shell import UNKNOWN, Command, without_timeout

if TYPE_CHECKING:
    from kandev_trio.protocol import link

# Libraries disagree about anything fancier, such as a user name or a backslash before the host.
_PLAIN_URL = re.compile(r"https?://[a-z0-9._-]+(?::\d+)?(?:[/?#]\S*)?", re.IGNORECASE)
_LONGEST_SUGGESTION = 200


@attrs.frozen
class Place:
    """Where a session works."""

    cwd: PurePath
    home: PurePath
    """Our own home, which holds the token."""

    def is_within(self, path: PurePath) -> bool:
        """Whether a resolved path lies under `cwd`, and does not reach our home."""
        reaches_home = _below(path, self.home) or _below(self.home, path)
        in_worktree = self.cwd.parent.is_relative_to(self.home / "worktrees")
        return path.is_relative_to(self.cwd) and (in_worktree or not reaches_home)


@attrs.frozen
class Denial:
    """A deny rule that fits. If not `certain`, the request cannot be read well enough to tell."""

    rule: str
    certain: bool


def denial(lists: Sequence[Rules], asked: "link.Asked", place: Place) -> Denial | None:
    """Return a deny rule that fits for certain, or else one that might."""
    doubtful = None
    for rule, fits in _denials(lists, asked, place):
        if fits:
            return Denial(rule.text, certain=True)
        if fits is None or asked.request.payload.truncated:
            doubtful = doubtful or Denial(rule.text, certain=False)
    return doubtful


def allowance(lists: Sequence[Rules], asked: "link.Asked", place: Place) -> str | None:
    """If these rules allow every part of the request, return the first part's rule."""
    payload = asked.request.payload
    rules = [rule for each in lists for rule in each.allow.of_kind(payload.kind)]
    # An agent can name a folder beside a command, which is as good as a `cd` before it.
    if not rules or payload.truncated or not _may_work_in(asked.works_in, place):
        return None
    parts: list[Rule | None]
    if isinstance(payload, ShellPayload):
        parts = [_rule_for_command(lists, each) for each in _commands_to_allow(asked, place)]
    elif payload.kind in PATH_KINDS:
        linked, paths = _settings_named_by_links(asked, place), _paths_to_allow(asked, place)
        parts = [_rule_for_path(rules, path, linked, asked, place) for path in paths]
    elif isinstance(payload, FetchPayload):
        parts = [next((rule for rule in rules if _fits_host(rule.pattern, payload.url)), None)]
    else:
        parts = [] if asked.runs_command else [rules[0]]
    return parts[0].text if parts and parts[0] and all(parts) else None


def suggestion(asked: "link.Asked", place: Place) -> str | None:
    """Return the narrowest rule that would allow this request, if there is a short one."""
    payload, pattern = asked.request.payload, None
    if isinstance(payload, ShellPayload):
        pattern = next(map(_spelt, _commands_to_allow(asked, place)), None)
    elif payload.kind in PATH_KINDS:
        pattern = next((f"/{path}" for path in _paths_to_allow(asked, place)), None)
    elif isinstance(payload, FetchPayload):
        pattern = _host(payload.url)
    # In a pattern these would mean more than they do in the request.
    if not pattern or len(pattern) > _LONGEST_SUGGESTION or re.search(r"[*?\[\\]", pattern):
        return None
    rule = f"{payload.kind}({pattern})"
    usable = sift_allow_rules((rule,)).usable if rule.isprintable() else ()
    return allowance([Rules.compile(usable, ())], asked, place)


def _denials(
    lists: Sequence[Rules], asked: "link.Asked", place: Place
) -> Iterator[tuple[Rule, bool | None]]:
    """Yield deny rules, each with whether it fits the request, or None if that cannot be told."""
    payload = asked.request.payload
    kinds = [payload.kind, "read"] if payload.kind == "search" else [payload.kind]
    paths = _paths_to_deny(asked, place)
    for rules in lists:
        if asked.runs_command or payload.kind == "shell":
            yield from _denials_of_script(rules, asked.script)
        for rule in (
            rule for kind in kinds if kind != "shell" for rule in rules.deny.of_kind(kind)
        ):
            if isinstance(rule, PathRule):
                yield rule, _denies_path(rule, paths, asked, place)
            else:
                yield rule, _fits_host(rule.pattern, getattr(payload, "url", None))


# Commands.


def _commands_to_allow(asked: "link.Asked", place: Place) -> list["link.Invocation"]:
    commands = asked.script.sure if asked.script else ()
    return [each for each in commands if not _may_work_in(each.leads_to, place)]


def _rule_for_command(lists: Sequence[Rules], command: "link.Invocation") -> Rule | None:
    for words in dict.fromkeys((command.words, without_timeout(command.words))):
        text = SEPARATOR.join(words)
        for rule in (rule for each in lists for rule in each.allow.for_command(words)):
            if rule.assignments == command.assignments and _fits_any(rule.globs, text):
                return rule
    return None


def _spelt(command: "link.Invocation") -> str:
    pairs = (each.partition("=") for each in command.assignments)
    assignments = "".join(f"{name}={shlex.quote(text)} " for name, _, text in pairs)
    return assignments + shlex.join(without_timeout(command.words))


def _denials_of_script(
    rules: Rules, script: "link.Script | None"
) -> Iterator[tuple[Rule, bool | None]]:
    if not (all_of_them := rules.deny.of_kind("shell")):
        return
    yield all_of_them[0], False if script and script.is_complete else None
    yield from ((rule, True) for rule in rules.deny.for_command(()) if rule.pattern is None)
    if script is None:
        return
    # `export` and `env` assign too, so an assignment counts wherever the line has it.
    assigned = set(script.assignments).union(*script.possible)
    for words in script.possible:
        text = SEPARATOR.join(words)
        known = words[: words.index(UNKNOWN)] if UNKNOWN in words else None
        for rule in rules.deny.for_command(words):
            is_assigned = assigned.issuperset(rule.assignments)
            if _fits_any(rule.deny_globs, text):
                yield rule, is_assigned or (None if UNKNOWN in assigned else False)
            elif known is not None and _may_fit(rule, known):
                yield rule, None
        if known is not None and (longer := rules.deny.going_on_from(known)):
            yield longer, None


def _may_fit(rule: ShellRule, known: Command) -> bool:
    """Whether the rule fits some command that begins with these words."""
    text = SEPARATOR.join(known)
    return any(
        start.startswith(text) or (rest and text.startswith(start))
        for start, *rest in rule.deny_globs
    )


def _fits_any(globs: list[list[str]], text: str) -> bool:
    return any(_fits(pieces, text) for pieces in globs)


def _fits(pieces: list[str], text: str) -> bool:
    """Only `*` is special: it fits any text, of any number of words. So nothing needs a regex."""
    if len(pieces) == 1:
        return text == pieces[0]
    at, end = len(pieces[0]), len(text) - len(pieces[-1])
    if at > end or not (text.startswith(pieces[0]) and text.endswith(pieces[-1])):
        return False
    for piece in pieces[1:-1]:
        if (at := text.find(piece, at, end)) < 0:
            return False
        at += len(piece)
    return True


# Paths.


def _below(path: PurePath, folder: PurePath) -> str | None:
    """The way from a folder to a path in it, whatever their case, which a Mac's disk ignores."""
    depth = len(folder.parts)
    is_inside = "/".join(path.parts[:depth]).casefold() == "/".join(folder.parts).casefold()
    return ("/".join(path.parts[depth:]) or ".") if is_inside else None


def _paths_to_allow(asked: "link.Asked", place: Place) -> list[str]:
    """List the paths relative to the session's folder, or none if no rule may allow them all."""
    paths = _touched(asked) or ()
    if not _may_allow(paths, place):
        return []
    return [str(PurePath(path).relative_to(place.cwd)) for path in paths]


def _touched(asked: "link.Asked") -> tuple[str, ...] | None:
    """Return the resolved paths that a file tool touches, or None if they cannot be told."""
    return asked.real_paths if asked.request.payload.kind == "edit" else asked.reads_only


def _named(asked: "link.Asked", place: Place) -> list[PurePath]:
    return [PurePath(posixpath.normpath(place.cwd / path)) for path in asked.request.paths]


def _may_allow(paths: tuple[str, ...], place: Place) -> bool:
    """Whether the paths are all in the session's folder, but outside any `.git`."""
    return all(
        place.is_within(PurePath(path)) and ".git" not in path.casefold().split("/")
        for path in paths
    )


def _may_work_in(folders: tuple[str, ...] | None, place: Place) -> bool:
    if folders is None or not _may_allow(folders, place):
        return False
    return not any(_settings_in(PurePath(folder), place) for folder in folders)


def _settings_in(path: PurePath, place: Place) -> set[str]:
    """Those of `AGENTS_SETTINGS` that a path in the session's folder goes through."""
    return set((_below(path, place.cwd) or "").casefold().split("/")).intersection(AGENTS_SETTINGS)


def _settings_named_by_links(asked: "link.Asked", place: Place) -> set[str]:
    real = set(asked.real_paths or ())
    links = (path for path in _named(asked, place) if str(path) not in real)
    return {name for path in links for name in _settings_in(path, place)}


def _rule_for_path(
    rules: list[Rule], path: str, linked: set[str], asked: "link.Asked", place: Place
) -> Rule | None:
    """A rule allows an agent's own settings only by name, whichever end of a link has that."""
    real = place.cwd / path
    guarded = _settings_in(real, place) | linked
    for name in AGENTS_SETTINGS:
        if name in asked.landmarks and _below(real, PurePath(asked.landmarks[name])):
            guarded.add(name)
    spellings = _spellings(path, may_be_folder=asked.request.payload.kind != "edit")
    for rule in rules:
        if isinstance(rule, PathRule):
            if guarded <= rule.names and any(map(rule.spec.match_file, spellings)):
                return rule
        elif not guarded:
            return rule
    return None


def _spellings(path: str, *, may_be_folder: bool) -> list[str]:
    path = path.replace("\n", UNKNOWN)  # Unlike git, pathspec stops at a line break.
    # `src/**` and `src/` fit a folder only by what is in it.
    return [path, f"{path}/{UNKNOWN}".removeprefix("./")] if may_be_folder else [path]


def _paths_to_deny(asked: "link.Asked", place: Place) -> list[PurePath]:
    """Each path as it is named and as it resolves."""
    real = map(PurePath, (*(asked.real_paths or ()), *(_touched(asked) or ())))
    return list(dict.fromkeys((*_named(asked, place), *real)))


def _denies_path(
    rule: PathRule, paths: list[PurePath], asked: "link.Asked", place: Place
) -> bool | None:
    """Try each path from the rule's base, and by way of the rule's own links."""
    base = {".": str(place.cwd), "/": "/", "~": asked.user_home}[rule.base]
    if base is None:
        return None
    landmark = asked.landmarks.get(rule.landmark or "")
    folder, leads_to = PurePath(base), PurePath(landmark) if landmark else None
    for path in paths:
        ways = [_below(path, folder)]
        if rule.is_anywhere and not ways[0]:
            ways.append(_below(path, PurePath("/")))
        if leads_to and (rest := _below(path, leads_to)):
            ways.append(str(PurePath(rule.stem, rest)))
        for each in (each for way in ways if way for each in _spellings(way, may_be_folder=True)):
            if rule.spec.match_file(each) or any(it.search(each) for it in rule.in_any_case):
                return True
    return False if _touched(asked) else None


# Hosts.


def _host(url: str | None) -> str | None:
    host = urlsplit(url).hostname if url and _PLAIN_URL.fullmatch(url) else None
    return host and host.rstrip(".")


def _fits_host(pattern: str | None, url: str | None) -> bool | None:
    if pattern is None:
        return True
    return fnmatch.fnmatchcase(host, pattern) if (host := _host(url)) else None
