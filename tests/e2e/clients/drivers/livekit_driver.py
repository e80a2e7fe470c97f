"""LiveKit's `AgentSession`, with a microphone and a speaker in place of a room."""

import asyncio
import time

from line import RATE_HZ, microphone, report, run_snippet
from livekit import rtc
from livekit.agents import APIConnectionError
from livekit.agents.voice import io

TICK_S = 0.05


class Microphone(io.AudioInput):
    def __init__(self):
        super().__init__(label="microphone")
        self._chunks = microphone()
        self.has_ended = asyncio.Event()

    async def __anext__(self):
        if (pcm := await anext(self._chunks, None)) is None:
            self.has_ended.set()
            raise StopAsyncIteration
        return rtc.AudioFrame(pcm, RATE_HZ, 1, len(pcm) // 2)


class Speaker(io.AudioOutput):
    """Plays in real time, and tells the session how far it got, as a room's output does."""

    def __init__(self):
        capabilities = io.AudioOutputCapabilities(pause=False)
        super().__init__(label="speaker", capabilities=capabilities, sample_rate=RATE_HZ)
        self._reset()

    async def capture_frame(self, frame):
        await super().capture_frame(frame)
        if not self._captured_s:
            self.on_playback_started(created_at=time.time())
        self._captured_s += frame.duration

    def flush(self):
        super().flush()
        self._is_flushed = self._captured_s > 0

    def clear_buffer(self):
        if self._captured_s:
            report("interrupted")
            self._finish(interrupted=True)

    async def play(self):
        while True:
            await asyncio.sleep(TICK_S)
            if (step_s := min(TICK_S, self._captured_s - self._played_s)) > 0:
                self._played_s += step_s
                report("played", step_s)
            elif self._is_flushed:
                self._finish(interrupted=False)

    def _finish(self, interrupted):
        self.on_playback_finished(playback_position=self._played_s, interrupted=interrupted)
        self._reset()

    def _reset(self):
        self._captured_s, self._played_s, self._is_flushed = 0, 0, False


def on_item(event):
    if getattr(event.item, "role", None) == "assistant":
        report("said", event.item.text_content)


def on_error(event):
    error = event.error.error
    if "response failed" in str(error) and event.error.recoverable:
        report("failed", error.body.message)
    elif isinstance(error, APIConnectionError) and event.error.recoverable:
        report("disconnected")
    else:
        report("error", str(error))


async def main():
    names, source, speaker = run_snippet(), Microphone(), Speaker()
    session = names["session"]
    session.input.audio, session.output.audio = source, speaker
    session.on("user_input_transcribed", lambda e: e.is_final and report("heard", e.transcript))
    session.on("conversation_item_added", on_item)
    session.on("error", on_error)
    await session.start(names["agent"], record=False)
    report("ready")
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(speaker.play())
        await source.has_ended.wait()
        await session.aclose()
        report("ended")


asyncio.run(main())
