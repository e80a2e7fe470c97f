"""Qwen3-Omni's streaming loop against transformers' `generate`, on a tiny random checkpoint."""

import asyncio
import contextlib
import copy
import functools
import gc
import json
import re
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import (
    AutoTokenizer,
    DynamicCache,
    Qwen3OmniMoeForConditionalGeneration,
    WhisperFeatureExtractor,
)
from transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe import (
    _get_feat_extract_output_lengths,
)

from duplexfleet.conversation import Message, Setup, Speech, ToolCall, ToolResult
from duplexfleet.errors import Code, FleetError
from duplexfleet.events import Text
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.voice import loading
from duplexfleet_workers.models.voice.model import default_slots
from duplexfleet_workers.models.voice.omni import code_predictor, model, network, speech
from duplexfleet_workers.models.voice.omni.model import OmniModel
from duplexfleet_workers.models.voice.prompt import Prompt
from duplexfleet_workers.models.voice.reply_model import AudioSpec, Meter
from duplexfleet_workers.models.voice.settings import VoiceSettings
from duplexfleet_workers.sdk.session import Session
from tests.support import tiny_omni
from tests.support.decode_budgets import DeviceUse, StandInGraphs
from tests.support.offline import Recorder, model_thread

pytestmark = pytest.mark.filterwarnings("ignore:Passing `repetition_penalty`")

SEED = 7
ROUNDING = 1e-5
AUDIO = "<|audio_start|><|audio_pad|><|audio_end|>"


def noise(seconds):
    samples = int(seconds * 16_000)
    swell = np.sin(np.arange(samples) / 900)
    return (np.random.default_rng(samples).normal(0, 0.1, samples) * swell).astype(np.float32)


def asking(*items, recordings=None, max_new_tokens=40, **setup):
    items = [Message("", "user", item) if isinstance(item, str) else item for item in items]
    return Prompt(Setup(**setup), items, max_new_tokens, recordings or {})


def chat(*turns):
    closed = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)
    return closed + "<|im_start|>assistant\n"


@dataclass
class Reply:
    prompt_tokens: list = field(default_factory=list)
    tokens: list = field(default_factory=list)
    codes: list = field(default_factory=list)
    pieces: list = field(default_factory=list)
    meter: Meter = field(default_factory=Meter)

    @property
    def text(self):
        return "".join(piece.text for piece in self.pieces if isinstance(piece, Text))

    @property
    def waveform(self):
        return np.concatenate([[], *(p for p in self.pieces if not isinstance(p, Text))])

    def assert_sounds_like(self, other, tolerance=ROUNDING):
        assert self.codes == other.codes
        assert other.waveform.std() > 0.02
        np.testing.assert_allclose(self.waveform, other.waveform, rtol=0, atol=tolerance)


class TransformersOmni:
    """transformers alone, with the inputs that the checkpoint's processor would make."""

    def __init__(self, folder):
        self.model = Qwen3OmniMoeForConditionalGeneration.from_pretrained(folder)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self._extractor = WhisperFeatureExtractor.from_pretrained(folder)

    def answer(self, text, recordings=(), seed=SEED, **options):
        answer, features = Reply(), {}
        if recordings:
            heard = self._extractor(
                list(recordings),
                sampling_rate=16_000,
                padding=True,
                truncation=False,
                return_attention_mask=True,
                return_tensors="pt",
            )
            features = {
                "input_features": heard["input_features"],
                "feature_attention_mask": heard["attention_mask"],
            }
            counts = iter(_get_feat_extract_output_lengths(heard["attention_mask"].sum(dim=1)))
            text = re.sub(r"<\|audio_pad\|>", lambda pad: pad[0] * int(next(counts)), text)
        inputs = self.tokenizer(text, return_tensors="pt")
        answer.prompt_tokens = inputs["input_ids"][0].tolist()
        end = self.model.config.im_end_token_id
        with self.model.code2wav.register_forward_pre_hook(
            lambda _, arguments: answer.codes.extend(map(tuple, arguments[0][0].T.tolist()))
        ):
            torch.manual_seed(seed)
            output = self.model.generate(**inputs, **features, thinker_eos_token_id=end, **options)
        tokens, *waveforms = output if isinstance(output, tuple) else [output]
        answer.tokens = [t for t in tokens[0, len(answer.prompt_tokens) :].tolist() if t != end]
        answer.pieces = [Text(self.tokenizer.decode(answer.tokens).strip())]
        answer.pieces += [waveform[0, 0].numpy() for waveform in waveforms]
        return answer


