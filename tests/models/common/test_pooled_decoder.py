"""The decoder for a GPU, on tiny random models. On a CPU a stand-in takes the graphs' place."""

import copy
import random
from collections import Counter

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from duplexfleet_workers.models.common.attention.plain import attend_plain
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.common.text.decoder import Decoder, Generation, PromptCache
from duplexfleet_workers.models.common.text.fused_layers import fuse_layers
from duplexfleet_workers.models.common.text.pool import KVPool
from duplexfleet_workers.models.common.text.pooled_decoder import PooledDecoder
from duplexfleet_workers.models.common.text.preallocation import (
    CacheBudget,
    preallocate,
    preallocate_on_gpu,
)
from duplexfleet_workers.models.common.text.runner import PassRunner, PassShape
from duplexfleet_workers.models.common.text.sampling import NO_TOKEN, sample_batch, sampler
from duplexfleet_workers.models.common.text.torch_network import TorchNetwork
from duplexfleet_workers.models.gpu_bench.text import QWEN3_4B
from tests.models.common.test_decoder import (
    CALLERS,
    STOP,
    TURNS,
    Pair,
    assert_cached_turns_equal_generate,
    decode,
)
from tests.support.decode_budgets import (
    DeviceUse,
    OperationLog,
    StandInGraphs,
    attend_like_the_kernel,
)

CONTEXT_TOKENS = 400
ATTENTIONS = [attend_plain, attend_like_the_kernel]


@pytest.fixture(scope="module")
def pair():
    return Pair("Qwen3")


def plain_decoder(pair, stop_tokens=(STOP,)):
    """Its layers are its own, since they may be replaced."""
    pair.ours = copy.deepcopy(pair.stock)
    return pair.decoder(stop_tokens)


def pooled(pair, slots=3, attention=attend_like_the_kernel, graphs=None, stop_tokens=(STOP,)):
    checks, plain = SelfChecks(), plain_decoder(pair, stop_tokens)
    graphs = graphs or StandInGraphs()
    decoder = preallocate(plain, slots, CONTEXT_TOKENS, checks, attention, graphs)
    assert (checks.failed, checks.passed[-2:]) == ([], ["text cache", "text graphs"])
    return decoder


@pytest.fixture(scope="module", params=ATTENTIONS)
def decoder(request, pair):
    """It has fewer slots than some tests have callers, and they all leave their traces in it."""
    return pooled(pair, attention=request.param)


def run(decoder, *jobs):
    return decode(decoder, dict.fromkeys(jobs, (0, 999)))


@settings(max_examples=10)
@given(callers=st.lists(CALLERS, min_size=1, max_size=6))
def test_output_equals_generate_as_callers_join_wait_and_leave(pair, decoder, callers):
    schedule = {Generation([ids], n): (start, start + stay) for ids, n, start, stay in callers}
    said, finished = decode(decoder, schedule)
    for job, (start, end) in schedule.items():
        assert said[job] == pair.expected(job)[: None if job in finished else len(said[job])]
        assert job in finished or end - start < 999


@settings(max_examples=5)
@given(
    callers=st.lists(
        st.lists(st.tuples(TURNS, st.sampled_from([1, 3, 999])), min_size=3, max_size=3),
        min_size=2,
        max_size=4,
    )
)
def test_prompt_caches_change_no_output_when_edited_cut_off_or_evicted(pair, decoder, callers):
    assert_cached_turns_equal_generate(pair, decoder, callers)


@pytest.mark.parametrize(
    "family", ["Llama", "Olmo2", "Phi3", "Qwen2", "Qwen3", "Qwen3Moe", "SmolLM3"]
)
def test_each_family_passes_its_checks_and_fills_the_whole_context(family):
    pair = Pair(family)
    for name, weight in pair.stock.named_parameters():
        if "norm" in name or "bias" in name:  # They begin as ones and zeros, which hide mistakes.
            weight.data += torch.randn_like(weight) / 4
    job = Generation([[4 + n * n % 43 for n in range(CONTEXT_TOKENS - 3)]], 3)
    assert run(pooled(pair), job)[0][job] == pair.expected(job)


