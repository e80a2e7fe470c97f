"""What the commands that send a file to a gateway share."""

from pathlib import Path

from pydantic import Field

from duplexfleet.errors import SetupError
from duplexfleet.settings import Settings, Token
from duplexfleet.sockets import DEFAULT_URL


class ClientSettings(Settings):
    url: str = Field(default=DEFAULT_URL, description="the gateway")
    auth_token: Token | None = Field(default=None, description="the gateway's bearer token")

    @property
    def token(self) -> str | None:
        return self.auth_token.get_secret_value() if self.auth_token else None


def read_file(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    if not data:
        raise SetupError(f"{path} is empty")
    return data