class TappedModel:
    """A loaded model and a session, with a record of every step that each reply took."""

    def __init__(self, model, session):
        self.model, self.session = model, session
        self.steps = []  # Of (answer, step).
        self._answers = {}  # By the task that awaits it.
        self._untapped = model._network.generate
        model._network.generate = self._tap

    def _tap(self, inputs, *arguments):
        answer = self._answers[asyncio.current_task()]
        answer.prompt_tokens = inputs.tokens.tolist()

        def steps():
            with contextlib.closing(self._untapped(inputs, *arguments)) as untapped:
                for step in untapped:
                    self.steps.append((answer, step))
                    answer.tokens += [] if step.token is None else [step.token]
                    answer.codes += [] if step.codes is None else [step.codes]
                    yield step

        self.latest_job = steps()
        return self.latest_job

    async def answer(self, prompt, until=lambda piece: False):
        answer = self._answers[asyncio.current_task()] = Reply()
        reply = self.model.reply(self.session, prompt, answer.meter)
        async with contextlib.aclosing(reply):
            async for piece in reply:
                answer.pieces.append(piece)
                if until(piece):
                    break
        return answer


load_network = functools.cache(network.OmniNetwork.load)


@contextlib.asynccontextmanager
async def tapped_model(folder, device="cpu", dtype=torch.float32, warms_up=True, **settings):
    async with model_thread() as thread:
        arguments = (folder, torch.device(device), dtype, VoiceSettings(**settings), thread)
        model = await thread.load(OmniModel, "tiny", *arguments)
        if warms_up:
            await model.warm_up()
        with ThreadPoolExecutor(1) as threads:
            yield TappedModel(model, Session("test", Recorder(), threads))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_omni.write_checkpoint(tmp_path_factory.mktemp("omni"))


@pytest.fixture(scope="module")
def reference(folder):
    return TransformersOmni(folder)


@pytest.fixture(autouse=True)
def seeded_and_loaded_once(monkeypatch):
    """Each test taps its own shallow copy of the network, which shares the weights."""
    monkeypatch.setattr(model, "_new_seed", lambda: SEED)
    shared = SimpleNamespace(load=lambda *source: copy.copy(load_network(*source)))
    monkeypatch.setattr(model, "OmniNetwork", shared)


@pytest.fixture
async def tapped(folder):
    async with tapped_model(folder, warms_up=False) as tapped:
        yield tapped


def spoken(item_id, transcript=None, text=""):
    return Message(item_id, "user", text, Speech(transcript))


RULES = "Reply briefly. " * 9  # The first slice of the prompt then has nothing for the talker.
CASES = {
    "text": (asking("Hello?"), chat(("user", "Hello?"))),
    "audio": (asking(spoken("a"), recordings={"a": noise(0.7331)}), chat(("user", AUDIO))),
    "audio of several windows": (
        asking(spoken("a"), recordings={"a": noise(16.43)}),
        chat(("user", AUDIO)),
    ),
    "several turns": (
        asking(
            spoken("old", "Only these words are left."),
            Message("", "assistant", speech=Speech("I see.")),
            spoken("lost"),
            spoken("a", "The recording is preferred."),
            ToolCall("", "call", "clock", "{}"),
            ToolResult("", "call", "noon"),
            spoken("b", text="And this?"),
            recordings={"a": noise(1.5), "b": noise(2.2)},
            instructions=RULES,
            voice="aiden",
        ),
        chat(
            ("system", RULES),
            ("user", "Only these words are left."),
            ("assistant", "I see."),
            ("user", AUDIO),
            ("assistant", "clock {}"),
            ("user", "noon"),
            ("user", AUDIO + "And this?"),
        ),
    ),
}


@pytest.mark.parametrize("case", CASES)
async def test_tokens_codes_and_sound_equal_generate(tapped, reference, case):
    prompt, text = CASES[case]
    voice = {"speaker": prompt.setup.voice} if prompt.setup.voice else {}
    expected = reference.answer(text, prompt.recordings.values(), **voice)
    answer = await tapped.answer(prompt)
    assert answer.prompt_tokens == expected.prompt_tokens
    assert (answer.tokens, answer.text) == (expected.tokens, expected.text)
    answer.assert_sounds_like(expected)
    assert answer.meter == Meter(
        input_tokens=len(expected.prompt_tokens),
        input_audio_tokens=expected.prompt_tokens.count(reference.tokenizer.vocab["<|audio_pad|>"]),
        output_tokens=tiny_omni.WORDS + len(expected.codes),
        output_audio_tokens=len(expected.codes),
    )