@pytest.mark.parametrize(
    ("attention", "most_shapes"), [(attend_plain, 4 * 2 + 2), (attend_like_the_kernel, 7 + 2)]
)
def test_500_steps_keep_the_budget(attention, most_shapes):
    """Seven callers share five slots. They talk, interrupt, sample, steer and hang up."""
    graphs, choices = StandInGraphs(), random.Random(0)
    decoder = pooled(Pair("Qwen3", layers=1), 5, attention, graphs, stop_tokens=())
    store = decoder._pool.store
    address, histories, caches = store.data_ptr(), [[]] * 7, [PromptCache() for _ in range(7)]
    choosers = [None, sampler(0.8), lambda logits: int(logits.argmin())]
    jobs, turns, use = {}, 0, DeviceUse()
    for _ in range(500):
        if (caller := choices.randrange(20)) < 7 and caller not in jobs:
            if len(histories[caller]) > 250:
                histories[caller], caches[caller] = [], PromptCache()
            histories[caller] = histories[caller] + [7] * choices.randint(1, 100)
            prompt, choose = [list(histories[caller])], choices.choice(choosers)
            jobs[caller] = Generation(prompt, choices.randint(1, 30), caches[caller], choose)
            turns += 1
        jobs.pop(choices.randrange(100), None)
        reads, replays = use.host_reads, graphs.replays.total()
        with use:
            outcomes = dict(zip(jobs, decoder.step(list(jobs.values())), strict=True))
        has_tokens = any(tokens for tokens, _ in outcomes.values())
        assert (use.host_reads - reads, graphs.replays.total() - replays) == (has_tokens,) * 2
        for caller, (tokens, is_finished) in outcomes.items():
            histories[caller] = histories[caller] + tokens
            if is_finished:
                del jobs[caller]
    assert turns > 50
    assert use.host_reads > 400
    assert decoder._pool.store.data_ptr() == address
    assert len(use.attention_shapes) <= most_shapes
    if attention is attend_plain:  # The stand-in for the kernel copies far more than that does.
        assert use.largest_allocation_bytes <= store[0, 0].nbytes


def test_the_budget_is_one_that_the_plain_decoder_breaks(pair):
    jobs = [Generation([[7] * length], 20, choose=sampler(1)) for length in (5, 30)]
    decoder = plain_decoder(pair, stop_tokens=())
    with DeviceUse() as use:
        run(decoder, *jobs)
    assert len(use.attention_shapes) > 20
    assert use.host_reads > 60


def test_the_longest_idle_cache_is_evicted_but_only_if_no_slot_is_free(pair):
    decoder, caches = pooled(pair, slots=2), {name: PromptCache() for name in "abcd"}

    def reused(name):
        job = Generation([[4 + ord(name) % 40] * 20], 2, caches[name])
        assert run(decoder, job)[0][job] == pair.expected(job)
        return caches[name].reused_tokens

    assert [reused(name) for name in "abacab"] == [0, 0, 19, 0, 19, 0]
    del caches["b"]
    assert [reused(name) for name in "da"] == [0, 19]


def test_an_exported_cache_serves_others_and_outlives_its_slot(pair, decoder):
    opening, cache = list(range(4, 40)), PromptCache()
    run(decoder, Generation([opening], 1, cache, exports_cache=True))
    for question in ([5], [6, 7], [8] * 70, [9]):
        job = Generation([opening + question], 5, decoder.copy_of(cache))
        assert run(decoder, job)[0][job] == pair.expected(job)
        assert job.prompt_cache.reused_tokens == len(opening)


def test_embeddings_are_read_as_their_tokens_are(pair, decoder):
    for ids in (list(range(4, 10)), list(range(4, 44)) * 2):
        job = Generation([ids[:2], pair.stock.model.embed_tokens.weight[ids[2:]]], 6)
        assert run(decoder, job)[0][job] == pair.expected(Generation([ids], 6))


def test_a_bad_job_fails_alone_and_leaves_nothing_for_the_next(pair, decoder):
    good, later = Generation([[5, 6, 7]], 12), [Generation([[n]], 12) for n in (9, 10, 11)]
    too_long, wrong_width = Generation([[5] * 400], 1), Generation([torch.zeros(3, 7)], 1)
    poison = Generation([torch.full((40, 32), torch.nan)], 2, choose=sampler(1))
    broken = Generation([[5]], 8, choose=lambda _: 1 / 0)
    bad = too_long, wrong_width, poison, broken
    starts = {good: 0} | dict.fromkeys(bad, 1) | dict.fromkeys(later, 12)
    said, finished = decode(decoder, {job: (start, 999) for job, start in starts.items()})
    failures = [type(finished[job]) for job in bad]
    assert failures == [ValueError, RuntimeError, ValueError, ZeroDivisionError]
    assert all(said[job] == pair.expected(job) for job in [good, *later])


def test_a_job_is_sampled_at_its_own_temperature(pair, decoder):
    cold, hot = ([Generation([[5, 6]], 4, choose=sampler(t)) for _ in range(6)] for t in (1e-9, 9))
    said, _ = run(decoder, *[job for both in zip(cold, hot, strict=True) for job in both])
    assert all(said[job] == pair.expected(job) for job in cold)
    assert len({tuple(said[job]) for job in hot}) > 2


def test_a_batch_is_sampled_from_the_top_50_by_their_probabilities():
    logits, count = torch.linspace(0, 3, 80)[torch.randperm(80)], 4000
    draws = torch.linspace(0, 1, count)
    drawn = Counter(
        sample_batch(logits.expand(count, -1), torch.full([count], 0.5), draws).tolist()
    )
    best = logits.topk(50)
    assert set(drawn) == set(best.indices.tolist())
    shares = [drawn[token] / count for token in best.indices.tolist()]
    assert shares == pytest.approx((best.values / 0.5).softmax(0).tolist(), abs=1e-3)
    rows = torch.tensor([[0, 1, 1.0], [0, torch.nan, 1], [0, torch.inf, 1]])
    tokens = sample_batch(rows, torch.tensor([0, 1, 1.0]), torch.ones(3))
    assert tokens.tolist() == [1, NO_TOKEN, NO_TOKEN]


