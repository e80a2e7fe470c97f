"""`bench gpu`: the engines at full size, in this process."""

import asyncio
from collections.abc import Mapping

from pydantic import Field

from duplexfleet.errors import SetupError
from duplexfleet.process.settings import Settings
from duplexfleet_bench.harness import Report, machine
from duplexfleet_workers.models.common.checks import require_extra


class GpuBenchSettings(Settings):
    device: str = Field(default="auto", description="auto, cpu, cuda or cuda:N")
    parts: str = Field(default="", description="comma-separated; all by default")


async def run(flags: Mapping[str, object]) -> tuple[Report, bool]:
    settings = GpuBenchSettings.load(flags)
    require_extra("all", "safetensors", "torch", "transformers")

    from duplexfleet_workers.models.gpu_bench.report import PARTS, measure  # It imports torch.

    parts = settings.parts.split(",") if settings.parts else list(PARTS)
    try:
        report, is_valid = await asyncio.to_thread(measure, settings.device, parts)
    except ValueError as error:
        raise SetupError(str(error)) from error
    return {"machine": machine()} | report, is_valid
