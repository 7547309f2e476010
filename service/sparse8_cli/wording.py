"""The library speaks of arguments, and the server of headers and routes. Here they become flags."""

import re

_CALL_PARAMETERS = (
    r"(?:in|out)put_(?:scale|zero_point)|output_datatype|preserve_sparsity|reduce_range"
    r"|force_scale_power_of_two|(?:dynamic|activation)(?= is )"
)
# Users' names and values are quoted, and stay as they are.
_QUOTED = r"""(?<!\w)'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PHRASES = {
    r"\blayer=NAME": "--layer NAME",
    r"^layers? is ": "--layer is ",
    r"^(url|version) is ": r"--\1 is ",
    r"^outputs is ": "--output-name is ",
    r"^api_key ": "--api-key ",
    r"GET /v2/models lists": "`sparse8 list` shows",
    r"\binputs\[0\]\.(shape|datatype)": r"the input's \1",
    r"^the body has": "the request has",
    r"^Host is ": "the host in --url is ",
    r"; /docs lists them": "; check --url, and that the server is not an older release",
}
_NEEDS_KEY = "the server needs a key; give it in SPARSE8_API_KEY or --api-key"
_WRONG_KEY = "the key in SPARSE8_API_KEY or --api-key is not one of the server's"


def explain(error: Exception) -> str:
    """The message of the library's or the client's error."""
    from sparse8_client import ServerError, TransportError

    message, code = str(error), getattr(error, "code", None)
    if code == "unauthorized":
        return _NEEDS_KEY if "needs a key" in message else _WRONG_KEY
    if isinstance(error, TransportError):
        return f"{message}. Start a server with `sparse8 serve`, or name one with --url"
    # In other errors these words are a file's fields.
    if code == "invalid_parameter":
        message = _replace(rf"(?<![\w-])(?:{_CALL_PARAMETERS})", message, "--")
    if isinstance(error, ServerError):
        message = _replace(r"\b(?:max_[a-z_]+|allowed_hosts)\b", message, "the server's --")
    return in_flags(message)


def in_flags(message: str) -> str:
    for phrase, flag in _PHRASES.items():
        message = re.sub(phrase, flag, message)
    return message


def _replace(names: str, message: str, prefix: str) -> str:
    def flag(found: re.Match[str]) -> str:
        return prefix + found["name"].replace("_", "-") if found["name"] else found[0]

    return re.sub(f"{_QUOTED}|(?P<name>{names})", flag, message)
