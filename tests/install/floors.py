"""Prints pip constraints that pin each of the product's dependencies to its lowest version."""

import re
import sys
import tomllib
from pathlib import Path

#: The extras that users install. The others are for developers.
EXTRAS = "plot", "torch", "ray"


def pin(requirement):
    floor = re.match(r"([\w.-]+)(?:\[.*\])?>=([\w.]+)", requirement)
    if not floor:
        sys.exit(f"error: pyproject.toml gives no lowest version for {requirement}")
    return f"{floor[1]}=={floor[2]}"


if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    optional = [each for extra in EXTRAS for each in project["optional-dependencies"][extra]]
    print(*map(pin, project["dependencies"] + optional), sep="\n")
