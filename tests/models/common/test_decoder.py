"""The shared decoder against transformers' own `generate`, on tiny random language models."""

import copy
import functools
import subprocess
import sys

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from duplexfleet_workers.models.common.text.decoder import Decoder, Generation, PromptCache
from duplexfleet_workers.models.common.text.torch_network import TorchNetwork

STOP = 3


class Pair:
    """A tiny random model twice: as transformers runs it, and for our decoder to take over."""

    def __init__(self, family, device="cpu", layers=2):
        torch.manual_seed(0)
        config = getattr(transformers, f"{family}Config")(
            vocab_size=48,
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=layers,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=8,
            max_position_embeddings=400,
            initializer_range=0.3,
            eos_token_id=STOP,
            pad_token_id=0,
        )
        self.stock = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
        self.ours = copy.deepcopy(self.stock)
        self._generate = functools.cache(self._generate)  # Hypothesis repeats many prompts.

    def decoder(self, stop_tokens=(STOP,)):
        network = TorchNetwork(self.ours.model, self.ours.lm_head)
        return Decoder(network, stop_tokens, slice_tokens=16)

    def expected(self, job):
        (ids,) = job.prompt
        return self._generate(tuple(ids), job.max_new_tokens)

    @torch.inference_mode()
    def _generate(self, ids, max_new_tokens):
        prompt = torch.tensor([ids], device=self.stock.device)
        output = self.stock.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=max_new_tokens,
            do_sample=False,
        )
        return [token for token in output[0, len(ids) :].tolist() if token != STOP]


def decode(decoder, schedule):
    """`schedule` maps each job to the steps at which it joins and leaves."""
    said, finished, step = {job: [] for job in schedule}, {}, 0
    while waiting := [j for j, (_, end) in schedule.items() if j not in finished and step < end]:
        batch = [job for job in waiting if schedule[job][0] <= step]
        for job, outcome in zip(batch, decoder.step(batch), strict=True):
            if isinstance(outcome, Exception):
                finished[job] = outcome
                continue
            said[job] += outcome[0]
            if outcome[1]:
                finished[job] = True
        step += 1
    return said, finished


def assert_cached_turns_equal_generate(pair, decoder, callers):
    histories, caches = [[] for _ in callers], [PromptCache() for _ in callers]
    for turns in zip(*callers, strict=True):
        schedule = {
            Generation([history[:kept] + added], 6, cache): (0, stay)
            for ((kept, added), stay), history, cache in zip(turns, histories, caches, strict=True)
        }
        said, finished = decode(decoder, schedule)
        for job in schedule:
            assert said[job] == pair.expected(job)[: None if job in finished else len(said[job])]
        histories = [job.prompt[0] + said[job] for job in schedule]


@pytest.fixture(scope="module", params=["Llama", "Qwen3"])
def pair(request):
    return Pair(request.param)


PROMPTS = st.integers(1, 60).flatmap(lambda n: st.lists(st.integers(4, 47), min_size=n, max_size=n))
CALLERS = st.tuples(PROMPTS, st.integers(1, 12), st.integers(0, 10), st.sampled_from([2, 5, 999]))


@settings(max_examples=40)
@given(callers=st.lists(CALLERS, min_size=1, max_size=6))
def test_output_equals_generate_as_callers_join_and_leave(pair, callers):
    schedule = {Generation([ids], n): (start, start + stay) for ids, n, start, stay in callers}
    said, finished = decode(pair.decoder(), schedule)
    for job, (start, end) in schedule.items():
        expected = pair.expected(job)
        assert said[job] == (expected if job in finished else expected[: len(said[job])])
        assert job in finished or end - start < 999


TURNS = st.tuples(st.integers(0, 80), st.lists(st.integers(4, 47), min_size=1, max_size=30))


@settings(max_examples=25)
@given(
    callers=st.lists(
        st.lists(st.tuples(TURNS, st.sampled_from([1, 3, 999])), min_size=3, max_size=3),
        min_size=1,
        max_size=3,
    )
)
def test_a_prompt_cache_changes_no_output_however_the_history_is_edited_or_cut_off(pair, callers):
    assert_cached_turns_equal_generate(pair, pair.decoder(), callers)


def test_a_cached_prompt_is_not_read_again(pair):
    decoder = pair.decoder(stop_tokens=())
    prompt_cache = PromptCache()
    decode(decoder, {Generation([[7] * 300], 1, prompt_cache): (0, 999)})
    address = prompt_cache.keys_and_values.data_ptr()
    ((tokens, _),) = decoder.step([Generation([[7] * 300 + [8, 9]], 4, prompt_cache)])
    assert len(tokens) == 1
    decoder.step([])
    assert prompt_cache.keys_and_values.data_ptr() == address  # A lone caller's is not even copied.
    assert not decoder._cache.store.numel()


