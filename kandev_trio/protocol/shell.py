"""Reads a line of bash: which commands it runs, and whether it does anything besides.

It goes through the text once, and never guesses. At a syntax error, or at a corner that shells read
in different ways, it stops, and the line is not `certain`. Parsers that are built for editors are
lenient just there, and take quadratic time over a here-document.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import attrs

from kandev_trio.protocol import limits

Command = tuple[str, ...]

UNKNOWN = "\x01"
"""Stands for words whose value only the shell knows: a glob, a variable or a substitution."""


class OneWord(str):
    """An `UNKNOWN` that the shell will not split, such as `"$X"`."""

    __slots__ = ()


POSIX_SHELLS = frozenset({"sh", "ash", "bash", "dash", "ksh", "zsh"})
"""The shells that expand `${NAME}`."""

SHELLS = POSIX_SHELLS | {"fish"}

ASSIGNMENT = re.compile(r"[A-Za-z_]\w*+\+?=", re.ASCII)

HAS_OLD_BASH = sys.platform == "darwin"
"""A Mac's `bash` and `sh` are bash 3.2, which sees no here-document as it looks for a `)`."""

_DEEPEST = 20
_PAIR = re.compile(r"""(?<!\\)\(((?:[^()'"`\\#\n]|`[^()'"`\\#\n]*+`|(?<!\s)#)*+)\)""")
_HIDES_A_BRACKET = re.compile(r"""[('"`\\#]""")
_DURATION = re.compile(r"[0-9]++(?:\.[0-9]++)?[smhd]?")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")
# A line may be continued between words, but not inside a word or an operator.
_SPACE = re.compile(r"(?:(?:\\\n)*+[ \t](?:[ \t]|\\\n)*+)?(?:#[^\n]*+)?")
_OPERATOR = re.compile(r"&&|\|\||\|&|;;&|;;|;&|[;|\n]|&(?!>)")
_REDIRECTION = re.compile(r"([0-9]{0,4}|\{\w++\})(<<<|<<-|<<|<>|<&|>&|>>|>\||&>>?|[<>](?!\())")
_WORD_ENDS = r"(?=[\n;&|)]|(?:\\\n)*+[ \t]|[<>](?!\()|\Z)"
_WORD_END = re.compile(_WORD_ENDS)
_KEYWORD = re.compile(
    r"(?:if|then|elif|else|fi|while|until|do|done|for|select|in|case|esac|function|coproc"
    rf"|[{{}}!]|\[\[|\]\])(?:{_WORD_ENDS}|(?=\())"
)
_CLOSERS = {"(": ")", "{": "}", "if": "fi", "do": "done", "case": "esac"}
_NO_PARAMETERS = re.compile(r"\([ \t]*+\)")
_TEST_OPERATOR = re.compile(r"&&|\|\|?|[<>](?![<>(&|])|[()]")
_DELIMITER = re.compile(rf"""(?:'([^'\n\t\\]++)'|"([^"\n\t\\$`]++)"|(\\?[\w.-]++)){_WORD_ENDS}""")
_LINE = re.compile(r"[^\n]*+")
_CONTINUED_LINE = re.compile(r"(?:[^\\\n]++|\\.)*+", re.DOTALL)
_QUOTES_A_TEXT = re.compile(
    r"""[ \t\n]*+cat[ \t]*+<<-?[ \t]*+(?:'[^']++'|"[^"]++"|\\[\w.-]++)[ \t]*+\n"""
)

_UNQUOTED = re.compile(r"""[^ \t\n\\'"$`;&|<>()]++""")
_QUOTED = re.compile(r"\\([^\n])|'([^']*+)'")
_IN_STRING = re.compile(r'(?:[^"\\$`]++|\\.)++', re.DOTALL)
_ESCAPE_IN_STRING = re.compile(r'\\(?:\n|([\\"$`]))')
_IN_DOCUMENT = re.compile(r"(?:[^\\$`]++|\\.|\$\$|\$(?![({\[]))++", re.DOTALL)
_IN_BRACES = re.compile(r"""(?:[^{}"'\\$`<>]++|[<>](?!\()|\\[^\n]|'[^'"$`\\{}()]*+')++""")
_IN_ARITHMETIC = re.compile(r"""(?:[^()"'\\$`#]|(?<=\w)#)++""")
_PARAMETER = re.compile(r"\$(?:[A-Za-z_]\w*+|[0-9$!#*@-])", re.ASCII)
_ANSI_STRING = re.compile(r"\$'(?:[^'\\]++|\\[^'])*+'")  # dash ends it at an escaped quote.
_BACKTICKS = re.compile(r"`([^`\\]*+)`")  # With a backslash, bash reads the text twice.
_SPLITS = re.compile(r"[*?]|\[(?!\Z)|.\[|\A[^{]*+\{.*(?:,|\.\.)", re.DOTALL)
_TILDE = re.compile(r"(?:\A|[=:])~")


