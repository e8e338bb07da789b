"""Prints pyproject.toml's lower bounds as pins for pip. Each argument is `dependencies` or the name of an extra."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
groups = {"dependencies": project["dependencies"], **project["optional-dependencies"]}
for name in sys.argv[1:]:
    for requirement in groups[name]:
        print(requirement.replace(">=", "==", 1))
