"""Print a pin on the oldest allowed version of each dependency that a user may install."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
requirements = list(project["dependencies"])
for extra, listed in project["optional-dependencies"].items():
    if extra not in ("test", "dev"):
        requirements += listed

for requirement in requirements:
    versions = requirement.partition(";")[0]
    if not (floor := re.search(r">=\s*([^,\s]+)", versions)):
        raise SystemExit(f"{requirement} has no floor. Add one with >= in pyproject.toml.")
    name = re.split(r"[^\w.-]", versions)[0]
    print(f"{name}=={floor[1]}")
