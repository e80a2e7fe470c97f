"""`bench gpu`: the engines at full size, in this process."""

import time
from collections.abc import Mapping

from pydantic import Field

from duplexfleet.errors import SetupError
from duplexfleet.process.settings import Settings
from duplexfleet_bench.harness import Report, machine
from duplexfleet_workers.models.common.checks import require_extra
from duplexfleet_workers.models.gpu_bench import DEFAULT_BUDGET_S


class GpuBenchSettings(Settings):
    device: str = Field(default="auto", description="auto, cpu, cuda or cuda:N")
    parts: str = Field(default="", description="comma-separated; all by default")
    budget_s: float = Field(
        default=DEFAULT_BUDGET_S, gt=0, le=86_400, description="seconds for all the parts"
    )


async def run(flags: Mapping[str, object]) -> tuple[Report, bool]:
    settings = GpuBenchSettings.load(flags)
    deadline = time.monotonic() + settings.budget_s
    require_extra("all", "safetensors", "torch", "transformers")

    from duplexfleet_workers.models.gpu_bench.report import PARTS, measure  # It imports torch.

    parts = settings.parts.split(",") if settings.parts else list(PARTS)
    try:
        # This blocks the event loop, which has nothing else to do: only the main thread can be
        # interrupted at the deadline.
        report, is_valid = measure(settings.device, parts, deadline)
    except ValueError as error:
        raise SetupError(str(error)) from error
    return {"machine": machine()} | report, is_valid
