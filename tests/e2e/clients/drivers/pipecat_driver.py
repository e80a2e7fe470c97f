"""Pipecat's usual realtime pipeline, on a transport that is a microphone and a speaker."""

import asyncio

from line import BYTES_PER_S, RATE_HZ, microphone, report, run_snippet
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.transports.base_input import BaseInputTransport
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.transports.base_transport import TransportParams
from pipecat.workers.runner import WorkerRunner

TRANSPORT = TransportParams(audio_in_enabled=True, audio_out_enabled=True, video_in_enabled=True)


class MicrophoneAndCamera(BaseInputTransport):
    """The camera runs during the caller's audio. Pipecat sends one of its pictures a second."""

    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)

    async def record(self):
        async for pcm in microphone():
            await self.push_audio_frame(frames.InputAudioRawFrame(pcm, RATE_HZ, 1))
            await self.push_video_frame(frames.InputImageRawFrame(bytes(3 * 64), (8, 8), "RGB"))


class Speaker(BaseOutputTransport):
    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, frames.InterruptionFrame):
            report("interrupted")

    async def write_audio_frame(self, frame):
        await asyncio.sleep(duration_s := len(frame.audio) / BYTES_PER_S)
        report("played", duration_s)
        return True


def on_error(_, frame):
    # An `error` event, at which Pipecat stops reading, is reported with this prefix.
    report("error" if frame.error.startswith("Error") else "failed", frame.error)


async def main():
    names, source, started = run_snippet(), MicrophoneAndCamera(TRANSPORT), asyncio.Event()
    user, assistant = LLMContextAggregatorPair(names["context"])
    worker = PipelineWorker(
        Pipeline([source, user, names["llm"], Speaker(TRANSPORT), assistant]),
        params=PipelineParams(audio_in_sample_rate=RATE_HZ, audio_out_sample_rate=RATE_HZ),
        idle_timeout_secs=None,
    )
    user.add_event_handler("on_user_turn_message_added", lambda _, m: report("heard", m.content))
    assistant.add_event_handler("on_assistant_turn_stopped", lambda _, m: report("said", m.content))
    worker.add_event_handler("on_pipeline_error", on_error)
    worker.add_event_handler("on_pipeline_started", lambda *_: started.set())
    runner = WorkerRunner()
    await runner.add_workers(worker)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(runner.run())
        await started.wait()
        # This is how a Pipecat bot gives the service its context. The bot then speaks first.
        await worker.queue_frame(frames.LLMRunFrame())
        report("ready")
        await source.record()
        await worker.queue_frame(frames.EndFrame())
    report("ended")
    await asyncio.Future()  # The test takes a driver that exits for one that has crashed.


asyncio.run(main())
