"""Imports point one way. Those under `TYPE_CHECKING` or inside a function count too."""

import ast
import re
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter

import pytest

from tests.harness import ROOT

PACKAGE = ROOT / "kandev_trio"
# Each part may import only those after it.
LAYERS = (
    "cli bridges sync aio api gateway supervisor backend remote agentctl runtime storage workspace "
    "acp sandbox support session permissions agents protocol version testing"
)
PURE = ("session", "permissions", "agents", "protocol")
# None of these reads a clock, a file or a socket for us. `datetime` could, which is checked apart.
PURE_MAY_IMPORT = (
    "attrs base64 cattrs collections contextlib dataclasses datetime enum fnmatch functools "
    "hashlib io itertools json jsonschema kandev_trio math operator orjson pathlib pathspec "
    "posixpath pydantic_core re referencing shlex sys threading tomllib types typing "
    "typing_extensions urllib zoneinfo"
)
FILES = {
    ".".join(file.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
    if file.parent != PACKAGE or not file.stem.startswith("__")
}
TREES = {module: ast.parse(file.read_text()) for module, file in FILES.items()}


def layer(module):
    return module.split(".")[0]


def imported_by(module):
    """Every dotted name that the module's import statements mention."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name.removeprefix("kandev_trio.") in FILES else node.module


IMPORTS = {
    module: {
        name.removeprefix("kandev_trio.")
        for name in imported_by(module)
        if name.startswith("kandev_trio.")
    }
    for module in FILES
}


def importers_of(part):
    """The modules outside this part that import something of it."""
    return {
        module
        for module, others in IMPORTS.items()
        if layer(module) != part and part in map(layer, others)
    }


def test_each_part_imports_only_those_below_it():
    order = LAYERS.split()
    upward = [
        (module, other)
        for module, others in IMPORTS.items()
        for other in others
        if order.index(layer(other)) < order.index(layer(module))
    ]
    assert upward == []


def test_there_is_no_import_circle():
    TopologicalSorter(IMPORTS).prepare()  # Raises CycleError, which names the circle.


def test_nothing_imports_agentctl_or_the_scripted_agent():
    assert importers_of("agentctl") | importers_of("testing") == set()


def test_only_the_wiring_and_reports_on_machines_import_remote():
    assert importers_of("remote") == {
        "backend.boot",
        "backend.actions.probes",
        "cli.daemon.kept_agents",
    }


def test_the_gateway_sees_only_a_boots_actions_and_subscriptions():
    seen = {other for module in IMPORTS if layer(module) == "gateway" for other in IMPORTS[module]}
    below = {
        other for other in seen if layer(other) not in ("gateway", "support", "version", *PURE)
    }
    assert below == {"backend.boot", "backend.actions", "backend.subscriptions"}


def test_only_storage_holds_sql():
    sql = re.compile(r"sqlite3|\b(SELECT .* FROM|INSERT INTO|DELETE FROM|UPDATE \w+ SET|PRAGMA)\b")
    holders = {layer(module) for module, file in FILES.items() if sql.search(file.read_text())}
    assert holders == {"storage"}


@pytest.mark.parametrize("part", PURE)
def test_a_pure_part_imports_nothing_that_does_io(part):
    used = {
        layer(name) for module in FILES if layer(module) == part for name in imported_by(module)
    }
    assert used - set(PURE_MAY_IMPORT.split()) == set()


@pytest.mark.parametrize("module", ["sandbox.policy", "sandbox.hosts"])
def test_the_sandboxs_policy_is_pure(module):
    assert set(map(layer, imported_by(module))) - set(PURE_MAY_IMPORT.split()) <= {"ipaddress"}
    assert {other for other in IMPORTS[module] if layer(other) not in PURE} <= {"sandbox.hosts"}


def test_no_pure_part_asks_datetime_for_the_time():
    asks = re.compile(r"\b(datetime|date)\.(now|utcnow|today)\(")
    pure = (module for module in FILES if layer(module) in PURE)
    assert [module for module in pure if asks.search(FILES[module].read_text())] == []


def test_a_class_name_means_one_thing():
    places = defaultdict(list)
    for module, tree in TREES.items():
        if module not in ("sync", "aio"):  # Their handles are the twins of those in `api`.
            for node in tree.body:
                if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                    places[node.name].append(module)
    assert {name: modules for name, modules in places.items() if len(modules) > 1} == {}


def test_a_command_does_not_pay_for_the_backends_values():
    verbs = ", ".join(f"kandev_trio.cli.commands.{it}" for it in ("listings", "run"))
    program = f"import sys, kandev_trio.cli.main, {verbs}; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "kandev_trio.protocol.requests" in loaded
    assert not loaded & {"kandev_trio.protocol.link", "kandev_trio.protocol.records"}
    assert not loaded & {"kandev_trio.backend", "kandev_trio.bridges", "mcp"}
