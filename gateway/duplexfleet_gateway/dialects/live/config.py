"""The `session` object of the Live protocol: reading it, and describing it."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from duplexfleet.media.formats import PCM_16K, PCM_24K, AudioFormat
from duplexfleet_gateway.dialects.fields import Json
from duplexfleet_gateway.dialects.lockstep import options
from duplexfleet_gateway.dialects.realtime import names
from duplexfleet_gateway.dialects.values import Value

_OPENAI_MODELS = re.compile(r"gpt-live[\w.-]*")
_OPENAI_VOICES = (
    names.VOICES
    | {"beacon", "bossa", "cinder", "delta", "gleam", "meridian", "quartz", "ripple", "shida"}
    | {"stone", "tempo", "vesper", "willow"}
)
_FORMAT_NAMES = {layout.encoding: name for name, layout in names.GA_FORMATS.items()}
_PCM_RATES_HZ = PCM_24K.rate_hz, PCM_16K.rate_hz
# The protocol requires a time of expiry, and a call has no length limit.
_NEVER_EXPIRES_AT = 2**31 - 1

_MAX_WARNINGS = 32
_SETTINGS = frozenset({"model", "instructions", "audio"})
_NO_EFFECT = "is not supported, and has no effect"
_REASONS = {
    "delegation": "has no effect: this model delegates nothing, and calls no tools",
    "input": "has no effect: this model takes no text history",
    "store": "has no effect: whether a call is recorded is the operator's choice",
} | dict.fromkeys(_SETTINGS, "cannot change once the session has started")


@dataclass(frozen=True)
class SessionConfig:
    """What a client asks for at the start. An empty name or persona means the fleet's default."""

    model: str
    voice: str
    persona: str
    audio_format: AudioFormat
    warnings: options.Warnings


def config_in(session: Value, also_honoured: Collection[str] = ()) -> SessionConfig:
    options.refuse_server_owned(session)
    audio = session["audio"].or_empty()
    return SessionConfig(
        fleet_model(session["model"].text(default="")),
        _voice_in(audio["output"].or_empty()["voice"]),
        (options.persona_in(session["instructions"]) or "").strip(),
        _format_in(audio["format"]),
        warnings_about(session, honoured={*_SETTINGS, *also_honoured}),
    )


def fleet_model(name: str) -> str:
    """Return the id or alias to ask the fleet for, or "" for one of OpenAI's own names."""
    return "" if _OPENAI_MODELS.fullmatch(name) else name


def warnings_about(session: Value, honoured: Collection[str] = ()) -> options.Warnings:
    """Name each setting that asks for something, and is not honoured."""
    warnings = [
        options.warning(value, _REASONS.get(name, _NO_EFFECT))
        for name, value in session.fields()
        if value.raw and name not in honoured
    ]
    return warnings[:_MAX_WARNINGS]


def describe(session_id: str, model: str, voice: str, audio_format: AudioFormat | None) -> Json:
    """The settings that really hold. A model that has no voices reports none."""
    audio: Json = {"output": {"voice": voice or None}}
    if audio_format is not None:
        name = _FORMAT_NAMES[audio_format.encoding]
        audio["format"] = {"type": name, "rate": audio_format.rate_hz}
    return {
        "id": session_id,
        "status": "active",
        "expires_at": _NEVER_EXPIRES_AT,
        "model": model,
        "audio": audio,
        "store": False,
    }


def _voice_in(voice: Value) -> str:
    name = voice["id"].name() if isinstance(voice.raw, dict) else voice.text(default="")
    return "" if name in _OPENAI_VOICES else name


def _format_in(declared: Value) -> AudioFormat:
    if not declared:
        return PCM_24K
    usual = names.GA_FORMATS[declared["type"].one_of(names.GA_FORMATS)]
    if not (rate := declared["rate"]):
        return usual
    rates_hz = _PCM_RATES_HZ if usual == PCM_24K else (usual.rate_hz,)
    return AudioFormat(usual.encoding, rate.one_of(rates_hz))