async def test_a_long_recording_is_heard_in_steps_as_it_would_be_whole(tapped, reference):
    heard = {"whole": [], "in steps": []}

    def tap(model, name):
        return model.thinker.model.audio_tower.register_forward_hook(
            lambda _, __, output: heard[name].append(output.last_hidden_state)
        )

    recording = noise(24.43)
    with tap(reference.model, "whole"), tap(tapped.model._network._model, "in steps"):
        reference.answer(chat(("user", AUDIO)), [recording], return_audio=False)
        await tapped.answer(asking(spoken("a"), recordings={"a": recording}, speaks=False))
    assert len(heard["in steps"]) == 3
    torch.testing.assert_close(torch.cat(heard["in steps"]), *heard["whole"])


async def test_the_first_audio_leaves_before_the_text_is_half_made(tapped):
    answer = await tapped.answer(asking("Hello?"))
    is_text = [isinstance(piece, Text) for piece in answer.pieces]
    assert is_text.index(False) < sum(is_text) / 2
    assert (tapped.model.audio, tapped.model.voices[0]) == (AudioSpec(24_000), "ethan")
    assert sorted(tapped.model.voices) == sorted(tiny_omni.VOICES)


async def test_an_answer_that_is_cut_short_is_spoken_to_its_last_word(tapped, reference):
    answer = await tapped.answer(asking("Hello?", max_new_tokens=5))
    # `generate` does not give the talker its last token, even if that is a word.
    expected = reference.answer(chat(("user", "Hello?")), thinker_max_new_tokens=6)
    assert answer.tokens == expected.tokens[:5]
    answer.assert_sounds_like(expected)
    assert answer.meter.is_cut_short


async def test_a_temperature_samples_the_text_as_generate_does(tapped, reference):
    options = {"return_audio": False, "thinker_do_sample": True, "thinker_temperature": 1.3}
    expected = reference.answer(chat(("user", "Hello?")), seed=SEED + 1, **options)
    warm, cold, greedy = [
        await tapped.answer(asking("Hello?", temperature=temperature, speaks=False))
        for temperature in (1.3, 1e-40, 0)
    ]
    assert warm.tokens == expected.tokens != greedy.tokens
    assert cold.tokens == greedy.tokens


@pytest.mark.parametrize("chunk_frames", [1, 7])
def test_the_vocoder_gives_the_whole_waveform_from_bounded_work(reference, chunk_frames):
    code2wav = reference.model.code2wav
    codes = torch.randint(64, (45, 4), generator=torch.Generator().manual_seed(0))
    vocoder, widths = speech.Vocoder(code2wav), []
    with torch.inference_mode():
        whole = code2wav(codes.T[None])[0, 0].numpy()
        with code2wav.upsample[0][0].register_forward_pre_hook(
            lambda _, arguments: widths.append(arguments[0].shape[-1])
        ):
            chunks = [vocoder.decode(chunk.tolist()) for chunk in codes.split(chunk_frames)]
    np.testing.assert_allclose(np.concatenate(chunks), whole, rtol=0, atol=ROUNDING)
    assert max(widths) == chunk_frames + 10
    assert all(layer.keys.shape[2] < 6 for layer in vocoder._cache.layers)


async def test_two_replies_are_interleaved_and_each_is_as_it_would_be_alone(tapped):
    prompts = [CASES["audio"][0], asking("Hello?", voice="chelsie", temperature=0.8)]
    alone = [await tapped.answer(prompt) for prompt in prompts]
    tapped.steps.clear()
    together = await asyncio.gather(*map(tapped.answer, prompts))
    for answer, expected in zip(together, alone, strict=True):
        assert answer.text == expected.text
        answer.assert_sounds_like(expected, tolerance=0)
    assert alone[0].text != alone[1].text
    owners = [id(answer) for answer, _ in tapped.steps]
    assert np.count_nonzero(np.diff(owners)) > tiny_omni.WORDS


@pytest.fixture
def caches(tapped, monkeypatch):
    """Weak references to every cache that is made. Freeing them must not need the collector."""
    caches = []

    def watched(**options):
        caches.append(weakref.ref(cache := DynamicCache(**options)))
        return cache

    for module in (code_predictor, network, speech):
        monkeypatch.setattr(module, "DynamicCache", watched)
    gc.disable()
    yield caches
    gc.enable()


async def test_a_cancel_stops_the_steps_and_frees_the_caches(tapped, caches):
    answer = await tapped.answer(asking("Hello?"), until=lambda piece: not isinstance(piece, Text))
    steps, job = len(tapped.steps), tapped.latest_job
    await tapped.answer(asking("Another.", speaks=False))
    assert {cache() for cache in caches} == {None}
    assert sum(owner is answer for owner, _ in tapped.steps) == steps
    assert next(job, None) is None
    assert len(answer.tokens) < tiny_omni.WORDS
    frames = network.CHUNK_FRAMES
    assert answer.meter.output_audio_tokens == frames
    assert answer.meter.output_tokens == len(answer.text.split()) + frames


