"""A lockstep model without a network: each frame comes back as it went in, with its number."""

import asyncio
import json

import msgspec
import numpy as np

from duplexfleet import events
from duplexfleet.errors import Code, FleetError
from duplexfleet.lockstep import FRAME_SAMPLES, RATE_HZ, LockstepSetup
from duplexfleet.media import audio
from duplexfleet_workers.api import Adapter, Model, ModelSpec

VOICES = "NATF2.pt", "NATM0.pt"
DEFAULT_PERSONA = "You are a mirror."
SLOW = "Take your time."  # As a persona, it makes the prefill a long one.
LATE = "Fall behind."  # And this one drops every frame.


class Mirror(Model):
    spec = ModelSpec(
        id="mirror",
        input_modalities=("audio",),
        output_modalities=("audio", "text"),
        setup_type=LockstepSetup,
        aliases=("lockstep",),
    )

    async def open(self, session):
        adapter = MirrorAdapter(session)
        session.spawn(adapter.prime())
        return adapter


def filled_in(setup):
    setup = setup.but(voice=setup.voice or VOICES[0], persona=setup.persona or DEFAULT_PERSONA)
    if setup.voice not in VOICES:
        raise FleetError(Code.UNKNOWN_VOICE, f"the voices are {', '.join(VOICES)}", "voice")
    return setup


class MirrorAdapter(Adapter):
    """The text of a call's first frame is its setup, as JSON. That of a later one is its number."""

    def __init__(self, session):
        self.session = session
        self.setup = filled_in(session.opening_setup)
        self.primed = asyncio.Event()
        self.response = None

    async def prime(self):
        self.unanswered, self.frames = audio.NO_SAMPLES, 0
        for _ in range(2 * (self.setup.persona == SLOW)):
            self.session.announce(events.Priming())
            await asyncio.sleep(0.1)
        self.session.announce(events.Primed(self.setup))
        self.primed.set()

    async def handle(self, event):
        await self.primed.wait()
        match event:
            case events.Audio(data, layout):
                await self.answer(
                    audio.resample(audio.decode(data, layout), layout.rate_hz, RATE_HZ)
                )
            case events.Prime(voice, persona):
                given = {"voice": voice, "persona": persona}
                changes = {name: value for name, value in given.items() if value is not None}
                self.setup = filled_in(self.setup.but(**changes))
                if self.response:
                    self.response.end()
                await self.prime()
            case events.Cancel():
                self.unanswered = audio.NO_SAMPLES

    async def finish(self):
        await self.primed.wait()
        await self.answer(np.zeros(-len(self.unanswered) % FRAME_SAMPLES, np.float32))

    async def answer(self, samples):
        self.unanswered = np.concatenate([self.unanswered, samples])
        while len(self.unanswered) >= FRAME_SAMPLES:
            frame, self.unanswered = np.split(self.unanswered, [FRAME_SAMPLES])
            if self.setup.persona == LATE:
                self.session.report_dropped("audio", 1)
                continue
            if not (self.response and self.response.is_open):
                self.response = self.session.begin_response()
            layout = self.setup.output_format
            await self.response.send(events.Audio(audio.encode(frame, layout), layout))
            await self.response.send(events.Text(json.dumps(self.frames or self.described())))
            self.frames += 1

    def described(self):
        return msgspec.to_builtins(msgspec.structs.asdict(self.setup))
