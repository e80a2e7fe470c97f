"""`bench language`: its flags, and the sides that it starts."""

import asyncio
import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path

from pydantic import Field

from duplexfleet.errors import SetupError
from duplexfleet.process.settings import Settings
from duplexfleet_bench import llama_server
from duplexfleet_bench.harness import Report, fleet_of, machine
from duplexfleet_bench.language import chats, speed
from duplexfleet_ops.launch import kinds
from duplexfleet_workers.models.voice.settings import VoiceSettings


class LanguageBenchSettings(Settings):
    callers: int = Field(default=8, ge=1, le=64, description="callers who chat at once")
    rounds: int = Field(default=7, ge=1, le=100, description="times that each side is measured")
    llama_server: Path | None = Field(default=None, description="llama.cpp's server, as the peer")
    gguf: Path | None = Field(default=None, description="the weights for --llama-server")
    quality: bool = Field(
        default=False, description="compare perplexity and right answers with float32's instead"
    )
    samples: int = Field(
        default=300, ge=1, le=300, description="with --quality: the most passages, and questions"
    )


async def run(flags: Mapping[str, object]) -> tuple[Report, bool]:
    settings = LanguageBenchSettings.load(flags)
    kind = kinds.resolve("voice", dict(flags))
    assert isinstance(kind.settings, VoiceSettings)
    if settings.quality:
        if not kind.settings.stage("llm").is_built_in:
            raise SetupError("--quality needs the built-in model: drop --adapter and --llm-url")
        from duplexfleet_bench.language import quality  # Late, since it needs the voice extras.

        figures = await asyncio.to_thread(quality.compare, kind.settings, settings.samples)
        return {"machine": machine()} | figures, True
    if bool(settings.llama_server) != bool(settings.gguf):
        raise SetupError("the peer needs both --llama-server and --gguf")
    async with contextlib.AsyncExitStack() as stack:
        peer: dict[str, chats.Side] = {}
        if settings.llama_server and settings.gguf:
            serving = llama_server.serving(settings.llama_server, settings.gguf, settings.callers)
            url = await stack.enter_async_context(serving)
            peer["peer"] = functools.partial(chats.peer_chat, url, kind.settings.instructions)
        # A call that has hung up may hold its slot a moment longer.
        fleet = await stack.enter_async_context(fleet_of(kind, 2 * settings.callers))
        ours: chats.Side = functools.partial(chats.fleet_chat, fleet.url)
        sides = {"fleet": ours} | peer
        report: Report = {"machine": machine(), "model": fleet.models[0]}
        for callers in sorted({1, settings.callers}):
            report[f"callers_{callers}"] = await speed.compare(sides, callers, settings.rounds)
    return report, True
