"""Writes a benchmark's figures into a page of the docs, which keeps one set for each CPU.

A page marks the place with `<!-- TOPIC -->` and `<!-- /TOPIC -->`, each on a line of its own.
"""

import platform
import re
from importlib.metadata import version
from pathlib import Path

from llvmlite.binding import get_host_cpu_name

from sparse8.kernels import ISA

DOCS = Path(__file__).parents[1] / "docs"
CPU = f"{get_host_cpu_name()}-{ISA.name}"


def table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def measured_on(*packages):
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    return (
        f"Measured on `{get_host_cpu_name()}` with the `{ISA.name}` path; "
        f"Python {platform.python_version()}, {versions}."
    )


def publish(page, topic, text):
    """Replace this CPU's figures on the topic, and keep those of other CPUs."""
    path = DOCS / page
    before, rest = path.read_text().split(f"<!-- {topic} -->\n")
    figures, after = rest.split(f"<!-- /{topic} -->\n")
    _, *parts = re.split(r"<!-- cpu: (\S+) -->\n", figures)
    by_cpu = dict(zip(parts[::2], parts[1::2], strict=True)) | {CPU: f"{text}\n\n"}
    figures = "".join(f"<!-- cpu: {cpu} -->\n{by_cpu[cpu]}" for cpu in sorted(by_cpu))
    path.write_text(f"{before}<!-- {topic} -->\n{figures}<!-- /{topic} -->\n{after}")
