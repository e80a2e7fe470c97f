"""What the commands that send a file to a gateway share."""

import asyncio
import contextlib
import json
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

import websockets
from pydantic import Field
from websockets.asyncio.client import ClientConnection

from duplexfleet.errors import Code, FleetError, SetupError
from duplexfleet.settings import Settings, Token
from duplexfleet.sockets import DEFAULT_URL, why_closed

_PATIENCE_S = 600


class ClientSettings(Settings):
    url: str = Field(default=DEFAULT_URL, description="the gateway")
    auth_token: Token | None = Field(default=None, description="the gateway's bearer token")

    @property
    def token(self) -> str | None:
        return self.auth_token.get_secret_value() if self.auth_token else None


def kind_of(model: str, url: str) -> str:
    """By the gateway's list. A name that is not on it may be a kind itself."""
    with contextlib.suppress(OSError, ValueError, KeyError):  # Connecting will say what is wrong.
        parts = urlsplit(url if "://" in url else f"ws://{url}")
        scheme = "https" if parts.scheme in ("https", "wss") else "http"
        with build_opener(ProxyHandler({})).open(
            f"{scheme}://{parts.netloc}/v1/models", None, 10
        ) as reply:
            return str({listed["id"]: listed["kind"] for listed in json.load(reply)["data"]}[model])
    return model


async def next_frame(socket: ClientConnection) -> str | bytes:
    try:
        async with asyncio.timeout(_PATIENCE_S):
            return await socket.recv()
    except websockets.ConnectionClosed as closed:
        raise why_closed(closed) from None
    except TimeoutError:
        message = f"the server has sent nothing for {_PATIENCE_S} s"
        raise FleetError(Code.CONNECTION_LOST, message) from None


def read_file(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    if not data:
        raise SetupError(f"{path} is empty")
    return data
