"""Writes a benchmark's figures into the docs, as a table with a column for each CPU.

A page marks a table's place with `<!-- TOPIC -->` and `<!-- /TOPIC -->`, each on a line of its own.
"""

import platform
import re
from importlib.metadata import version
from pathlib import Path

from llvmlite.binding import get_host_cpu_name

from sparse8.kernels import ISA

DOCS = Path(__file__).parents[1] / "docs"
#: For file names.
CPU = f"{get_host_cpu_name()}-{ISA.name}"


def cpu_title(llvm_name, path):
    """A CPU and a CPU path as the docs name them, such as "Zen 3, AVX2"."""
    cpu = re.sub(r"^znver", "Zen ", llvm_name).replace("icelake-server", "Ice Lake")
    return f"{cpu}, {path.upper().replace('512', '-512').replace('VNNI', ' VNNI')}"


CPU_TITLE = cpu_title(get_host_cpu_name(), ISA.name)


def table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def publish_table(page, topic, head, rows, packages=(), cpu=CPU_TITLE):
    """Replace this CPU's column of the topic's table, and keep the others. Returns the table.

    `head` names the columns of labels. A row is its labels, and then the figure for this CPU.
    The versions of `packages` are noted below the table.
    """
    path = DOCS / page
    before, rest = path.read_text().split(f"<!-- {topic} -->\n")
    old, after = rest.split(f"<!-- /{topic} -->\n")

    measured = {tuple(map(str, labels)): figure for *labels, figure in rows}
    others = {name: column for name, column in _columns(old, head).items() if name != cpu}
    columns = dict(sorted((others | {cpu: measured}).items()))
    labels = dict.fromkeys(key for column in (measured, *others.values()) for key in column)
    cells = [[*key, *(column.get(key, "") for column in columns.values())] for key in labels]
    text = table([*head, *columns], cells)

    notes = dict(re.findall(r"^- (.+?): (Python .*)", old, re.MULTILINE))
    notes[cpu] = _versions(packages) if packages else None
    lines = [f"- {name}: {notes[name]}\n" for name in columns if notes.get(name)]
    block = "\n".join([f"{text}\n", *["".join(lines)] * bool(lines)])
    path.write_text(f"{before}<!-- {topic} -->\n{block}\n<!-- /{topic} -->\n{after}")
    return text


def _columns(text, head):
    """Each CPU's figures by their labels. A table with other labels is another benchmark's."""
    lines = [line.split("|")[1:-1] for line in text.splitlines() if line.startswith("|")]
    lines = [[cell.strip() for cell in line] for line in lines]
    width = len(head)
    if not lines or lines[0][:width] != list(head):
        return {}
    return {
        cpu: {tuple(line[:width]): line[at] for line in lines[2:] if line[at]}
        for at, cpu in enumerate(lines[0][width:], start=width)
    }


def _versions(packages):
    versions = (f"{name} {version(name)}" for name in packages)
    return ", ".join([f"Python {platform.python_version()}", *versions])
