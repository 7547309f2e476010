"""`sparse8 serve`. Its flags are made from the settings."""

from typing import Annotated, Any

import typer
from pydantic import ByteSize, ValidationError
from pydantic.fields import FieldInfo

from sparse8_cli.options.generated import add_flags
from sparse8_service.process.settings import Settings, flag


def serve(**flags: Any) -> None:
    """Serve models over HTTP and gRPC. Every flag is also a variable, such as SPARSE8_STORE."""
    try:
        settings = Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        from sparse8.errors import ParameterError

        raise ParameterError("; ".join(map(_explain, error.errors()))) from None

    from sparse8_service.launch import launch

    launch(settings)


def _explain(problem: Any) -> str:
    rule = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return str(rule)
    name = problem["loc"][0]
    found = "not valid" if name.endswith("_key") else repr(problem["input"])
    return f"{flag(name)} (or SPARSE8_{name.upper()}) is {found}: {rule}"


def _flag(name: str, field: FieldInfo) -> Any:
    default = field.default
    if isinstance(default, tuple):
        repeatable = typer.Option(flag(name), help=field.description, metavar="NAME=FILE")
        return Annotated[list[str] | None, repeatable]
    is_switch, is_size = isinstance(default, bool), isinstance(default, ByteSize)
    has_default = default and not field.default_factory
    option = typer.Option(
        flag(name),
        help=field.description,
        metavar="SIZE" if is_size else None if is_switch else name.rpartition("_")[2].upper(),
        show_default=bool(has_default) and (default.human_readable() if is_size else str(default)),
    )
    return Annotated[bool | None, option] if is_switch else Annotated[str | None, option]


add_flags(serve, {name: _flag(name, field) for name, field in Settings.model_fields.items()})