async def test_a_failure_hits_only_its_own_caller(tapped, caches):
    expected = await tapped.answer(asking("Hello?"))
    broken = asking(spoken("a"), recordings={"a": noise(1) * np.nan})
    error, answer = await asyncio.gather(
        tapped.answer(broken), tapped.answer(asking("Hello?")), return_exceptions=True
    )
    assert isinstance(error, RuntimeError)
    assert {cache() for cache in caches} == {None}
    answer.assert_sounds_like(expected, tolerance=0)


async def test_for_text_alone_the_talker_does_no_work(tapped, reference):
    calls = []
    talker = tapped.model._network._model.talker.model
    with talker.register_forward_hook(lambda *_: calls.append(1)):
        answer = await tapped.answer(asking("Hello?", speaks=False))
    assert answer.text == reference.answer(chat(("user", "Hello?")), return_audio=False).text
    assert not calls
    assert (answer.waveform.size, answer.meter.output_audio_tokens) == (0, 0)


async def test_a_checkpoint_without_a_talker_only_writes(tmp_path):
    async with tapped_model(tiny_omni.write_checkpoint(tmp_path, has_talker=False)) as tapped:
        assert (tapped.model.audio, tapped.model.voices) == (None, ())
        answer = await tapped.answer(asking("Hello?", voice="one of Piper's"))
    assert (len(answer.text.split()), answer.waveform.size) == (tiny_omni.WORDS, 0)


async def test_a_checkpoint_that_lacks_weights_is_refused(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config["code2wav_config"]["num_hidden_layers"] += 1
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="weights, such as code2wav"):
        network.OmniNetwork.load(str(tmp_path), torch.device("cpu"), torch.float32)


def test_the_weights_do_not_pass_through_the_hosts_memory(folder, monkeypatch):
    devices = set()

    def load_and_look(*arguments, load=network.load_whole, **options):
        loaded = load(*arguments, **options)
        devices.update(weight.device.type for weight in loaded.parameters())
        return loaded

    monkeypatch.setattr(network, "load_whole", load_and_look)
    # The meta device stands for a GPU. Looking for the hub's kernels would fail on it.
    network.OmniNetwork.load(folder, torch.device("meta"), torch.float32)
    assert devices == {"meta"}


async def test_cudnn_attention_is_off_in_every_step_and_only_there(tapped, monkeypatch):
    seen = set()

    def attend(*arguments, attend=torch.nn.functional.scaled_dot_product_attention, **options):
        seen.add(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    await tapped.answer(CASES["audio"][0], until=lambda piece: not isinstance(piece, Text))
    assert (seen, torch.backends.cuda.cudnn_sdp_enabled()) == ({False}, True)


@pytest.fixture
def predictor(tapped):
    """A code predictor of this test's own, which `tapped` uses."""
    own = tapped.model._network
    own.code_predictor = code_predictor.CodePredictor(own._model.talker)
    return own.code_predictor


async def test_replies_that_share_the_graph_each_get_the_codes_of_generate(
    tapped, predictor, reference
):
    predictor.capture(checks := SelfChecks(), graphs := StandInGraphs())
    assert checks.passed == ["code predictor graph"]
    graphs.replays.clear()
    texts = "Hello?", "Another."
    answers = await asyncio.gather(*(tapped.answer(asking(text)) for text in texts))
    for text, answer in zip(texts, answers, strict=True):
        answer.assert_sounds_like(reference.answer(chat(("user", text))))
    assert graphs.replays.total() == sum(len(answer.codes) + 1 for answer in answers)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda own: own._logits[-1].neg_(),
        lambda own: own._rows[-1].zero_(),
        lambda own: own._noise.reciprocal_(),
        lambda own: 1 / 0,
    ],
    ids=["wrong logits", "a lost embedding", "other noise", "raises"],
)
async def test_a_graph_that_fails_its_check_is_reported_and_not_used(tapped, predictor, spoil):
    def capture(run, shapes, device):
        return {shape: lambda shape=shape: (run(shape), spoil(predictor)) for shape in shapes}

    expected = await tapped.answer(asking("Hello?", max_new_tokens=2))
    predictor.capture(checks := SelfChecks(), capture)
    assert checks.failed == ["code predictor graph"]
    answer = await tapped.answer(asking("Hello?", max_new_tokens=2))
    answer.assert_sounds_like(expected, tolerance=0)


