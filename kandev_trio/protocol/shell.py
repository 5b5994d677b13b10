"""Reads a shell line: which commands it runs, and whether it does anything besides.

tree-sitter gives the structure. It is built for editors, so it is lenient, and in corners it splits
words and lines where bash does not. Each word and each gap between two nodes is therefore checked
against bash's own quoting rules, and a line on which the two disagree is not `certain`.
"""

import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING

import attrs

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

UNKNOWN = "\x01"
"""Stands for a word whose value only the shell knows: a glob, a variable or a substitution."""

Command = tuple[str, ...]

_QUOTED = r"""\\[^\n]|'[^']*+'|"(?:[^"\\$`]|\\[^\n])*+\""""
_WITHOUT_SUBSTITUTION = re.compile(rf"""(?:[^ \t\n\\'"$`;&|<>()]|{_QUOTED})++""")
_QUOTED_PART = re.compile(_QUOTED)
_EXPANDS = re.compile(r"[*?\[]|\{.*(?:,|\.\.)|(?:^|[=:])~", re.DOTALL)
_ESCAPE_IN_STRING = re.compile(r'\\([\\"$`])')
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")
_HIDDEN_COMMAND = re.compile(r"`|[$<>]\(")
_BETWEEN_WORDS = re.compile(rb"(?:\\\n)*+[ \t](?:[ \t]|\\\n)*+")
_BETWEEN_NODES = re.compile(rb"(?:(?:\\\n)*+[ \t\n](?:[ \t\n]|\\\n)*+)?")
_DUPLICATES_DESCRIPTOR = re.compile(r"\d?[<>]&[\d-]")

# These only say when commands run, and so do nothing themselves.
_STRUCTURE = {
    *("program", "list", "pipeline", "subshell", "compound_statement", "negated_command"),
    *("redirected_statement", "command", "comment", "&&", "||", "|", "|&", ";", "&", "!"),
    *("(", ")", "{", "}"),
}
# In these, the text between children is content and not white space.
_TEXT = {"string", "heredoc_body", "expansion", "translated_string"}
_INERT = {"raw_string", "ansi_c_string", "comment"}
_REDIRECTS = {"file_redirect", "herestring_redirect"}
# tree-sitter takes some keywords for a command's name, and their grammar for its arguments.
_KEYWORDS = {
    *("coproc", "function", "select", "if", "then", "elif", "else", "fi", "case", "esac", "in"),
    *("for", "while", "until", "do", "done", "{", "}", "!", "[[", "]]"),
}


@attrs.define
class ShellLine:
    """What a shell line does."""

    commands: list[Command] = attrs.field(factory=list)
    """Its simple commands at any depth, with their quotes removed."""
    plain: bool = True
    """It only runs `commands`: it has no substitution, assignment or redirection to a file."""
    certain: bool = True
    """It parses, so that `commands` are all that it runs."""


def read_line(text: str) -> ShellLine:
    """Read a line of bash. This never raises, and takes time in proportion to its length."""
    source = text.encode()
    root = _parser().parse(source).root_node
    line = ShellLine(certain=not (root.has_error or _CONTROL_CHARACTER.search(text)))
    line.certain &= not (source[: root.start_byte] + source[root.end_byte :]).strip()
    for node in _walk(root):
        line.certain &= _is_as_bash_reads_it(node, source)
        if node.type == "command":
            line.commands.append(tuple(_value(_text(word)) for word in _words(node)))
    line.plain = line.certain and _is_plain(root)
    return line


@cache
def _parser() -> "Parser":
    import tree_sitter
    import tree_sitter_bash

    return tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))


def _walk(root: "Node") -> Iterator["Node"]:
    todo = [root]
    while todo:  # No recursion: the line chooses the depth.
        yield (node := todo.pop())
        todo += reversed(node.children)


def _text(node: "Node") -> str:
    return (node.text or b"").decode(errors="replace")


def _words(command: "Node") -> list["Node"]:
    return [*command.children_by_field_name("name"), *command.children_by_field_name("argument")]


def _value(word: str) -> str:
    if not _WITHOUT_SUBSTITUTION.fullmatch(word) or _EXPANDS.search(_QUOTED_PART.sub("_", word)):
        return UNKNOWN
    return _QUOTED_PART.sub(lambda part: _unquote(part[0]), word)


def _unquote(part: str) -> str:
    if part[0] == '"':
        return _ESCAPE_IN_STRING.sub(r"\1", part[1:-1])
    return part[1:-1] if part[0] == "'" else part[1]


def _is_plain(root: "Node") -> bool:
    todo = [root]
    while todo:
        node = todo.pop()
        if node.type == "file_redirect":
            if not _DUPLICATES_DESCRIPTOR.fullmatch(_text(node)):
                return False
        elif node.type not in _STRUCTURE or _text(node).startswith("(("):
            return False
        elif node.type == "command":
            words = _words(node)
            if not all(_WITHOUT_SUBSTITUTION.fullmatch(_text(word)) for word in words):
                return False
            todo += set(node.children) - set(words)
        else:
            todo += node.children
    return True


def _is_as_bash_reads_it(node: "Node", source: bytes) -> bool:
    if node.type == "heredoc_body":
        return _heredoc_hides_nothing(node)
    if not node.children:
        return _leaf_hides_nothing(node, source)
    gaps = [source[left.end_byte : right.start_byte] for left, right in pairwise(node.children)]
    if node.type == "command":
        is_keyword = any(_text(name) in _KEYWORDS for name in _words(node)[:1])
        return not is_keyword and all(
            _BETWEEN_WORDS.fullmatch(gap) or (not gap and right.type in _REDIRECTS)
            for gap, right in zip(gaps, node.children[1:], strict=True)
        )
    if node.type == "command_substitution" and _text(node).startswith("`"):
        return "\\" not in _text(node)  # Between backticks, bash reads the text twice.
    if node.type in ("file_redirect", "heredoc_redirect"):
        # tree-sitter puts the arguments that follow a redirection inside it, where we miss them.
        destinations = node.children_by_field_name("destination")
        is_closing = any(child.type.endswith("&-") for child in node.children)
        if len(destinations) > (0 if is_closing else 1) or node.children_by_field_name("argument"):
            return False
    if node.type in ("redirected_statement", *_REDIRECTS) and any(
        b"\n" in gap.replace(b"\\\n", b"") for gap in gaps
    ):
        return False
    return node.type in _TEXT or all(map(_BETWEEN_NODES.fullmatch, gaps))


def _leaf_hides_nothing(leaf: "Node", source: bytes) -> bool:
    if leaf.type == "comment":  # In the middle of a word, a # is just a letter.
        return leaf.start_byte == 0 or source[leaf.start_byte - 1] in b" \t\n"
    if leaf.type in _INERT or not leaf.is_named:
        return True
    unescaped = re.sub(r"\\[^\n]", "_", _text(leaf))
    is_broken_word = leaf.type == "word" and re.search(r"[ \t\n;&|'\"]", unescaped)
    return not (is_broken_word or _HIDDEN_COMMAND.search(unescaped))


def _heredoc_hides_nothing(body: "Node") -> bool:
    siblings = body.parent.children if body.parent else []
    start = "".join(_text(each) for each in siblings if each.type == "heredoc_start")
    is_quoted = any(quote in start for quote in "'\"\\")
    return is_quoted or not _HIDDEN_COMMAND.search(_text(body))


POSIX_SHELLS = frozenset({"sh", "ash", "bash", "dash", "ksh", "zsh"})
"""The shells that expand `${NAME}`."""

SHELLS = POSIX_SHELLS | {"fish"}
