"""Loading a model's engine, tokenizer and voices, and checking a caller's setup against them."""

import secrets
import tarfile
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from duplexfleet.errors import Code, FleetError, SetupError, excerpt
from duplexfleet.lockstep import LockstepSetup
from duplexfleet_workers.models.common import hub
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.lockstep.engine.codec_engine import CodecEngine, load_codec_engine
from duplexfleet_workers.models.lockstep.engine.datatypes import (
    Sampling,
    SystemPrompt,
    VoicePrompt,
    load_voice,
)
from duplexfleet_workers.models.lockstep.engine.engine import Engine
from duplexfleet_workers.models.lockstep.engine.loading import (
    CODEC_DTYPE,
    CONFIG_FILE,
    MIMI_FILE,
    MOSHI_FILE,
    RANDOM_MODELS,
    VOICES_FILE,
    CacheOptions,
    load_engine,
    random_voice,
)
from duplexfleet_workers.models.lockstep.engine.mimi.transformers_layout import is_mimi_folder
from duplexfleet_workers.models.lockstep.engine.protocol import LockstepEngine
from duplexfleet_workers.models.lockstep.settings import DEFAULT_MODEL, LockstepSettings
from duplexfleet_workers.models.lockstep.tokenizer import (
    PlaceholderTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
)

_TOKENIZER_FILE = "tokenizer_spm_32k_3.model"
_FILES = CONFIG_FILE, MIMI_FILE, MOSHI_FILE, VOICES_FILE, _TOKENIZER_FILE
_PUBLISHED_VOICES = [
    f"{family}{number}.pt"
    for family, count in {"NATF": 4, "NATM": 4, "VARF": 5, "VARM": 5}.items()
    for number in range(count)
]


@dataclass(frozen=True)
class LoadedModel:
    """The engine, the tokenizer and the voices, which all of a worker's calls share."""

    id: str
    engine: LockstepEngine
    tokenizer: Tokenizer
    voices: dict[str, VoicePrompt]
    settings: LockstepSettings
    checks: SelfChecks = field(default_factory=SelfChecks)

    @property
    def is_codec_only(self) -> bool:
        return isinstance(self.engine, CodecEngine)

    @property
    def description(self) -> str:
        if self.is_codec_only:
            return "Only the Mimi codec, for building clients: it returns the caller's own audio."
        if self.id in RANDOM_MODELS:
            return "Random weights, for tests and timing: its speech is noise."
        return f"{'PersonaPlex' if self.engine.is_personaplex else 'Moshi'}, in 80 ms lockstep."

    def complete(self, setup: LockstepSetup) -> LockstepSetup:
        """Return the setup with its defaults filled in, and any missing seed drawn at random."""
        if self.engine.is_personaplex:
            persona = setup.persona.strip() or self.settings.default_persona
            setup = setup.but(voice=setup.voice or self.settings.default_voice, persona=persona)
        seeds = {"text_seed": setup.text_seed, "audio_seed": setup.audio_seed}
        return setup.but(**{k: secrets.randbits(31) for k, seed in seeds.items() if seed is None})

    def prompt_for(self, setup: LockstepSetup) -> SystemPrompt:
        """Build the system prompt, or raise `FleetError` if the voice or persona cannot be used.

        A voice's name is only looked up among the loaded voices, so a caller can never name a file.
        """
        if setup.voice and setup.voice not in self.voices:
            listed = ", ".join(self.voices) or "none"
            message = f"there is no voice named {excerpt(setup.voice)}; the voices are: {listed}"
            raise FleetError(Code.UNKNOWN_VOICE, message, "voice")
        if not (persona := setup.persona.strip()):
            return SystemPrompt(self.voices.get(setup.voice), ())
        if not self.engine.is_personaplex:
            raise FleetError(Code.INVALID_EVENT, f"{self.id} takes no persona", "persona")
        persona = persona.removeprefix("<system>").removesuffix("<system>").strip()
        tokens = self.tokenizer.encode(f"<system> {persona} <system>")
        prompt = SystemPrompt(self.voices.get(setup.voice), tuple(tokens))
        if (over := self.engine.prompt_positions(prompt) - self.engine.max_prompt_positions) > 0:
            message = f"the persona is {over} tokens over the model's limit"
            raise FleetError(Code.LIMIT_EXCEEDED, message, "persona")
        return prompt


def sampling_of(setup: LockstepSetup) -> Sampling:
    return Sampling(
        setup.text_temperature,
        setup.text_top_k,
        setup.audio_temperature,
        setup.audio_top_k,
        setup.text_seed or 0,
        setup.audio_seed or 0,
    )


def load_model(settings: LockstepSettings) -> LoadedModel:
    """Raises `SetupError` if the files cannot be loaded, or the default prompt is unusable."""
    device, dtype = hub.placement(settings)
    name = settings.model or DEFAULT_MODEL
    source = name if name in RANDOM_MODELS else hub.download(name, files=_FILES)
    if name not in RANDOM_MODELS and is_mimi_folder(Path(source)):
        with hub.loading(name, device, CODEC_DTYPE):
            codec_engine = load_codec_engine(Path(source), device, settings.slots)
        return LoadedModel(name, codec_engine, PlaceholderTokenizer(), {}, settings)
    cache, checks = CacheOptions(settings.kv_cache, settings.context), SelfChecks()
    with hub.loading(name, device, dtype):
        engine = load_engine(
            source, device, dtype, settings.slots, settings.keep_persona, cache, checks
        )
        if name in RANDOM_MODELS:
            voices = {v: random_voice(engine.width, n) for n, v in enumerate(_PUBLISHED_VOICES)}
            model = LoadedModel(name, engine, PlaceholderTokenizer(), voices, settings, checks)
        else:
            tokenizer = SentencePieceTokenizer(Path(source, _TOKENIZER_FILE))
            voices = _read_voices(Path(source), engine)
            model = LoadedModel(name, engine, tokenizer, voices, settings, checks)
    try:
        model.prompt_for(model.complete(LockstepSetup()))
    except FleetError as error:
        raise SetupError(f"--default-{error.field} does not suit {name}: {error}") from None
    return model


def _read_voices(folder: Path, engine: Engine) -> dict[str, VoicePrompt]:
    """Read the published archive, without unpacking it, and any `voices` folder beside it."""
    files: dict[str, bytes] = {}
    if engine.is_personaplex and (folder / VOICES_FILE).exists():
        try:
            with tarfile.open(folder / VOICES_FILE) as archive:
                for member in archive:
                    if member.isfile() and (file := archive.extractfile(member)):
                        files[PurePosixPath(member.name).name] = file.read()
        except (tarfile.TarError, EOFError) as error:
            raise ValueError(f"{VOICES_FILE} is damaged: {error}") from error
    if engine.is_personaplex:
        files |= {path.name: path.read_bytes() for path in folder.glob("voices/*.pt")}
    voices = {}
    for name in sorted(files):
        # Archives made on macOS have a metadata file, ._NAME, beside each real one.
        if name.endswith(".pt") and not name.startswith("."):
            try:
                voices[name] = load_voice(files[name], engine.width)
            except ValueError as error:
                raise ValueError(f"the voice {name}: {error}") from error
    return voices
