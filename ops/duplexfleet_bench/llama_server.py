"""llama.cpp's server, as a peer. The user builds it for their CPU, and converts its weights."""

import asyncio
import contextlib
import math
import subprocess
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

import httpx

from duplexfleet.errors import SetupError
from duplexfleet.process.cores import available_cores
from duplexfleet_bench.harness import HOST, free_ports

_CONTEXT_TOKENS = 4096  # For each slot, as the voice worker has.
_START_TIMEOUT_S = 120.0
_POLL_S = 0.1


@contextlib.asynccontextmanager
async def serving(binary: Path, gguf: Path, slots: int) -> AsyncIterator[str]:
    """Run the server on all the cores, and yield its address. Raises `SetupError` if it fails."""
    (port,) = free_ports(1)
    flags = {
        "--model": gguf,
        "--host": HOST,
        "--port": port,
        "--threads": math.ceil(available_cores()),
        "--parallel": slots,
        "--ctx-size": slots * _CONTEXT_TOKENS,
    }
    arguments = [str(word) for pair in flags.items() for word in pair]
    with tempfile.TemporaryFile() as log:
        try:
            server = subprocess.Popen(  # noqa: ASYNC220
                [binary, *arguments], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        except OSError as error:
            raise SetupError(f"cannot run --llama-server {binary}: {error.strerror}") from error
        try:
            if not await _becomes_healthy(server, url := f"http://{HOST}:{port}"):
                log.seek(0)
                said = " ".join(log.read().decode(errors="replace").splitlines()[-3:])
                raise SetupError(f"{binary} did not start with --gguf {gguf}. It said: {said}")
            yield url
        finally:
            server.kill()
            await asyncio.to_thread(server.wait)


async def _becomes_healthy(server: subprocess.Popen[bytes], url: str) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_START_TIMEOUT_S), httpx.AsyncClient(trust_env=False) as client:
            while server.poll() is None:
                with contextlib.suppress(httpx.TransportError):
                    if (await client.get(f"{url}/health")).is_success:
                        return True
                await asyncio.sleep(_POLL_S)
    return False
