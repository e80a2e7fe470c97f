"""Whisper's decoder for a GPU, on a tiny random model that needs no download."""

import random

import numpy as np
import pytest
import torch

from duplexfleet_workers.models.common.attention.plain import attend_plain
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.gpu_bench.whisper import TINY_WHISPER, save_random_whisper
from duplexfleet_workers.models.voice.stt.whisper_batch import WhisperBatch, WhisperJob, WhisperRow
from duplexfleet_workers.models.voice.stt.whisper_pool import preallocate, preallocate_on_gpu
from duplexfleet_workers.models.voice.stt.whisper_torch import TorchWhisper
from tests.support.decode_budgets import DeviceUse, StandInGraphs

END, WINDOW = 60, TINY_WHISPER["max_source_positions"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    save_random_whisper(folder, TINY_WHISPER, torch.device("cpu"))
    return str(folder)


@pytest.fixture(scope="module")
def network(folder):
    return TorchWhisper(folder, torch.device("cpu"), torch.float32)


def job_for(seed, prompt_tokens=0, positions=WINDOW, max_new_tokens=8):
    generator = np.random.default_rng(seed)
    features = generator.normal(size=(80, 2 * positions)).astype(np.float32)
    return WhisperJob(
        features, "", generator.integers(END, size=prompt_tokens).tolist(), max_new_tokens
    )


def pooled_batch(network, slots, graphs=None):
    checks = SelfChecks()
    pool = preallocate(network, slots, attend_plain, checks, graphs or StandInGraphs())
    assert checks.passed == ["Whisper cache", "Whisper graphs"]
    batch = WhisperBatch(network, pool)
    batch._encodes_together, batch._slice_tokens = True, 2048  # As on a GPU.
    return batch


def finish(batch, rows):
    while unfinished := [row for row in rows if not row.outcome]:
        batch.step(unfinished)


def assert_as_on_the_plain_path(network, rows):
    for row in rows:
        finish(WhisperBatch(network), [plain := WhisperRow(row.job)])
        ours, expected = row.hypothesis, plain.hypothesis
        assert (ours.tokens, ours.language) == (expected.tokens, expected.language)
        assert ours.log_probabilities == pytest.approx(expected.log_probabilities, abs=1e-3)
        assert ours.no_speech_probability == pytest.approx(expected.no_speech_probability, abs=1e-4)


def test_phrases_equal_the_plain_path_even_if_their_prompts_take_several_passes(network):
    jobs = [job_for(0), job_for(1, 187), job_for(2, 150, positions=9), job_for(3, 180)]
    finish(pooled_batch(network, 4), rows := [WhisperRow(job) for job in jobs])
    assert len({tuple(row.hypothesis.tokens) for row in rows}) == len(rows)
    assert_as_on_the_plain_path(network, rows)


def test_a_paused_phrase_keeps_its_slot_until_it_is_needed_and_then_starts_over(network):
    batch = pooled_batch(network, 2)
    paused, *others = (WhisperRow(job_for(seed, 5)) for seed in range(5))
    for _ in range(3):
        batch.step([paused])
    for row in others[:2]:
        finish(batch, [row])
    assert paused.hypothesis.tokens
    finish(batch, others[2:])
    assert paused.hypothesis is None
    finish(batch, [paused])
    assert_as_on_the_plain_path(network, [paused, *others])


def test_a_bad_phrase_fails_alone_and_leaves_nothing_for_the_next(network):
    batch, good = pooled_batch(network, 3), WhisperRow(job_for(0))
    poison = WhisperRow(WhisperJob(np.full((80, 2 * WINDOW), np.nan, np.float32), "", [], 4))
    too_long = WhisperRow(job_for(1, 190))
    finish(batch, [poison, too_long, good])
    assert [type(row.outcome) for row in (poison, too_long)] == [ValueError, ValueError]
    finish(batch, later := [WhisperRow(job_for(seed, positions=7)) for seed in (2, 3, 4)])
    assert_as_on_the_plain_path(network, [good, *later])


def test_500_steps_keep_the_budget(network):
    graphs, choices = StandInGraphs(), random.Random(0)
    batch = pooled_batch(network, 4, graphs)
    stores = batch._pool._text, batch._pool._audio
    rows, phrases, use = [], 0, DeviceUse()
    for step in range(500):
        if len(rows) < 4 and (not rows or choices.random() < 0.3):
            job = job_for(
                step, choices.choice([0, 3, 20, 50]), max_new_tokens=choices.randint(1, 20)
            )
            rows.append(WhisperRow(job))
            phrases += 1
        reads, replays = use.host_reads, graphs.replays.total()
        with use:
            batch.step(rows)
        assert (use.host_reads - reads, graphs.replays.total() - replays) == (1, 1)
        rows = [row for row in rows if not row.outcome and choices.random() > 0.02]
        for row in rows:
            assert row.cache.untyped_storage().data_ptr() == stores[0].data_ptr()
            assert row.cross_cache[0].untyped_storage().data_ptr() == stores[1].data_ptr()
    assert phrases > 50
    assert len(use.attention_shapes) <= 2 * 8 + 1  # Two for each count of rows, and the encoder's.


def test_what_fails_its_check_is_named_and_not_used(network):
    def attend_one_short(query, cache, lengths, **options):
        return attend_plain(query, cache, (lengths - 1).clamp(min=1), **options)

    def capture_nothing(run, shapes, device):
        return dict.fromkeys(shapes, lambda: None)

    checks = SelfChecks()
    assert preallocate(network, 2, attend_one_short, checks) is None
    pool = preallocate(network, 2, attend_plain, checks, capture_nothing)
    assert checks.failed == ["Whisper cache", "Whisper graphs"]
    finish(WhisperBatch(network, pool), rows := [WhisperRow(job_for(0, 5))])
    assert_as_on_the_plain_path(network, rows)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_graphs_on_cuda_equal_the_plain_path(folder, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    network, checks = TorchWhisper(folder, torch.device("cuda"), dtype), SelfChecks()
    pool = preallocate_on_gpu(network, checks)
    assert checks.passed == ["attention kernel", "Whisper cache", "Whisper graphs"]
    rows = [WhisperRow(job_for(seed, size)) for seed, size in enumerate([0, 5, 187, 150])]
    finish(WhisperBatch(network, pool), rows)
    assert not [row.outcome for row in rows if isinstance(row.outcome, Exception)]
    if dtype == torch.float32:  # In 16 bits, a near tie may go either way.
        assert_as_on_the_plain_path(network, rows)