def test_a_chooser_picks_stops_or_fails_for_its_own_job_alone(pair):
    picks = iter([11, 12, None])
    plain, steered = Generation([[5, 6]], 8), Generation([[5]], 8, choose=lambda _: next(picks))
    broken = Generation([[5]], 8, choose=lambda _: 1 / 0)
    said, finished = decode(pair.decoder(), dict.fromkeys([steered, broken, plain], (0, 999)))
    assert (said[steered], said[plain]) == ([11, 12], pair.expected(plain))
    assert isinstance(finished[broken], ZeroDivisionError)


def test_answers_go_on_while_a_long_prompt_is_read(pair):
    decoder = pair.decoder()
    talker = next(
        job for first in range(4, 48) if len(pair.expected(job := Generation([[first]], 12))) == 12
    )
    newcomer = Generation([[7] * 300], 4)
    decoder.step([talker])
    for _ in range(10):
        (tokens, _), (joined, _) = decoder.step([talker, newcomer])
        assert (len(tokens), joined) == (1, [])


def test_a_short_question_overtakes_a_long_prompt_and_the_cache_shrinks_after_it(pair):
    decoder = pair.decoder(stop_tokens=())
    long, short = Generation([[7] * 300], 4), Generation([[5] * 9], 12)
    decoder.step([long])
    assert [len(tokens) for tokens, _ in decoder.step([long, short])] == [0, 1]
    before = decoder._cache.store.numel()
    decoder.step([short])
    assert decoder._cache.store.numel() == before // 4


def test_a_bad_prompt_fails_alone_and_leaves_nothing_for_the_next(pair):
    good, later = Generation([[5, 6, 7]], 12), Generation([[9]], 12)
    too_long, wrong_width = Generation([[5] * 400], 1), Generation([torch.zeros(3, 7)], 1)
    poison = Generation([torch.full((40, 32), torch.nan)], 2)
    starts = {good: 0, too_long: 1, wrong_width: 1, poison: 1, later: 8}
    said, finished = decode(pair.decoder(), {job: (start, 999) for job, start in starts.items()})
    assert isinstance(finished[too_long], ValueError)
    assert isinstance(finished[wrong_width], RuntimeError)
    assert [said[good], said[later]] == [pair.expected(good), pair.expected(later)]


def test_the_cache_grows_with_an_answer_and_only_that_answer_fails_if_it_cannot(pair, monkeypatch):
    jobs = (Generation([[first] * 250], 12) for first in range(4, 48))
    long, short = (
        next(job for job in jobs if len(pair.expected(job)) == 12),
        Generation([[5, 6]], 12),
    )
    assert decode(pair.decoder(), {long: (0, 999)})[0][long] == pair.expected(long)

    decoder = pair.decoder()
    fit = decoder._cache.fit

    def fit_little(rows, positions):
        if positions > 256:
            raise torch.OutOfMemoryError
        fit(rows, positions)

    monkeypatch.setattr(decoder._cache, "fit", fit_little)
    said, finished = decode(decoder, {long: (0, 999), short: (18, 999)})
    assert isinstance(finished[long], torch.OutOfMemoryError)
    assert said[short] == pair.expected(short)


def test_an_empty_batch_holds_no_memory(pair):
    decoder = pair.decoder()
    decoder.step([Generation([[5] * 40], 50)])
    assert decoder._cache.store.numel()
    decoder.step([])
    assert not decoder._cache.store.numel()


def test_tensor_code_imports_without_the_servers_dependencies():
    absent = ["av", "duplexfleet", "fastapi", "msgspec", "pybase64", "redis"]
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({absent}));"
        "from duplexfleet_workers.models.vision import mage_network, smolvlm_network;"
        "from duplexfleet_workers.models.voice.stt import whisper_torch;"
        "from duplexfleet_workers.models.voice.omni import network"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.gpu
def test_output_equals_generate_on_cuda():
    pair = Pair("Qwen3", "cuda")
    jobs = [Generation([list(range(4, 4 + length))], 12) for length in (1, 20, 40)]
    said, _ = decode(pair.decoder(), {job: (n, 999) for n, job in enumerate(jobs)})
    assert list(said.values()) == [pair.expected(job) for job in jobs]