def failing_capture(run, shapes, device):
    raise RuntimeError("operation not permitted when stream is capturing")


def capture_with_one_wrong_graph(run, shapes, device):
    graphs = StandInGraphs()(run, shapes, device)
    return graphs | {shapes[-2]: graphs[shapes[-1]]}


def attend_one_short(query, cache, lengths, **options):
    return attend_plain(query, cache, (lengths - 1).clamp(min=1), **options)


@pytest.mark.parametrize(
    ("attention", "capture", "failed", "decoder_type"),
    [
        (attend_like_the_kernel, failing_capture, "text graphs", PooledDecoder),
        (attend_like_the_kernel, capture_with_one_wrong_graph, "text graphs", PooledDecoder),
        (attend_one_short, StandInGraphs(), "text cache", Decoder),
    ],
)
def test_what_fails_its_check_is_named_and_not_used(pair, attention, capture, failed, decoder_type):
    checks = SelfChecks()
    decoder = preallocate(plain_decoder(pair), 3, CONTEXT_TOKENS, checks, attention, capture)
    assert (checks.failed, type(decoder)) == ([failed], decoder_type)
    said, _ = run(decoder, Generation([[5, 6]], 8), Generation([[7] * 60], 8))
    assert all(tokens == pair.expected(job) for job, tokens in said.items())


def test_layers_that_compute_something_else_are_left_alone():
    pair, checks = Pair("Llama"), SelfChecks()
    for model in (pair.stock, pair.ours):
        model.model.layers[0].input_layernorm.register_forward_hook(
            lambda _, __, output: output + 1
        )
    job = Generation([[5, 6]], 8)
    decoder = preallocate(pair.decoder(), 1, CONTEXT_TOKENS, checks)
    assert (checks.failed, run(decoder, job)[0][job]) == (["fused layers"], pair.expected(job))


def test_a_full_width_step_is_few_operations_and_needs_nothing_from_the_host():
    """The meta device has no values, so reading one, or shaping by one, would raise."""

    def operations(layers):
        config = transformers.Qwen3Config(**QWEN3_4B | {"num_hidden_layers": layers})
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        fuse_layers(model.model, SelfChecks(), lambda: None)
        network = TorchNetwork(model.model, model.lm_head)
        runner = PassRunner(network, KVPool(network, 8, 4096), lambda query, *_, **__: query, 64)
        with OperationLog() as log:
            runner._compute(PassShape(rows=8, reach=4096))
        assert log.devices == {"meta"}
        return len(log.names)

    assert operations(layers=2) - operations(layers=1) <= 18  # Besides attention itself.


def test_slots_follow_from_the_memory_that_is_free_or_given():
    slot, gb = 2_400_000_000, 10**9
    by_default = CacheBudget(16_384, default_max_slots=20)
    assert [by_default.slots(slot, free * gb) for free in (3, 13, 70, 130)] == [0, 3, 17, 20]
    assert CacheBudget(16_384, 60, default_max_slots=20).slots(slot, 70 * gb) == 25
    for size_gb in (2, 71):
        with pytest.raises(ValueError, match=r"--kv-cache-gb .* 2\.40 GB .* 70\.00 GB"):
            CacheBudget(16_384, size_gb).slots(slot, 70 * gb)


def test_a_cpu_keeps_the_decoder_that_holds_no_spare_memory(pair):
    plain = pair.decoder()
    assert preallocate_on_gpu(plain, CacheBudget(CONTEXT_TOKENS, 1), SelfChecks()) is plain


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
@pytest.mark.parametrize("attention", [None, attend_plain])
def test_graphs_on_cuda_equal_generate(family, attention):
    pair, checks = Pair(family, "cuda"), SelfChecks()
    decoder = preallocate(pair.decoder(), 3, CONTEXT_TOKENS, checks, attention)
    assert (checks.failed, checks.passed[-1]) == ([], "text graphs")
    jobs = [Generation([[4 + n * n % 43 for n in range(size)]], 12) for size in (1, 20, 70, 300)]
    poison = Generation([torch.full((4, 32), torch.nan, device="cuda")], 2, choose=sampler(1))
    said, finished = decode(decoder, {job: (n, 999) for n, job in enumerate([poison, *jobs])})
    assert isinstance(finished[poison], ValueError)
    assert [said[job] for job in jobs] == [pair.expected(job) for job in jobs]


@pytest.mark.gpu
def test_a_budget_on_cuda_gives_slots_that_pass_their_checks_in_16_bits():
    pair, checks = Pair("Qwen3", "cuda"), SelfChecks()
    pair.ours.to(torch.bfloat16)
    decoder = preallocate_on_gpu(pair.decoder(), CacheBudget(10**6, default_max_slots=4), checks)
    assert (decoder.slots, decoder.context_tokens, checks.failed) == (4, CONTEXT_TOKENS, [])