async def test_a_frame_has_one_host_read_and_its_predictor_none_and_no_new_shape(tapped, predictor):
    talker = speech.Talker(tapped.model._network._model, predictor, "ethan", SEED)
    talker.begin(tapped.model._network.header)
    with DeviceUse() as whole:
        frames = [talker.step(token) for token in range(10)]
    assert whole.host_reads == len(frames) == len(set(frames))

    with DeviceUse() as use:
        for rows in torch.randn(10, 2, 1, predictor._rows.shape[1]):
            codes, _ = predictor.predict(*rows, torch.Generator())
    assert (use.host_reads, len(use.attention_shapes)) == (0, len(codes))


async def test_a_gpu_worker_has_one_slot(folder):
    settings = VoiceSettings(model=folder, device="cpu")
    async with model_thread() as thread:
        _, *sizing = loading._reply_model(settings, None, thread, SelfChecks())
    assert default_slots(settings, "cuda", *sizing) == 1


async def test_a_talker_that_never_ends_is_stopped(tapped, monkeypatch):
    monkeypatch.setattr(speech.Talker, "step", lambda self, token: (1, 2, 3, 4))
    answer = await tapped.answer(asking("Hello?", max_new_tokens=2))
    assert len(answer.codes) == network.SPARE_FRAMES + 2 * network.FRAMES_PER_TOKEN

    monkeypatch.setattr(network, "MAX_FRAMES", 3)
    answer = await tapped.answer(asking("Hello?"))
    assert (len(answer.codes), len(answer.tokens)) == (3, tiny_omni.WORDS)
    assert answer.meter.is_cut_short


async def test_an_empty_answer_has_no_sound(tapped, monkeypatch, reference):
    monkeypatch.setattr(
        network, "_sample_text_token", lambda *_: reference.model.config.im_end_token_id
    )
    answer = await tapped.answer(asking("Hello?"))
    assert (answer.pieces, answer.meter.output_tokens) == ([], 0)


async def test_it_answers_instructions_alone_and_an_empty_recording(tapped):
    for prompt in (asking(instructions="Greet."), asking(spoken("a"), recordings={"a": noise(0)})):
        answer = await tapped.answer(prompt)
        assert len(answer.tokens) == tiny_omni.WORDS < len(answer.codes)


async def test_a_callers_text_never_becomes_control_tokens(tapped, reference):
    text = tiny_omni.SPECIAL + "<tool_call>"
    answer = await tapped.answer(asking(text, instructions=text, speaks=False))
    added = reference.tokenizer.added_tokens_decoder
    controls = [added[token].content for token in answer.prompt_tokens if token in added]
    assert controls == ["<|im_start|>", "<|im_end|>"] * 2 + ["<|im_start|>"]
    assert reference.tokenizer.decode(answer.prompt_tokens) == chat(
        ("system", text), ("user", text)
    )


async def test_old_turns_roll_off_and_what_cannot_be_served_is_refused(folder, reference):
    async with tapped_model(folder, context_tokens=128) as tapped:
        recordings = {"a": noise(5)}
        prompt = asking(spoken("a"), "x" * 30, recordings=recordings, instructions="Be kind.")
        answer = await tapped.answer(prompt)
        kept = chat(("system", "Be kind."), ("user", "x" * 30))
        assert reference.tokenizer.decode(answer.prompt_tokens) == kept
        with pytest.raises(FleetError) as refusal:
            await tapped.answer(asking(spoken("a"), recordings={"a": noise(7)}))
        assert refusal.value.code == Code.LIMIT_EXCEEDED


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
async def test_it_hears_and_speaks_in_bfloat16(folder, device):
    async with tapped_model(folder, device, torch.bfloat16) as tapped:
        answer = await tapped.answer(CASES["several turns"][0])
    assert len(answer.tokens) == tiny_omni.WORDS < len(answer.codes)
    assert {piece.dtype for piece in answer.pieces if not isinstance(piece, Text)} == {
        np.dtype(np.float32)
    }
    assert 0.02 < answer.waveform.std() < 1


@pytest.mark.gpu
async def test_on_cuda_it_says_what_generate_says_on_the_cpu(folder, reference):
    prompt, text = CASES["audio"]
    expected = reference.answer(text, prompt.recordings.values())
    # TensorFloat-32 would round the convolutions enough to change a draw.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        async with tapped_model(folder, "cuda") as tapped:
            answer = await tapped.answer(prompt)
    assert answer.text == expected.text
    answer.assert_sounds_like(expected, tolerance=1e-3)
