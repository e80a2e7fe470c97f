"""`/v1/audio/duplex`: float samples in binary frames, and a few JSON messages. It never drops."""

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from duplexfleet import events
from duplexfleet.lockstep import FLOAT_24K, LockstepSetup
from duplexfleet.media.audio import check_whole
from duplexfleet_gateway.connection import Connection, Frame
from duplexfleet_gateway.dialects.base import Admission, Admit
from duplexfleet_gateway.dialects.fields import as_json, unknown_event
from duplexfleet_gateway.dialects.lockstep import options
from duplexfleet_gateway.dialects.lockstep.call import CallDialect, admit_call
from duplexfleet_gateway.dialects.values import Value, message_in


class _State(Struct):
    """A stored format: add fields with defaults, and rename none."""

    sampling: LockstepSetup  # Without the prompts, which may be long and are not needed again.
    warnings: options.Warnings = msgspec.field(default_factory=list)  # For the next `ready`.
    awaits_ready: bool = True


class PcmDialect(CallDialect):
    name = "pcm"

    def __init__(self) -> None:
        self._state: _State = _State(LockstepSetup(is_live=False))

    async def negotiate(self, connection: Connection, admit: Admit) -> Admission:
        query = options.query_value(connection.query)
        setup = self._settings_in(query, self._state.sampling)
        model = connection.query.get("model")
        frame = await connection.receive()
        if isinstance(frame, str) and (message := _message_in(frame))["type"].raw == "open":
            setup = self._settings_in(message, setup)
            model = model or message["model"].text(default="")
        else:
            self._state.awaits_ready = False
            connection.unread(frame)
        self._state.sampling = setup.but(voice="", persona="")
        return await admit_call(admit, model, setup)

    def decode(self, frame: Frame) -> Iterator[events.Input]:
        if isinstance(frame, bytes):
            check_whole(frame, FLOAT_24K)
            if frame:
                yield events.Audio(frame, FLOAT_24K)
        elif (message := _message_in(frame))["type"].raw == "close":
            yield events.Finish()
        else:
            warnings: options.Warnings = []
            asked = options.with_sampling(self._state.sampling, message, warnings)
            if asked != self._state.sampling:
                warnings.append(options.sampling_is_fixed())
            prime = events.Prime(*_prompts_in(message))
            self._state.warnings = warnings
            yield prime

    def encode(self, event: events.Output) -> Iterator[Frame]:
        match event:
            case events.Delta(content=events.Audio(data)):
                yield data
            case events.Delta(content=events.Text(text)):
                yield as_json({"type": "text", "text": text})
            case events.Primed() if not self._state.awaits_ready:
                self._state.awaits_ready = True  # Only an `open` leads to another.
            case events.Primed():
                warnings, self._state.warnings = self._state.warnings, []
                yield as_json({"type": "ready"} | ({"warnings": warnings} if warnings else {}))
            case events.Error(code, message, field):
                yield as_json({"type": "error", "error": message, "code": code, "field": field})
            case events.Closed(error=None):
                yield as_json({"type": "done"})

    def _settings_in(self, source: Value, setup: LockstepSetup) -> LockstepSetup:
        setup = options.with_sampling(setup, source, self._state.warnings)
        return options.with_prompts(setup, *_prompts_in(source))


def _message_in(frame: str) -> Value:
    message = message_in(frame)
    if (kind := message["type"].text()) not in ("open", "close"):
        raise unknown_event(kind)
    return message


def _prompts_in(source: Value) -> tuple[str | None, str | None]:
    return options.voice_in(source["voice"]), options.persona_in(source["persona"])
