"""Settings: each field is a command-line flag and an environment variable, checked at start."""

import contextlib
import os
from collections.abc import Mapping
from typing import Annotated, Literal, Self
from urllib.parse import quote, urlsplit

from pydantic import BaseModel, ConfigDict, Field, SecretStr, StringConstraints, ValidationError
from pydantic.functional_validators import AfterValidator, BeforeValidator

from duplexfleet.errors import SetupError
from duplexfleet.limits import MIB


def flag_name(field: str) -> str:
    """`idle_timeout_s` is `--idle-timeout`: every duration on the command line is in seconds."""
    return "--" + field.removesuffix("_s").replace("_", "-")


def variable_name(field: str) -> str:
    return "DUPLEXFLEET_" + field.removesuffix("_s").upper()


def _check_token(value: object) -> object:
    # A secret that is mounted from a file ends in a newline, which is not part of it. An empty
    # secret is refused, so that a mistake in a deployment cannot turn authentication off.
    if isinstance(value, str) and not (value := value.strip()):
        raise ValueError("it is empty; give a token, or leave the setting out")
    return value


Token = Annotated[SecretStr, BeforeValidator(_check_token)]
Prefix = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.:-]{1,64}$")]


def check_http_url(url: str) -> str:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise ValueError("give an HTTP address, as in http://collector:4318")


class Settings(BaseModel):
    """The base of every command's settings. An instance is checked when made, and never changes.

    A field's description is its flag's help. `load` raises `SetupError` for a bad value, and names
    the flag or variable that it came from.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, protected_namespaces=())

    @classmethod
    def load(cls, flags: Mapping[str, object]) -> Self:
        """Take each field from `flags`, else from the environment, else from its default."""
        values = {}
        for field in cls.model_fields:
            value = flags.get(field, os.environ.get(variable_name(field)))
            if value is not None:
                values[field] = value
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            field = str(problem["loc"][0])
            source = flag_name(field) if field in flags else variable_name(field)
            # The message leaves the value out, since it may be a secret.
            reason = problem["msg"].removeprefix("Value error, ")
            raise SetupError(f"{source} is not valid: {reason}") from None

    def as_environment(self) -> dict[str, str]:
        """Return the given settings as variables for a child process.

        They are not passed as flags, because `ps` would show their secrets to every user.
        """
        return {
            variable_name(field): str(v.get_secret_value() if isinstance(v, SecretStr) else v)
            for field, v in self
            if field in self.model_fields_set and v is not None
        }


class RedisSettings(Settings):
    """How to reach a fleet: its Redis, and the prefix of its keys there."""

    redis_url: str = Field(
        default="redis://127.0.0.1:6379",
        repr=False,
        description="redis://, rediss://, unix://, redis+sentinel:// or redis+cluster://",
    )
    redis_prefix: Prefix = Field(
        default="duplexfleet", description="prefix of every key, so that fleets can share one Redis"
    )
    redis_password: Token | None = Field(
        default=None, description="Redis's password, in place of one in --redis-url"
    )

    @property
    def redis_address(self) -> str:
        """The URL with `redis_password` put into it. Never log it."""
        if self.redis_password is None:
            return self.redis_url
        scheme, _, rest = self.redis_url.partition("://")
        authority, slash, path = rest.partition("/")
        credentials, _, hosts = authority.rpartition("@")
        password = quote(self.redis_password.get_secret_value(), safe="")
        return f"{scheme}://{credentials.partition(':')[0]}:{password}@{hosts}{slash}{path}"


class PlaneSettings(RedisSettings):
    """What every gateway and worker needs in order to join a fleet."""

    lease_ttl_s: float = Field(
        default=3.0,
        ge=0.5,
        le=20,
        description="seconds of silence after which a process counts as dead",
    )
    outage_timeout_s: float = Field(
        default=30.0, gt=0, description="seconds for which a session outlasts the loss of Redis"
    )
    retention_s: float = Field(
        default=60.0, ge=0, le=86_400, description="seconds that a closed session's keys are kept"
    )
    drain_timeout_s: float = Field(
        default=30.0, ge=0, description="seconds for which open sessions are served after SIGTERM"
    )
    log_format: Literal["text", "json"] = Field(
        default="text", description="json is one object a line, with no caller's content"
    )


class DecoderSettings(Settings):
    """The child processes in which a gateway, a worker or a job runner decodes callers' files."""

    decoders: int | None = Field(
        default=None,
        ge=2,
        le=256,
        description="most child processes that decode callers' files; half the cores, 3 to 16",
    )
    decoder_memory_bytes: int = Field(
        default=1024 * MIB, ge=128 * MIB, description="most memory that each of them may use"
    )


class TracingSettings(Settings):
    """Where a gateway, a worker or a job runner sends spans. The rest is in OTEL_ variables."""

    otlp_endpoint: Annotated[str, AfterValidator(check_http_url)] | None = Field(
        default=None,
        repr=False,
        description="OTLP/HTTP collector for sessions' traces; or set OTEL_EXPORTER_OTLP_ENDPOINT",
    )


class MonitorSettings(Settings):
    """Where a worker or a job runner, which has no other port, serves metrics and probes."""

    metrics_port: int | None = Field(
        default=None,
        ge=0,
        le=65535,
        description="port for /metrics, /health and /ready; 0 picks a free one",
    )
    metrics_host: str = Field(default="127.0.0.1", min_length=1, description="address for those")
