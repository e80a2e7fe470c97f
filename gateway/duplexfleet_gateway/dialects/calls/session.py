"""OpenAI's `session` object, for a call whose transport fixes the format of its audio."""

from collections.abc import Sequence

from duplexfleet.conversation import Change, Notice, Setup
from duplexfleet.media.formats import AudioFormat
from duplexfleet_gateway.dialects.lockstep import options
from duplexfleet_gateway.dialects.realtime.openai_settings import session_change
from duplexfleet_gateway.dialects.values import Value

_FORMAT_FIELDS = "input_format", "output_format"


def voice_setup(sessions: Sequence[Value], audio_format: AudioFormat) -> Setup:
    """Each of `sessions` is applied over those before it."""
    setup = Setup()
    for session in sessions:
        setup = session_change(session).applied_to(setup)
    return setup.but(model="", input_format=audio_format, output_format=audio_format)


def lockstep_prompts(sessions: Sequence[Value]) -> tuple[str, str]:
    """Return the voice and the persona. One of OpenAI's voices means the worker's default."""
    voice = persona = ""
    for session in sessions:
        voice = session_change(session).applied_to(Setup(voice=voice)).voice
        persona = options.persona_in(session["instructions"]) or persona
    return voice, persona


def keeping_format(change: Change, audio_format: AudioFormat) -> Change:
    """Leave out any other format, with a notice."""
    refused = [
        field
        for field in _FORMAT_FIELDS
        if field in change.fields and getattr(change.values, field) != audio_format
    ]
    notices = (Notice(field, "the call's transport decides the audio format") for field in refused)
    fields = tuple(field for field in change.fields if field not in refused)
    return change.but(fields=fields, notices=(*change.notices, *notices))
