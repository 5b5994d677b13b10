"""Messages to people say "daemon", or "kandev-trio" where a program may embed it."""

import ast
import re

from tests.harness import ROOT

PACKAGE = ROOT / "kandev_trio"
# Not as part of a name, such as `open_supervisor`, `api.supervisor` or `backend_crash`.
OTHER_TERM = re.compile(r"(?<![\w.])(supervisor|backend)s?\b", re.IGNORECASE)


def messages(path):
    """Its strings of several words. Only a command's docstring is shown, by `--help`."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    unseen = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        decorators = map(ast.unparse, getattr(node, "decorator_list", []))
        if any(re.match(r"click\.|\w*verb\b", decorator) for decorator in decorators):
            yield ast.get_docstring(node) or ""
        if isinstance(node, ast.Constant) and node not in unseen and " " in str(node.value):
            yield str(node.value)


def test_no_message_has_another_term_for_the_daemon():
    said = [(path.name, text) for path in PACKAGE.rglob("*.py") for text in messages(path)]
    for path in (PACKAGE / "gateway/console/js").glob("*.js"):
        said += [(path.name, line) for line in path.read_text().splitlines()]
    assert [(name, text) for name, text in said if OTHER_TERM.search(text)] == []
