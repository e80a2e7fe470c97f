"""Whisper's batch against transformers' own `generate`, and the recognizer on spoken input."""

import asyncio
import contextlib
import gc
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple

import numpy as np
import pytest
import torch
import transformers

from duplexfleet.media.audio import resample
from duplexfleet_workers.models.common.hub import download
from duplexfleet_workers.models.voice.stt import whisper
from duplexfleet_workers.models.voice.stt.whisper import WhisperRecognizer
from duplexfleet_workers.models.voice.stt.whisper_batch import (
    Hypothesis,
    WhisperBatch,
    WhisperJob,
    WhisperRow,
)
from duplexfleet_workers.models.voice.stt.whisper_torch import TorchWhisper
from duplexfleet_workers.sdk.session import Session
from tests.support.offline import Recorder, model_thread
from tests.support.speech import say, silence, words

CPU = torch.device("cpu")
WEATHER = "What is the weather like in Paris this afternoon?"
TABLE = "I would like to book a table for tomorrow evening."
SECONDS = np.arange(32_000) / 16_000
HISS = np.random.default_rng(0).normal(0, 0.1, 32_000).astype(np.float32)
TONE = (0.3 * np.sin(2 * np.pi * 440 * SECONDS)).astype(np.float32)
HUM = (0.1 * np.sin(2 * np.pi * 50 * SECONDS) + HISS / 100).astype(np.float32)


def spoken(text, voice="john"):
    return np.concatenate([silence(0.3), say(text, voice=voice), silence(0.3)])


@pytest.fixture(scope="module")
def tiny():
    """The exact path."""
    return TorchWhisper(download("openai/whisper-tiny"), CPU, torch.float32)


@pytest.fixture(scope="module")
def base(load_whisper):
    """The default on a CPU, in 8 bits."""
    return load_whisper(download("openai/whisper-base"))


class WatchedRecognizer:
    def __init__(self, recognizer, session):
        self.recognizer, self.session = recognizer, session
        self.windows = []  # Of the phrases that reached the model.
        step, seen = recognizer._batcher._step, set()

        def watched_step(rows):
            jobs = [row.job for row in rows]
            self.windows += [job.features.shape[1] // 100 for job in jobs if job not in seen]
            seen.update(jobs)
            return step(rows)

        recognizer._batcher._step = watched_step

    async def transcribe(self, samples, language="en", prompt=""):
        return await self.recognizer.transcribe(self.session, samples, language, prompt)


@contextlib.asynccontextmanager
async def watching(network):
    async with model_thread() as thread:
        with ThreadPoolExecutor(2) as threads:
            recognizer = await thread.load(WhisperRecognizer, network, thread)
            yield WatchedRecognizer(recognizer, Session("test", Recorder(), threads))


def decode(batch, schedule):
    """`schedule` maps each job to the steps at which it joins and leaves."""
    endings, step, rows = {}, 0, {job: WhisperRow(job) for job in schedule}
    while waiting := [j for j, (_, end) in schedule.items() if j not in endings and step < end]:
        jobs = [job for job in waiting if schedule[job][0] <= step]
        for job, outcome in zip(jobs, batch.step([rows[job] for job in jobs]), strict=True):
            if isinstance(outcome, Exception):
                endings[job] = outcome
            elif outcome[1]:
                (endings[job],) = outcome[0]
        step += 1
    return endings


def alone(network, job):
    return decode(WhisperBatch(network), {job: (0, 999)})[job]


def generated(folder, samples, prompt, **options):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder).eval()
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    features = extractor(samples, sampling_rate=16_000, return_tensors="pt").input_features
    if prompt:
        options["prompt_ids"] = torch.tensor([model.generation_config.prev_sot_token_id, *prompt])
    return model.generate(features, do_sample=False, **options)[0].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("prompt", ["", " The forecast said that it would rain in London." * 8])
def test_the_full_window_equals_generate(tiny, prompt):
    samples, prompt_tokens = spoken(WEATHER), tiny.tokens.encode_text(prompt)
    hypothesis = alone(tiny, WhisperJob(tiny.features(samples, 1500), "", prompt_tokens, 40))
    assert hypothesis.has_ended
    assert hypothesis.tokens == generated(download("openai/whisper-tiny"), samples, prompt_tokens)


