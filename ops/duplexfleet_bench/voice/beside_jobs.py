"""What three transcription jobs cost a caller, and what a caller costs them."""

import asyncio
import contextlib
import itertools
import logging
import math
import random
from collections.abc import AsyncIterator, Mapping, Sequence
from time import monotonic
from typing import Any

import httpx
import numpy as np

from duplexfleet.errors import SetupError
from duplexfleet.media import audio
from duplexfleet.media.audio import Samples
from duplexfleet.media.audio_files import encode_wav
from duplexfleet.media.formats import PCM_24K
from duplexfleet.process.tasks import running
from duplexfleet_bench.harness import Report
from duplexfleet_bench.voice.conversations import converse
from duplexfleet_bench.voice.turns import MeasuredTurn, live_turn, median_wait_s, wait_ratio

log = logging.getLogger(__name__)

JOBS = 3

_PAUSES_S = 0.3, 0.3, 0.3, 0.8  # Between a recording's sentences. The longest one ends a turn.
_LONG_RECORDING_S = 600  # Its jobs outlast a turn, and are then cancelled.
_POLL_S = 0.5
_TIMEOUT_S = 900


async def time_beside_jobs(
    urls: Mapping[str, str], questions: Sequence[Samples], recording_s: float
) -> tuple[Report, bool]:
    """The run is valid if the jobs outlasted every turn that was timed beside them."""
    long_file, file = _recording(questions, _LONG_RECORDING_S), _recording(questions, recording_s)
    alone: dict[str, list[MeasuredTurn]] = {side: [] for side in urls}
    beside: dict[str, list[MeasuredTurn]] = {side: [] for side in urls}
    is_valid = True
    for question, (side, url) in itertools.product(questions, urls.items()):
        alone[side].append(await live_turn(url, question))
        async with _submitted(url, long_file) as jobs:
            await jobs.until("running")
            beside[side].append(await live_turn(url, question))
            is_valid &= set(await jobs.statuses()) == {"running"}
        waits_s = alone[side][-1].wait_s, beside[side][-1].wait_s
        log.info("%s: %.2f s alone, and %.2f s beside the jobs", side, *waits_s)
    speeds = {}
    for side, url in urls.items():
        log.info("%s: timing the jobs", side)
        alone_s = await _time_jobs_s(url, file)
        async with running(converse(url, questions, random.Random(0), lambda _: None, math.inf)):
            beside_s = await _time_jobs_s(url, file)
        speeds[side] = {"alone": round(alone_s, 1), "beside_a_caller": round(beside_s, 1)}
    report: Report = {
        "first_audio_s": {
            side: {"alone": median_wait_s(alone[side]), "beside_jobs": median_wait_s(beside[side])}
            for side in urls
        },
        "beside_jobs_over_alone": {side: wait_ratio(beside[side], alone[side]) for side in urls},
        "replies_with_a_gap": {
            side: sum(turn.playback.gap_s > 0 for turn in beside[side]) for side in urls
        },
        "recording_s": recording_s,
        "jobs_done_in_s": speeds,
    }
    return report, is_valid


class _Jobs:
    """The transcriptions that were submitted to one gateway."""

    def __init__(self, client: httpx.AsyncClient) -> None:
        self._client = client
        self._paths: list[str] = []

    async def submit(self, file: bytes) -> None:
        job = await self._request("POST", "/v1/jobs", files={"file": ("speech.wav", file)})
        self._paths.append(f"/v1/jobs/{job['id']}")

    async def statuses(self) -> list[str]:
        return [(await self._request("GET", path))["status"] for path in self._paths]

    async def until(self, status: str) -> None:
        """Wait until each job has had this status, or is completed."""
        async with asyncio.timeout(_TIMEOUT_S):
            while not (statuses := set(await self.statuses())) <= {status, "completed"}:
                if "failed" in statuses:
                    raise SetupError("a transcription job failed: see the log above")
                await asyncio.sleep(_POLL_S)

    async def remove(self) -> None:
        for path in self._paths:
            await self._request("DELETE", path)

    async def _request(self, method: str, path: str, **content: Any) -> Any:
        return (await self._client.request(method, path, **content)).raise_for_status().json()


@contextlib.asynccontextmanager
async def _submitted(url: str, file: bytes) -> AsyncIterator[_Jobs]:
    base_url = url.replace("ws", "http", 1)
    async with httpx.AsyncClient(base_url=base_url, timeout=_TIMEOUT_S, trust_env=False) as client:
        jobs = _Jobs(client)
        try:
            for _ in range(JOBS):
                await jobs.submit(file)
            yield jobs
        finally:
            await jobs.remove()
    await asyncio.sleep(4 * _POLL_S)  # A cancelled job's slot is free within a second or so.


async def _time_jobs_s(url: str, file: bytes) -> float:
    began_at = monotonic()
    async with _submitted(url, file) as jobs:
        await jobs.until("completed")
        return monotonic() - began_at


def _recording(sentences: Sequence[Samples], length_s: float) -> bytes:
    rate_hz = PCM_24K.rate_hz
    spaced = [
        np.pad(sentence, (0, round(pause_s * rate_hz)))
        for sentence, pause_s in zip([*sentences] * len(_PAUSES_S), itertools.cycle(_PAUSES_S))
    ]
    samples = np.resize(np.concatenate(spaced), round(length_s * rate_hz))
    return encode_wav(audio.encode(samples, PCM_24K), rate_hz)
