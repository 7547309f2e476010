"""Errors and warnings for the command line, where a field is spelled as its flag."""

from collections.abc import Collection
from functools import partial
from typing import Any

from sparse8.errors import as_argument, spell

#: The fields whose flag has another name.
_PARAMETER_OF = {
    "layers": "layer",
    "outputs": "output_name",
    "shapes": "shape",
    "sizes": "dim",
    "text_columns": "text_column",
}
#: By error code. It takes the place of the server's advice, which is about HTTP.
_ADVICE = {
    "unknown_model": "`sparse8 list` shows the models and their versions",
    "unknown_route": "check --url",
    "unauthorized": "give a valid key in SPARSE8_API_KEY or --api-key",
}


def explain(problem: Exception, parameters: Collection[str]) -> str:
    """An error or a warning of the library or the client. `parameters` are the command's."""
    from sparse8_client import ServerError, TransportError

    is_remote = isinstance(problem, ServerError)
    parts = getattr(problem, "parts", None) or [str(problem)]
    message = spell(parts, partial(_spell, parameters, is_remote))
    if is_remote and (advice := _ADVICE.get(getattr(problem, "code", ""))):
        return f"{message.rsplit('; ', 1)[0]}; {advice}"
    if isinstance(problem, TransportError):
        return f"{message}. Start a server with `sparse8 serve`, or name one with --url"
    return message


def _spell(parameters: Collection[str], is_remote: bool, field: str, value: Any) -> str:
    parameter = field if field in parameters else _PARAMETER_OF.get(field, field)
    if parameter in parameters:
        return _flag(parameter, value)
    if is_remote:
        from sparse8_service.process.settings import Settings

        if field in Settings.model_fields:
            return f"the server's {_flag(field, value)}"
    return as_argument(field, value)


def _flag(parameter: str, value: Any) -> str:
    name = parameter.replace("_", "-")
    if value is False:
        return f"--no-{name}"
    return f"--{name}" if value in (None, True) else f"--{name} {value}"
