"""A lockstep model that takes no time, so that only the fleet is measured."""

import numpy as np

from duplexfleet import events
from duplexfleet.lockstep import FRAME_SAMPLES, RATE_HZ, LockstepSetup
from duplexfleet.media import audio
from duplexfleet_workers.api import Adapter, Model, ModelSpec, Response, Session

_FRAMES_PER_WORD = 4  # About as fast as people speak.


class Mirror(Model):
    """Returns each 80 ms of audio as it came, and now and then a word, as a transcript would."""

    spec = ModelSpec(
        id="mirror",
        input_modalities=("audio",),
        output_modalities=("audio", "text"),
        setup_type=LockstepSetup,
    )

    async def open(self, session: Session) -> Adapter:
        return _MirrorAdapter(session)


class _MirrorAdapter(Adapter):
    def __init__(self, session: Session) -> None:
        setup = session.opening_setup
        assert isinstance(setup, LockstepSetup)
        self._session = session
        self._format = setup.output_format
        self._unanswered = audio.NO_SAMPLES
        self._frames = 0
        self._response: Response | None = None
        session.announce(events.Primed(setup))

    async def handle(self, event: events.Input) -> None:
        if not isinstance(event, events.Audio) or event.format is None:
            return
        samples = audio.decode(event.data, event.format)
        samples = audio.resample(samples, event.format.rate_hz, RATE_HZ)
        self._unanswered = np.concatenate([self._unanswered, samples])
        while len(self._unanswered) >= FRAME_SAMPLES:
            frame, self._unanswered = np.split(self._unanswered, [FRAME_SAMPLES])
            if self._response is None or not self._response.is_open:
                self._response = self._session.begin_response()
            await self._response.send(events.Audio(audio.encode(frame, self._format), self._format))
            self._frames += 1
            if self._frames % _FRAMES_PER_WORD == 0:
                await self._response.send(events.Text(" word"))
