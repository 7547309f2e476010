"""The files that commands write."""

from pathlib import Path

from sparse8.errors import ParameterError, shown


def check_output(output: Path, *inputs: Path | None) -> None:
    """Refuse, before any work, an output that can't be written or would replace an input."""
    name = shown(str(output))
    if not output.parent.is_dir():
        raise ParameterError(f"the output {name} is in a directory that does not exist")
    if not output.exists():
        return
    if not output.is_file():
        raise ParameterError(f"the output {name} is a directory or a device; it must be a file")
    if any(path and output.samefile(path) for path in inputs):
        raise ParameterError(f"the output {name} is also an input; choose another name")
