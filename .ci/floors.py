"""Print a pip constraint for each dependency in pyproject.toml, at the oldest version it allows."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    versions, separator, marker = requirement.partition(";")
    floor = re.match(r"([\w.-]+).*>=\s*([\w.]+)", versions)
    if not floor:
        sys.exit(f"pyproject.toml: {requirement!r} has no lower bound")
    print(f"{floor[1]}=={floor[2]}{separator}{marker}")
