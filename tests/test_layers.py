"""Imports point one way. Those under `TYPE_CHECKING` or inside a function count too."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter

from tests.harness import ROOT

PACKAGE = ROOT / "kandev_trio"
BELOW_BACKEND = {"workspace", "support", "model"}
MAY_IMPORT = {
    "model": set(),
    "testing": set(),
    "support": {"model"},
    "acp": {"model"},
    "workspace": {"support", "model"},
    "agentctl": {"acp", *BELOW_BACKEND},
    "backend": BELOW_BACKEND,
    "gateway": {"backend", "support", "model"},
    "api": {"gateway", "backend", "acp", "support", "model"},
    "aio": {"api", "support", "model"},
    "sync": {"aio", "api", "support", "model"},
    "bridges": {"api", "acp", "support", "model"},
    "cli": {"bridges", "api", "gateway", "backend", "support", "model"},
}
FILES = {
    ".".join(file.relative_to(PACKAGE).with_suffix("").parts): file
    for file in PACKAGE.rglob("*.py")
    if (file.parent != PACKAGE or file.stem in MAY_IMPORT) and file.name != "__init__.py"
}


def imported_by(module):
    """Every dotted name that the module's import statements mention."""
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


IMPORTS = {
    module: {name.removeprefix("kandev_trio.") for name in imported_by(module)} & FILES.keys()
    for module in FILES
}


def test_each_package_imports_only_those_below_it():
    wrong = [
        (module, other)
        for module, others in IMPORTS.items()
        for other in others
        if other.split(".")[0] not in {(own := module.split(".")[0]), *MAY_IMPORT[own]}
    ]
    assert wrong == []


def test_there_is_no_import_circle():
    TopologicalSorter(IMPORTS).prepare()  # Raises CycleError, which names the circle.


def test_the_gateway_sees_only_actions_and_subscriptions():
    seen = {
        other for module in IMPORTS if module.startswith("gateway") for other in IMPORTS[module]
    }
    backend = {other for other in seen if other.startswith("backend")}
    assert backend == {"backend.actions.dispatch", "backend.subscriptions"}


def test_only_storage_holds_sql():
    sql = re.compile(r"sqlite3|\b(SELECT .* FROM|INSERT INTO|DELETE FROM|UPDATE \w+ SET|PRAGMA)\b")
    holders = {module for module, file in FILES.items() if sql.search(file.read_text())}
    assert {module.rpartition(".")[0] for module in holders} == {"backend.storage"}


def test_the_model_imports_nothing_that_does_io():
    model = (module for module in FILES if module.startswith("model"))
    used = {name.split(".")[0] for module in model for name in imported_by(module)}
    assert not used & {"trio", "os", "socket", "subprocess", "sqlite3", "logging", "psutil"}


def test_a_command_does_not_pay_for_the_backends_values():
    verbs = ", ".join(
        f"kandev_trio.cli.commands.{it}" for it in ("listings", "prompting", "inputs")
    )
    program = (
        f"import sys, kandev_trio.cli.main, kandev_trio.cli.runner, {verbs}; print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "kandev_trio.protocol.requests" in loaded
    assert not loaded & {f"kandev_trio.model.{it}" for it in ("link", "records", "chains")}
    assert not loaded & {"kandev_trio.bridges", "mcp"}