@attrs.define(eq=False)
class SimpleCommand:
    """One command of a line, with its quotes removed."""

    is_chained: bool
    """Only `&&` comes before it, so it runs only if all the earlier ones have succeeded."""
    assignments: list[str] = attrs.field(factory=list)
    words: list[str] = attrs.field(factory=list)
    inputs: list[str] = attrs.field(factory=list)
    """For each redirection of its input, the text that it gives, with `UNKNOWN` for the rest."""
    piped_from: "SimpleCommand | None" = None

    @property
    def stdin(self) -> str:
        """What it is fed, as far as the line shows that."""
        command = self
        while not command.inputs and command.piped_from and command.piped_from.words == ["cat"]:
            command = command.piped_from
        return command.inputs[0] if len(command.inputs) == 1 else UNKNOWN


@attrs.define
class ShellLine:
    """What a shell line does."""

    commands: list[SimpleCommand] = attrs.field(factory=list)
    """Its simple commands at any depth."""
    quoting: list[SimpleCommand] = attrs.field(factory=list)
    """Apart from those, each `cat` that only makes a word of a quoted here-document."""
    plain: bool = True
    """It only runs `commands`: nothing else in it can run a program or write a file."""
    certain: bool = True
    """It parses, so that `commands` are all that it runs."""


class Unreadable(Exception):
    """Nothing can be said of the rest of the line."""


@attrs.define
class Budget:
    """Bounds the work on one request, however often its parts wrap one another."""

    commands: int = limits.COMMANDS_IN_LINE
    words: int = limits.WORDS_IN_LINE
    characters: int = 16 * limits.TOOL_FIELD_BYTES

    def spend(self, *, commands: int = 0, words: int = 0, characters: int = 0) -> None:
        """Raises Unreadable once it is used up."""
        self.commands -= commands
        self.words -= words
        self.characters -= characters
        if min(self.commands, self.words, self.characters) < 0:
            raise Unreadable


def read_line(text: str, budget: Budget | None = None) -> ShellLine:
    """Read a line of bash. This never raises, and takes time in proportion to its length."""
    line = ShellLine(certain=not _CONTROL_CHARACTER.search(text))
    try:
        _Reader(text, line, budget or Budget()).read_list()
    except Unreadable:
        line.certain = False
    line.plain &= line.certain
    return line


def without_timeout(words: Command) -> Command:
    """The command behind any `timeout N`."""
    at = 0
    while len(words) > at + 2 and words[at] == "timeout" and _DURATION.fullmatch(words[at + 1]):
        at += 2
    return words[at:]


def _require(condition: object) -> None:
    if not condition:
        raise Unreadable


def _suits_old_bash(inside: str, *, is_quoted: bool, is_last: bool) -> bool:
    """Whether nothing more runs if brackets and quotes in a here-document move the end of `$(`.

    `is_last` says that no `)` follows, so that to miss the true end is a syntax error.
    """
    if "\\\n" in inside:  # It joins these lines, which may then spell the delimiter.
        return False
    unpaired = _PAIR.sub(r"_\1_", _PAIR.sub(r"_\1_", inside))
    _, may_end_early, rest = unpaired.partition(")")
    if may_end_early and (not is_quoted or re.search(r'["$`\\]', rest)):
        return False
    return is_last or not _HIDES_A_BRACKET.search(re.sub(r"'\w++'", "", unpaired))


class _Document(NamedTuple):
    """A here-document whose text begins on the next line."""

    delimiter: str
    is_quoted: bool
    strips_tabs: bool
    feeds: list[str]


