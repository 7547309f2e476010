"""Everything that configures a server. Each field is a flag and a `SPARSE8_*` variable."""

import re
from collections.abc import Sequence
from ipaddress import ip_address
from typing import Annotated, Literal, Self

import platformdirs
from pydantic import ByteSize, Field, PositiveInt, SecretStr, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

Size = Annotated[ByteSize, Field(gt=0)]
MiB = 2**20
GiB = 2**30
#: How long the work in flight may take once a server is told to stop.
SHUTDOWN_SECONDS = 120


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="SPARSE8_",
        env_ignore_empty=True,
        frozen=True,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
    )

    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a key or --no-auth."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on; 0 takes a free one."""
    grpc_port: int | None = Field(None, ge=0, le=65535)
    """The port for gRPC, which is otherwise off; 0 takes a free one."""
    workers: int = Field(1, ge=1, le=256)
    """The processes that serve. They share the ports, the store, the memory and the threads."""
    root_path: str = ""
    """The prefix that a proxy strips from each path, such as /sparse8."""
    store: str = Field(default_factory=lambda: platformdirs.user_data_dir("sparse8"), min_length=1)
    """Where models are kept: a directory or s3://bucket/prefix. By default, your data directory."""
    threads: int | None = Field(None, ge=1, le=1024)
    """The threads that one kernel call may use. By default, one for each usable core."""
    model: Annotated[tuple[str, ...], NoDecode] = ()
    """NAME=FILE: upload this file at start. Repeat it, or separate several with commas."""
    example: bool = False
    """Upload a small layer named 'example', and print a request to try."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """debug logs every request; info logs uploads, deletes and errors."""

    api_key: SecretStr | None = None
    """The bearer key that allows everything."""
    infer_key: SecretStr | None = None
    """A bearer key that allows only inference and metadata."""
    no_auth: bool = False
    """Serve other machines with no key."""
    allowed_hosts: str = ""
    """With no key: your host names besides localhost, or a proxy's HOST:PORT. Use commas."""

    max_memory: Size = ByteSize(4 * GiB)
    """The memory for loaded models. Past it, the least recently used are unloaded."""
    max_queue_bytes: Size = ByteSize(512 * MiB)
    """The memory for the inputs and outputs of requests in flight. Past it, they get 503."""
    max_queue_seconds: float = Field(10, gt=0, le=86_400)
    """The longest that inference waits to start. A request that would wait longer gets 503."""
    max_uploads: PositiveInt = 2
    """How many uploads are parsed at a time."""
    max_body_bytes: Size = ByteSize(GiB)
    """The largest request body, as sent."""
    max_inflated_bytes: Size = ByteSize(GiB)
    """The largest body or archive, once decompressed."""
    max_json_bytes: Size = ByteSize(512 * MiB)
    """The largest JSON body, as sent and once decompressed."""
    max_infer_json_bytes: Size = ByteSize(64 * MiB)
    """The largest JSON in an inference request. Parsing takes up to 25 times as much memory."""
    max_output_bytes: Size = ByteSize(256 * MiB)
    """The largest output that a request may ask for."""
    max_texts: PositiveInt = 4096
    """The most texts in one request."""
    max_text_bytes: PositiveInt = 8 * MiB
    """The longest text, in bytes of UTF-8."""
    max_call_seconds: float = Field(30, gt=0, le=86_400)
    """The longest that one call on a network may run."""
    max_call_bytes: Size = ByteSize(GiB)
    """The most memory that the tensors of one call on a network may take."""
    max_load_seconds: float = Field(120, gt=0, le=86_400)
    """The longest that reading an uploaded ONNX file, or trying a network out, may take."""
    max_features: PositiveInt = 2**20
    """The most input or output features in a layer."""
    max_layers: PositiveInt = 256
    """The most layers in a model."""
    max_json_depth: PositiveInt = 32
    """The deepest nesting in a JSON body."""

    @field_validator("model", mode="before")
    @classmethod
    def _split_models(cls, given: str | Sequence[str]) -> list[str]:
        """A comma starts another model only if a name and = follow it."""
        texts = [given] if isinstance(given, str) else given
        models = [each for text in texts for each in re.split(r",\s*(?=[\w.-]+=)", text)]
        names = [each.partition("=")[0] for each in models]
        if not all(re.fullmatch(r"[^=]+=.+", each) for each in models):
            raise ValueError("it must be NAME=FILE, such as search=minilm.safetensors")
        if len(set(names)) < len(names):
            raise ValueError("a name may have only one file")
        return models

    @field_validator("root_path")
    @classmethod
    def _check_root_path(cls, path: str) -> str:
        if not re.fullmatch(r"(/[A-Za-z0-9._~:@+=,-]+)*/?", path):
            raise ValueError("it must be a path such as /sparse8, with nothing that needs escaping")
        return path.removesuffix("/")

    @field_validator("api_key", "infer_key")
    @classmethod
    def _check_key(cls, key: SecretStr | None) -> SecretStr | None:
        if key is None:
            return None
        text = key.get_secret_value().strip()  # a key read from a file ends in a newline
        if not (text and text.isascii() and text.isprintable()):
            raise ValueError("a key must be one or more printable ASCII characters")
        return SecretStr(text)

    @model_validator(mode="after")
    def _check_exposure(self) -> Self:
        if not (self.api_key or self.infer_key or self.no_auth or _is_loopback(self.host)):
            raise ValueError(
                f"--host is {self.host!r}, which other machines can reach; "
                "give --api-key, or --no-auth to serve everyone"
            )
        if self.grpc_port and self.grpc_port == self.port:
            raise ValueError("--grpc-port equals --port; they must differ")
        if self.api_key and self.api_key == self.infer_key:
            raise ValueError("--infer-key equals --api-key; they must differ")
        return self


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
