"""What the commands that call a gateway with files share."""

import asyncio
import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

import websockets
from pydantic import Field
from rich.console import Console
from rich.progress import Progress
from websockets.asyncio.client import ClientConnection

from duplexfleet.errors import Code, FleetError, SetupError
from duplexfleet.resuming import ResumingSocket
from duplexfleet.settings import Settings, Token
from duplexfleet.sockets import DEFAULT_URL, why_closed

CONSOLE = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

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


async def next_frame(socket: ClientConnection | ResumingSocket) -> str | bytes:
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


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None


def check_output(output: Path, suffix: str, *inputs: Path | None) -> None:
    """Before the wait for a result. Nothing is written yet: a failed run leaves an old file."""
    if output.suffix.lower() not in ("", suffix):
        kind = suffix[1:].upper()
        raise SetupError(f"the result is written as {kind}: name it {output.with_suffix(suffix)}")
    if output.exists() and any(file and file.exists() and output.samefile(file) for file in inputs):
        raise SetupError(f"{output} is the input itself: give -o another name")
    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise SetupError(f"cannot write {output}: name a file in a folder that you may write to")


def progress_bar() -> Progress:
    return Progress(console=CONSOLE, transient=True, disable=not CONSOLE.is_terminal)
