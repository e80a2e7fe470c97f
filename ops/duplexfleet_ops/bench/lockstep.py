"""`bench lockstep`: live callers through the whole fleet, each sending a frame every 80 ms."""

import asyncio
import time
from collections.abc import Mapping

import numpy as np
import pybase64
from pydantic import Field

from duplexfleet.lockstep import FLOAT_24K, FRAME_S, FRAME_SAMPLES, RATE_HZ
from duplexfleet.media import audio
from duplexfleet.settings import Settings
from duplexfleet.sockets import open_socket
from duplexfleet.tasks import running
from duplexfleet_ops import kinds
from duplexfleet_ops.bench.harness import Report, fleet_of, machine, percentiles_ms
from duplexfleet_ops.voice_client import AUDIO_DELTA, VoiceCall


class LockstepBenchSettings(Settings):
    callers: int = Field(default=8, ge=1, le=256, description="simultaneous callers")
    seconds: float = Field(default=30.0, ge=1, le=3600, description="length of each call")


async def run(flags: Mapping[str, object]) -> tuple[Report, bool]:
    settings = LockstepBenchSettings.load(flags)
    kind = kinds.resolve("lockstep", {"model": "random-tiny", **flags, "slots": settings.callers})
    frames = round(settings.seconds / FRAME_S)
    async with fleet_of(kind, settings.callers) as fleet:
        calls = [_call(fleet.url, number, frames) for number in range(settings.callers)]
        delays_s = await asyncio.gather(*calls)
    dropped = sum(frames - len(delays) for delays in delays_s)
    report: Report = {
        "machine": machine(),
        "model": fleet.models[0],
        "callers": settings.callers,
        "frames": {"sent": frames * settings.callers, "dropped": dropped},
        "round_trip_ms": percentiles_ms([delay for delays in delays_s for delay in delays]),
    }
    return report, dropped == 0


async def _call(url: str, number: int, frames: int) -> list[float]:
    """From when each frame was due to its answer. Each caller has a persona of its own, so the
    later ones are primed while the first are already talking."""
    chance = np.random.default_rng(number)
    async with await open_socket(url, "/v1/realtime", None, duplex="1") as socket:
        call = VoiceCall(socket)
        await call.send("session.update", session={"instructions": f"You are caller {number}."})
        await call.until("session.created")
        began_at = time.monotonic() + chance.uniform(0, FRAME_S)

        async def speak() -> None:
            for frame in range(frames):
                await asyncio.sleep(began_at + frame * FRAME_S - time.monotonic())
                noise = chance.normal(0, 0.1, FRAME_SAMPLES).astype(np.float32)
                encoded = pybase64.b64encode_as_string(audio.encode(noise, FLOAT_24K))
                layout = {"format": FLOAT_24K.encoding, "sample_rate_hz": RATE_HZ}
                await call.send("input_audio_buffer.append", audio=encoded, **layout)
            await call.send("session.close")

        delays_s: list[float] = []
        async with running(speak()):
            while (event := await call.receive()).type != "session.closed":
                if event.type == AUDIO_DELTA:
                    delays_s.append(time.monotonic() - began_at - len(delays_s) * FRAME_S)
    return delays_s
