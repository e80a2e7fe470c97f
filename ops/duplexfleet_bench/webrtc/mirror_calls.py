"""Calls to the mirror model, in which human speech flows both ways all the time."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator
from dataclasses import dataclass

from duplexfleet.process.tasks import running
from duplexfleet_bench.waiting import deadline
from duplexfleet_bench.webrtc.client import WebRtcCall, webrtc_call
from duplexfleet_bench.webrtc.mirror import Mirror
from duplexfleet_bench.webrtc.opus import PACKET_S
from duplexfleet_bench.webrtc.round_trips import LoopedSpeech, ReturnedSecond, returned_seconds

_WARM_UP_PACKETS = 50
_PACKETS_APART = 137  # So that callers do not all pause between words at the same time.
_TOP_UP_S, _QUEUED_PACKETS = 1.0, 1500


@dataclass(frozen=True)
class MirrorCall:
    """A call, with the speech that it says from its packet `first_packet` on."""

    call: WebRtcCall
    speech: LoopedSpeech
    first_packet: int

    def top_up(self) -> None:
        microphone = self.call.microphone
        next_packet = self.first_packet + microphone.sent + len(microphone.unsent)
        self.call.say(self.speech.packets(next_packet, _QUEUED_PACKETS - len(microphone.unsent)))

    def packets_heard(self, since: float, until: float) -> int:
        return sum(since <= packet.arrived_at < until for packet in self.call.heard)

    def returned_seconds(self, since: float, until: float) -> list[ReturnedSecond]:
        """This decodes the audio, so it is for after the call."""
        heard = [packet for packet in self.call.heard if since <= packet.arrived_at < until]
        return returned_seconds(heard, self.speech, self.call.microphone.due_at(-self.first_packet))

    def lateness_s(self, since: float, until: float) -> list[float]:
        """How long after its time this process sent each packet."""
        microphone = self.call.microphone
        first, end = (math.ceil((at - microphone.due_at(0)) / PACKET_S) for at in (since, until))
        return microphone.lateness_s[first:end]


@contextlib.asynccontextmanager
async def mirror_calls(
    url: str, count: int, speech: LoopedSpeech
) -> AsyncIterator[list[MirrorCall]]:
    """Enter once a second of audio has come back on each call. They speak until the block ends."""
    calls: list[MirrorCall] = []

    async def keep_speaking() -> None:
        while True:
            await asyncio.sleep(_TOP_UP_S)
            for each in calls:
                each.top_up()

    async with contextlib.AsyncExitStack() as stack, running(keep_speaking()):
        for number in range(count):
            call = await stack.enter_async_context(webrtc_call(url, Mirror.spec.id))
            calls.append(MirrorCall(call, speech, number * _PACKETS_APART))
            calls[-1].top_up()
        async with deadline("audio to come back"):
            for each in calls:
                await each.call.wait_heard(_WARM_UP_PACKETS)
        yield calls