class _Reader:
    """Moves through one text, and adds what it finds to `line`."""

    def __init__(self, text: str, line: ShellLine, budget: Budget, depth: int = 0) -> None:
        budget.spend(characters=len(text))
        self._text, self._line, self._budget, self._depth = text, line, budget, depth
        self._at = 0
        self._documents: list[_Document] = []
        self._is_chained = True
        self._in_substitution = False

    def _sees(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        return pattern.match(self._text, self._at)

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def _skip(self, text: str) -> bool:
        if found := self._text.startswith(text, self._at):
            self._at += len(text)
        return found

    def _next(self) -> str:
        """Skip blanks and a comment, and return the next character, or "" at the end."""
        self._take(_SPACE)
        return self._text[self._at : self._at + 1]

    def _next_on_any_line(self) -> str:
        while self._next() == "\n":
            self._at += 1
            self._read_documents()
        return self._next()

    @contextmanager
    def _deeper(self) -> Iterator[None]:
        self._budget.spend(words=1)
        self._depth += 1
        _require(self._depth <= _DEEPEST)
        yield
        self._depth -= 1

    # Commands.

    def read_list(self, end: str = "") -> None:
        """Read commands up to `end`, which is `)`, or "" for the end of the text."""
        closers: list[str] = []
        last: SimpleCommand | None = None
        piped_from, has_command, needs_command = None, False, False
        while (character := self._next()) and (character != end or closers):
            if character == "\n":
                self._next_on_any_line()
                self._is_chained &= not has_command
                has_command = False
            elif found := self._take(_OPERATOR):
                if found[0] in (";;", ";&", ";;&"):
                    _require(closers[-1:] == ["esac"])
                    self._read_patterns()
                else:
                    _require(has_command)
                self._is_chained &= found[0] == "&&"
                piped_from = last if found[0] == "|" else None
                has_command, needs_command = False, found[0] in ("&&", "||", "|", "|&")
            elif character in "()" or self._sees(_KEYWORD):
                self._is_chained = False
                has_command = self._read_keyword(closers)
                last, piped_from, needs_command = None, None, False
            else:
                last = self._read_command(piped_from)
                _require(not (has_command and last.words))  # Only redirections may follow a `)`.
                has_command = not self._take(_NO_PARAMETERS)
                if not has_command:  # That was the name of a function.
                    _require(len(last.words) == 1)
                    self._line.plain = False
                    self._line.commands.remove(last)
                piped_from, needs_command = None, False
        _require(character == end and not (closers or needs_command or self._documents))
        self._at += len(end)

    def _read_keyword(self, closers: list[str]) -> bool:
        """Read a keyword or a bracket with what belongs to it. Return whether a command ends."""
        self._budget.spend(words=1)
        found = self._sees(_KEYWORD)
        keyword = found[0] if found else self._text[self._at]
        self._at += len(keyword)
        _require(keyword not in ("coproc", "in", "]]"))
        self._line.plain &= keyword in ("(", ")", "{", "}", "!")
        if keyword in _CLOSERS.values():
            _require(closers and closers.pop() == keyword)
            return True
        if keyword == "(" and self._skip("("):
            self._read_arithmetic()
            return True
        if keyword == "[[":
            self._read_test()
            return True
        if keyword in _CLOSERS:
            closers.append(_CLOSERS[keyword])
        if keyword in ("case", "for", "select", "function"):
            return self._read_heading(keyword)
        return False

    def _read_heading(self, keyword: str) -> bool:
        """Read the words after one of these keywords, which are no command."""
        if self._next() == "(" and keyword == "for":
            return False
        self._read_word()
        self._next_on_any_line()
        if keyword == "function":
            self._take(_NO_PARAMETERS)
            return False
        if (found := self._sees(_KEYWORD)) and found[0] == "in":
            self._skip("in")
            if keyword == "case":
                self._read_patterns()
                return False
            while self._next() not in (";", "\n"):
                self._read_word()
        _require(keyword != "case")
        return True

    def _read_patterns(self) -> None:
        self._next_on_any_line()
        if (found := self._sees(_KEYWORD)) and found[0] == "esac":
            return
        self._skip("(")
        while self._next():
            self._read_word()
            if self._next() != "|":
                break
            self._at += 1
        _require(self._skip(")"))

    def _read_test(self) -> None:
        depth = 0
        while True:
            before = self._at
            self._next()
            _require("#" not in self._text[before : self._at])  # A regex has no comments.
            if found := self._take(_TEST_OPERATOR):
                depth += {"(": 1, ")": -1}.get(found[0], 0)
            elif (found := self._take(_KEYWORD)) and found[0] == "]]":
                return _require(depth == 0)
            elif not found:
                self._read_word()

    def _read_command(self, piped_from: SimpleCommand | None) -> SimpleCommand:
        self._budget.spend(commands=1)
        command = SimpleCommand(self._is_chained, piped_from=piped_from)
        self._line.commands.append(command)
        may_have_words = is_at_start = True
        while self._next() not in ("", "(", ")") and not self._sees(_OPERATOR):
            if found := self._take(_REDIRECTION):
                self._read_redirection(command, found[1], found[2])
                may_have_words &= not found[2].startswith("&")  # For dash, the `&` ends a command.
                self._is_chained &= may_have_words
                continue
            _require(may_have_words and not (is_at_start and self._sees(_KEYWORD)))
            is_assignment = not command.words and self._sees(ASSIGNMENT)
            word = self._read_word()
            (command.assignments if is_assignment else command.words).append(word)
            is_at_start &= bool(is_assignment) or word in ("time", "-p", "--")
        _require(self._next() != "(" or self._sees(_NO_PARAMETERS))
        if command.assignments and (UNKNOWN in command.assignments or not command.words):
            self._line.plain = False
        return command

    def _read_redirection(self, command: SimpleCommand, descriptor: str, operator: str) -> None:
        is_stdin = not descriptor.strip("0") and (descriptor or operator.startswith("<"))
        feeds = command.inputs if is_stdin else []
        _require(not (descriptor and operator.startswith("&")))
        self._line.plain &= len(descriptor) <= 1
        self._next()
        if operator in ("<<", "<<-"):
            found = self._take(_DELIMITER)
            if not found:
                raise Unreadable
            self._budget.spend(words=1)
            delimiter = found[1] or found[2] or found[3].removeprefix("\\")
            self._documents.append(
                _Document(delimiter, delimiter != found[0], operator == "<<-", feeds)
            )
            return
        is_duplicate = operator in ("<&", ">&")
        _require(not self._sees(_REDIRECTION))
        if is_duplicate and self._skip("-"):
            _require(self._sees(_WORD_END))  # Or bash begins another word here.
            target = "-"
        else:
            target = self._read_word()
        feeds.append(target if operator == "<<<" else UNKNOWN)
        if is_duplicate:
            self._line.plain &= bool(re.fullmatch(r"[0-9-]", target))
        else:
            self._line.plain &= operator != "<<<" and target == "/dev/null"

    def _read_documents(self) -> None:
        documents, self._documents = self._documents, []
        for document in documents:
            text = "".join(self._lines_of(document))
            if not document.is_quoted:
                self._line.plain = False
                inner = _Reader(text, self._line, self._budget, self._depth)
                while inner._take(_IN_DOCUMENT) or inner._read_expansion() is not None:
                    pass
                _require(inner._at == len(text))
                text += UNKNOWN if re.search(r"[$`\\]", text) else ""
            document.feeds.append(text)

    def _lines_of(self, document: _Document) -> Iterator[str]:
        pattern = _LINE if document.is_quoted else _CONTINUED_LINE
        while found := self._take(pattern):
            line = found[0].replace("\\\n", "")
            line = line.lstrip("\t") if document.strips_tabs else line
            has_more = self._skip("\n")
            if line == document.delimiter:
                return _require("\n" not in found[0])
            # In a substitution, bash also ends it at a line like `EOF)`.
            may_end = self._in_substitution and line.startswith(document.delimiter) and ")" in line
            _require(has_more and not may_end)
            yield line + "\n"

    # Words.

    def _read_word(self) -> str:
        """Return its value, or `UNKNOWN`."""
        self._budget.spend(words=1)
        start, parts, unquoted, splits = self._at, [], [], False
        while not self._sees(_WORD_END):
            if found := self._take(_UNQUOTED):
                parts.append(found[0])
                unquoted.append(found[0])
                continue
            if self._text[self._at] == "(" and not ASSIGNMENT.fullmatch(
                self._text, start, self._at
            ):
                break
            unquoted.append("_")
            if found := self._take(_QUOTED):
                parts.append(found[1] or found[2])
            elif self._skip('"'):
                parts.append(self._read_string())
            elif self._skip("<(") or self._skip(">("):
                parts.append(self._read_substitution(is_quoted=False))
            elif self._take(_ANSI_STRING):
                self._line.plain = False
                parts.append(UNKNOWN)
            elif (part := self._read_expansion()) is not None:
                parts.append(part)
                splits |= part == UNKNOWN
            elif self._skip("("):
                parts.append(self._read_array())
            else:
                raise Unreadable
        _require(self._at > start)
        word, skeleton = "".join(parts), "".join(unquoted)
        if splits or _SPLITS.search(skeleton):
            return UNKNOWN
        if UNKNOWN in word or _TILDE.search(skeleton):
            return UNKNOWN if "@" in self._text[start : self._at] else OneWord(UNKNOWN)
        return word

    def _read_string(self) -> str:
        """Read up to the closing double quote."""
        parts = []
        while not self._skip('"'):
            if found := self._take(_IN_STRING):
                parts.append(_ESCAPE_IN_STRING.sub(r"\1", found[0]))
            elif (part := self._read_expansion(is_quoted=True)) is not None:
                parts.append(part)
            else:
                raise Unreadable
        return "".join(parts)

    def _read_array(self) -> str:
        self._line.plain = False
        with self._deeper():
            while self._next_on_any_line() != ")":
                start = self._at
                self._read_word()
                # Inside a subscript, blanks and `#` are not what they seem.
                _require(self._text[start] != "[" or "]=" in self._text[start : self._at])
        _require(self._skip(")") and self._sees(_WORD_END))
        return UNKNOWN

    def _read_expansion(self, *, is_quoted: bool = False) -> str | None:
        """If a `$` or a backtick is next, read what it begins, and return its value."""
        if not self._text.startswith(("$", "`"), self._at):
            return None
        if self._skip("$?"):
            _require(not self._skip("["))  # For zsh that is a subscript, which may run commands.
            return UNKNOWN
        if self._skip("$(("):
            self._read_arithmetic()
        elif self._skip("$("):
            return self._read_substitution(is_quoted=is_quoted)
        elif self._skip("${"):
            self._read_braces()
        elif found := self._take(_BACKTICKS):
            with self._deeper():
                _Reader(found[1], self._line, self._budget, self._depth).read_list()
        elif not self._take(_PARAMETER):
            _require(self._skip("$") and not self._text.startswith(("[", "\\\n"), self._at))
            _require(is_quoted or not self._text.startswith("'", self._at))
            if self._sees(_WORD_END) or (is_quoted and self._text.startswith('"', self._at)):
                return "$"
        self._line.plain = False
        return UNKNOWN

    def _read_substitution(self, *, is_quoted: bool) -> str:
        """Read up to the closing bracket. Only a quoted `cat <<'EOF'` has a known value."""
        line, start, count = self._line, self._at, len(self._line.commands)
        may_be_text = is_quoted and self._sees(_QUOTES_A_TEXT)
        outside = self._documents, self._is_chained, self._in_substitution
        self._documents, self._in_substitution = [], True
        with self._deeper():
            self.read_list(")")
        self._documents, self._is_chained, self._in_substitution = outside
        _require(not self._documents or self._text.find("\n", start, self._at) < 0)
        if HAS_OLD_BASH and "<<" in (inside := self._text[start : self._at - 1]):
            is_last = self._text.find(")", self._at) < 0
            _require(_suits_old_bash(inside, is_quoted=is_quoted, is_last=is_last))
        if may_be_text and len(line.commands) == count + 1:
            line.quoting.append(cat := line.commands.pop())
            return cat.stdin.rstrip("\n")
        line.plain = False
        return UNKNOWN

    def _read_braces(self) -> None:
        _require(not self._text.startswith((" ", "\t", "\n", "|"), self._at))  # `${ COMMAND; }`
        with self._deeper():
            while not self._skip("}"):
                if self._skip('"'):
                    self._read_string()
                else:
                    _require(self._take(_IN_BRACES) or self._read_expansion() is not None)

    def _read_arithmetic(self) -> None:
        self._line.plain, depth = False, 0
        with self._deeper():
            while depth or not self._skip("))"):
                if self._skip("("):
                    depth += 1
                elif self._skip(")"):
                    depth -= 1
                    _require(depth >= 0)
                else:
                    _require(self._take(_IN_ARITHMETIC) or self._read_expansion() is not None)