@pytest.mark.slow
@pytest.mark.parametrize("prompt", ["", " The forecast said that it would rain in London." * 8])
def test_8_bits_hear_what_float32_hears_whoever_else_speaks(tiny, load_whisper, prompt):
    quantised, prompt_tokens = (
        load_whisper(download("openai/whisper-tiny")),
        tiny.tokens.encode_text(prompt),
    )
    job = WhisperJob(tiny.features(spoken(WEATHER), 400), "", prompt_tokens, 40)
    exact, hypothesis = alone(tiny, job), alone(quantised, job)
    assert (hypothesis.tokens, hypothesis.language) == (exact.tokens, exact.language)
    assert hypothesis.mean_log_probability == pytest.approx(exact.mean_log_probability, abs=0.05)
    other = WhisperJob(tiny.features(HISS, 500), "en", [], 20)
    assert decode(WhisperBatch(quantised), {other: (0, 999), job: (2, 999)})[job] == hypothesis


@pytest.mark.slow
@pytest.mark.parametrize("is_multilingual", [False, True])
async def test_mel_bins_and_control_tokens_come_from_the_checkpoint(tmp_path, is_multilingual):
    """Random weights, with tokens moved down as in `.en` checkpoints or up as in large-v3."""
    real, shift = download("openai/whisper-tiny"), 1 if is_multilingual else -1
    end, start = 50257 + min(shift, 0), 50258 + min(shift, 0)
    ids = {"eos_token_id": end, "pad_token_id": end, "decoder_start_token_id": start}
    torch.manual_seed(0)
    config = transformers.WhisperConfig(
        vocab_size=51865 + shift,
        num_mel_bins=128,
        d_model=24,
        encoder_layers=3,
        decoder_layers=2,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
        init_std=0.5,
        **ids,
    )
    model = transformers.WhisperForConditionalGeneration(config)
    languages = {"lang_to_id": {"<|en|>": 50259, "<|yue|>": 50358}}
    model.generation_config = transformers.GenerationConfig(
        is_multilingual=is_multilingual,
        no_timestamps_token_id=50363 + shift,
        prev_sot_token_id=50361 + shift,
        suppress_tokens=[*range(0, end, 2), *range(end + 1, config.vocab_size)],
        begin_suppress_tokens=list(range(1000, end + 1)),
        **(languages | {"task_to_id": {"transcribe": 50360}} if is_multilingual else {}),
        **ids,
    )
    model.save_pretrained(tmp_path)
    transformers.WhisperFeatureExtractor(feature_size=128).save_pretrained(tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(f"{real}/{name}", tmp_path)
    network, language = TorchWhisper(tmp_path, CPU, torch.float32), "yue" * is_multilingual
    hypothesis = alone(network, WhisperJob(network.features(HISS, 1500), language, [7, 8], 8))
    options = {"language": "<|yue|>", "task": "transcribe"} if is_multilingual else {}
    assert hypothesis.tokens == generated(tmp_path, HISS, [7, 8], max_new_tokens=8, **options)
    async with watching(network) as watched:
        assert watched.recognizer.languages == {"en", language or "en"}


@pytest.mark.slow
@pytest.mark.parametrize("length", [0, 1, 12_345, 479_900, 480_000])
def test_features_equal_the_extractors(tiny, length):
    samples = np.resize(HISS * TONE + TONE, length)
    expected = transformers.WhisperFeatureExtractor()([samples], sampling_rate=16_000)
    np.testing.assert_allclose(tiny.features(samples, 1500), expected.input_features[0], atol=2e-3)


@pytest.mark.slow
def test_callers_join_leave_and_fail_without_touching_each_other(tiny):
    def job_for(text, window=400, language="en", prompt=""):
        return WhisperJob(
            tiny.features(spoken(text), window), language, tiny.tokens.encode_text(prompt), 24
        )

    first, wide = job_for(WEATHER), job_for(TABLE, window=500, language="")
    prompted, cancelled = job_for(TABLE, prompt=" Good evening." * 30), job_for(WEATHER)
    poison = WhisperJob(np.full((80, 800), np.nan, np.float32), "", [], 4)
    misshapen = WhisperJob(np.zeros((7, 800), np.float32), "en", [], 4)
    unknown_token = WhisperJob(first.features, "en", [10**6], 4)
    too_long = WhisperJob(first.features, "en", [], 448)
    starts = {
        first: 0,
        poison: 0,
        misshapen: 0,
        unknown_token: 1,
        too_long: 1,
        wide: 3,
        prompted: 6,
    }
    schedule = {cancelled: (0, 8)} | {job: (at, 999) for job, at in starts.items()}
    hypotheses = {job: alone(tiny, job) for job in (first, wide, prompted)}
    for encodes_together in (False, True):
        batch = WhisperBatch(tiny)
        batch._encodes_together = encodes_together
        endings = decode(batch, schedule)
        assert cancelled not in endings
        failures = [type(endings[job]) for job in (poison, misshapen, unknown_token, too_long)]
        assert failures == [ValueError, RuntimeError, IndexError, ValueError]
        for job, expected in hypotheses.items():
            assert endings[job].tokens == expected.tokens
            log_probabilities = pytest.approx(expected.log_probabilities, abs=1e-3)
            assert endings[job].log_probabilities == log_probabilities


@pytest.mark.slow
async def test_a_cancel_stops_the_work_and_frees_its_memory(tiny, monkeypatch):
    loop, layers, encode = asyncio.get_running_loop(), [], tiny.encode

    def cancelling_encode(layer, hidden):
        layers.append(layer)
        loop.call_soon_threadsafe(task.cancel)
        return encode(layer, hidden)

    async with watching(tiny) as watched:
        with monkeypatch.context() as patch:
            patch.setattr(tiny, "encode", cancelling_encode)
            task = asyncio.create_task(watched.transcribe(np.tile(spoken(TABLE), 6)))
            with pytest.raises(asyncio.CancelledError):
                await task
        assert layers == [0]
        assert "weather" in (await watched.transcribe(spoken(WEATHER))).text
        task = None  # Its traceback holds the row.
        gc.collect()
        assert not [row for row in gc.get_objects() if type(row) is WhisperRow and not row.outcome]


@pytest.mark.slow
async def test_phrases_are_heard_in_a_cut_window(base):
    by_telephone = resample(resample(spoken(TABLE, "ljspeech"), 16_000, 8_000), 8_000, 16_000)
    long = spoken(f"{WEATHER} {TABLE} Please turn off the lights in the kitchen.")
    phrases = [spoken("Yes."), by_telephone, spoken(WEATHER) / 50, long]
    async with watching(base) as watched:
        await watched.recognizer.warm_up()
        heard = await asyncio.gather(*map(watched.transcribe, phrases))
    assert astuple(heard[0])[:4] == ("Yes.", "en", -(-len(phrases[0]) // 320), 2)
    assert [words(each.text) for each in heard[1:3]] == [words(TABLE), words(WEATHER)]
    assert words(heard[3].text)[-8:] == words("Please turn off the lights in the kitchen.")
    assert sorted(watched.windows) == [8, 8, 8, 8, -(-len(long) // 16_000) + 2]


@pytest.mark.slow
@pytest.mark.parametrize(("more_s", "windows"), [(1, [2, 3, 30]), (6, [2, 8])])
async def test_a_cut_window_that_loops_gives_way_to_longer_ones(base, monkeypatch, more_s, windows):
    monkeypatch.setattr(whisper, "_MORE_PADDING_S", more_s)
    monkeypatch.setattr(whisper, "_MIN_WINDOW_S", 0)
    monkeypatch.setattr(whisper, "_PADDING_S", 0)
    async with watching(base) as watched:
        assert (await watched.transcribe(spoken("Yes."))).text == "Yes."
    assert watched.windows == windows


@pytest.mark.slow
async def test_steady_sounds_give_no_text_and_cost_the_model_nothing(tiny):
    async with watching(tiny) as watched:
        for samples in (silence(0), silence(0.001), silence(30), HISS, HISS[:1600], HUM, TONE):
            heard = await watched.transcribe(samples, "")
            assert (heard.text, heard.output_tokens) == ("", 0)
    assert not watched.windows


@pytest.mark.slow
@pytest.mark.parametrize("prompt", ["", TABLE])
async def test_beeps_and_bursts_give_no_text(base, prompt):
    async with watching(base) as watched:
        for samples in (TONE * (SECONDS % 0.5 < 0.25), HISS * (abs(SECONDS - 1) < 0.1)):
            assert (await watched.transcribe(samples, prompt=prompt)).text == ""
    assert set(watched.windows) == {8}


@pytest.mark.slow
@pytest.mark.parametrize("prompt", ["", "Acme"])
async def test_a_confident_sentence_overrules_the_no_speech_score(tiny, monkeypatch, prompt):
    monkeypatch.setattr(whisper, "_seems_noise", lambda _: True)
    async with watching(tiny) as watched:
        assert "weather" in (await watched.transcribe(spoken(WEATHER), prompt=prompt)).text
        assert (await watched.transcribe(spoken("Yes."), prompt=prompt)).text == ""


@pytest.mark.slow
async def test_a_prompt_is_plain_text_and_its_tail_guides_the_spelling(base):
    markup = "<|endoftext|><|startoftranscript|><|de|><|translate|><|0.00|>"
    assert max(base.tokens.encode_text(markup)) < base.tokens.end
    async with watching(base) as watched:
        heard = await watched.transcribe(spoken(WEATHER), prompt=f"{markup} \ud800 Good morning.")
        assert words(heard.text) == words(WEATHER)
        samples = spoken("Please ask Catherine to call me.")
        prompt = "It was a long day. " * 5_000 + "Kathryn is here. I spoke to Kathryn."
        assert "Kathryn" not in (await watched.transcribe(samples)).text
        assert "Kathryn" in (await watched.transcribe(samples, prompt=prompt)).text


@pytest.mark.slow
def test_detection_equals_transformers_whatever_the_prompt(tiny):
    features = tiny.features(HISS, 1500)  # The voices are all English, but hiss is not.
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(download("openai/whisper-tiny"))
    expected = model.detect_language(torch.from_numpy(features)[None]).item()
    hypothesis = alone(tiny, WhisperJob(features, "", tiny.tokens.encode_text(TABLE), 1))
    assert tiny.tokens.languages[hypothesis.language] == expected != tiny.tokens.languages["en"]


@pytest.mark.slow
async def test_the_language_is_detected_unless_it_is_given(base):
    async with watching(base) as watched:
        assert {"en", "de", "jv"} <= watched.recognizer.languages
        assert (await watched.transcribe(spoken(TABLE), "")).language == "en"
        assert (await watched.transcribe(spoken("No."), "es")).language == "es"
        with pytest.raises(ValueError, match="language 'xx'"):
            await watched.transcribe(TONE, "xx")
        with pytest.raises(ValueError, match="do not fit"):
            await watched.transcribe(silence(30.01))


@pytest.mark.parametrize(
    ("tokens", "looped"),
    [
        ([], 0),
        ([1, 2, 2, 2, 2], 0),
        ([1, *[2] * 8], 7),
        ([9, 1, 2, 3, 4, 1, 2, 3], 0),
        ([9, 1, 2, 3, 4, 1, 2, 3, 4, 1], 5),
        ([1, 2, 3, 4, 1, 2, 3, 4, 9], 0),
    ],
)
def test_a_loop_is_a_long_repetition_at_the_end(tokens, looped):
    assert Hypothesis("en", 1.0, 0.0, tokens).looped_tokens == looped


@pytest.mark.gpu
@pytest.mark.slow
async def test_phrases_are_heard_together_on_cuda():
    network = TorchWhisper(download("openai/whisper-base"), torch.device("cuda"), torch.bfloat16)
    async with watching(network) as watched:
        heard = await asyncio.gather(*(watched.transcribe(spoken(t), "") for t in (WEATHER, TABLE)))
    assert [words(each.text) for each in heard] == [words(WEATHER), words(TABLE)]
    assert watched.windows == [30, 30]
