"""Prints pip constraints that hold each dependency at the floor that pyproject.toml declares."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    floor = re.match(r"([\w.-]+)>=([\w.]+)", requirement)
    if not floor:
        raise SystemExit(f"pyproject.toml: {requirement} declares no lowest version")
    print(f"{floor[1]}=={floor[2]}")
