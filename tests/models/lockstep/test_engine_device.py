"""What a GPU needs of a tick, shown without one where that can be done."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from duplexfleet_workers.models.common.attention.plain import attend_plain
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.lockstep.engine import runner
from duplexfleet_workers.models.lockstep.engine.depth import DepthTransformer
from duplexfleet_workers.models.lockstep.engine.graphs import BatchShape, GraphBuckets
from duplexfleet_workers.models.lockstep.engine.kv_cache import RingKVCache
from duplexfleet_workers.models.lockstep.engine.layout import (
    PERSONAPLEX_7B,
    TINY,
    moshi_shapes,
    random_weights,
)
from duplexfleet_workers.models.lockstep.engine.loading import CacheOptions, load_engine
from duplexfleet_workers.models.lockstep.engine.mimi.codec import (
    TINY_MIMI,
    Mimi,
    random_mimi_weights,
)
from duplexfleet_workers.models.lockstep.engine.network import MoshiNetwork
from duplexfleet_workers.models.lockstep.engine.runner import TickRunner
from duplexfleet_workers.models.lockstep.engine.sampling import Sampler
from duplexfleet_workers.models.lockstep.engine.temporal import TemporalTransformer
from tests.support.moshi_calls import (
    CPU,
    NO_PROMPT,
    assert_same,
    begin,
    call,
    engine_of,
    new_prompt,
    noise,
    tick_each,
    tokens_of,
)

with_and_without_pinning = pytest.mark.parametrize("keep_persona", [False, True])
in_each_format = pytest.mark.parametrize("kv_format", ["exact", "int8"])


def run_among_other_rows(engine):
    """Row 0's frames, while it passes 256 positions and rows above it come and go."""
    begin(engine, 0, new_prompt(persona_tokens=228))
    frames = []
    for tick, audio in enumerate(noise(14)):
        if tick in (2, 4):
            begin(engine, tick, NO_PROMPT)
        rows = [row for row in (0, 2, 4) if row <= tick and (not row or tick % 3)]
        frames.append(engine.tick(dict.fromkeys(rows, audio))[0])
    return frames


class DeviceRecorder(TorchDispatchMode):
    """Notes where the tensors that operations take and give are."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        values = torch.utils._pytree.tree_leaves((args, kwargs, result))
        self.seen |= {v.device.type for v in values if isinstance(v, torch.Tensor) and v.dim()}
        return result


@with_and_without_pinning
@in_each_format
def test_a_full_width_tick_needs_no_value_and_no_tensor_from_the_host(keep_persona, kv_format):
    """The meta device has no values, so reading one, or shaping by one, would raise."""
    meta, dtype = torch.device("meta"), torch.bfloat16
    full = PERSONAPLEX_7B
    config = replace(
        full, temporal=replace(full.temporal, layers=1), depth=replace(full.depth, layers=1)
    )
    shapes = moshi_shapes(config)

    def read(name):
        return torch.empty(shapes[name], device=meta, dtype=dtype)

    codec = Mimi(TINY_MIMI, random_mimi_weights(TINY_MIMI, 0), 40, meta, torch.float32)
    parts = (
        TemporalTransformer(config, read, attend_plain),
        RingKVCache(config, 40, meta, dtype, kv_format),
        DepthTransformer(config, read),
    )
    step = TickRunner(
        MoshiNetwork(config, 40, *parts, Sampler(meta), codec), keep_persona, SelfChecks()
    )
    with DeviceRecorder() as devices:
        step.compute(BatchShape(rows=32, kv_length=1024))
    assert devices.seen == {"meta"}


@with_and_without_pinning
def test_the_shapes_and_the_sampler_of_a_gpu_give_the_same_call(keep_persona, monkeypatch):
    expected = run_among_other_rows(engine_of("random-tiny", 9, keep_persona=keep_persona))
    engine = engine_of("random-tiny", 9, keep_persona=keep_persona)
    buckets, used = GraphBuckets(9, TINY.context), set()

    def run(batch_shape):
        used.add(batch_shape)
        engine._runner.compute(batch_shape)

    engine._runner._graphs = {shape: partial(run, shape) for shape in buckets.largest_first()}
    monkeypatch.setattr(Sampler, "make_sample_fn", Sampler.in_one_batch)
    assert_same(run_among_other_rows(engine), expected)
    assert (
        {BatchShape(1, 256), BatchShape(4, 256), BatchShape(8, 512)}
        <= used
        <= set(buckets.largest_first())
    )


def test_buckets_cover_every_tick_with_little_to_spare():
    buckets = GraphBuckets(38, 3000)
    captured = buckets.largest_first()
    assert (len(captured), captured[0]) == (56, BatchShape(38, 3000))
    for needed in (
        BatchShape(rows, kv_length) for rows in range(1, 39) for kv_length in (1, 512, 513, 3000)
    ):
        batch_shape = buckets.covering(needed)
        assert batch_shape in captured
        assert 0 <= batch_shape.rows - needed.rows < 8
        assert 0 <= batch_shape.kv_length - needed.kv_length < 512


def test_with_the_kernel_only_the_rows_need_buckets():
    captured = GraphBuckets(64, 3000, by_length=False).largest_first()
    assert captured == [BatchShape(rows, 3000) for rows in (*range(64, 0, -8), 4, 2, 1)]


def replaying(run, shapes, _):
    return {shape: partial(run, shape) for shape in shapes}


def doing_nothing(_, shapes, __):
    return dict.fromkeys(shapes, lambda: None)


def failing(*_):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("capture", [replaying, doing_nothing, failing])
def test_only_graphs_that_pass_their_check_are_used(capture, monkeypatch):
    monkeypatch.setattr(runner, "capture_graphs", capture)
    engine, checks = engine_of("random-tiny", 2), SelfChecks()
    prompt, audio = new_prompt(), noise(4)
    expected, first = call(engine, prompt, audio), call(engine, prompt, audio[:2])
    assert checks.passes("graphs", engine._runner.use_graphs) == (capture is replaying)
    assert bool(engine._runner._graphs) == (checks.failed == []) == (capture is replaying)
    assert_same(first + tick_each(engine, 0, audio[2:]), expected)


def test_positions_are_as_precise_after_a_year_as_at_the_start():
    config = replace(TINY, context=8)
    temporal = TemporalTransformer(config, random_weights(config, 0, CPU), attend_plain)
    kv_cache = RingKVCache(config, 2, CPU, torch.float32)
    starts, active = torch.tensor([0, 400_000_000]), torch.tensor([True, True])
    inputs = torch.randint(2048, (30, 1, 17), generator=torch.Generator().manual_seed(0))
    for index, step_input in enumerate(inputs):
        hidden = temporal.step(kv_cache, step_input.expand(2, -1), starts + index, None, active, 8)
    torch.testing.assert_close(hidden[0], hidden[1], atol=1e-5, rtol=0)


@with_and_without_pinning
def test_bfloat16_stays_close_to_float32(keep_persona):
    def opening(dtype):
        engine = load_engine("random-tiny", CPU, dtype, 1, keep_persona)
        calls = [call(engine, new_prompt(positions), noise(1)) for positions in range(1, 13)]
        return np.concatenate([tokens_of(frames)[:, :2] for frames in calls])

    assert np.mean(opening(torch.bfloat16) == opening(torch.float32)) > 0.7


@pytest.mark.gpu
@with_and_without_pinning
@in_each_format
def test_the_kernel_in_graphs_gives_the_same_call_as_plain_ticks(keep_persona, kv_format):
    checks, options = SelfChecks(), (torch.float32, 9, keep_persona, CacheOptions(kv_format))
    plain, graphed = (
        load_engine("random-tiny", torch.device("cuda"), *options, checks) for _ in range(2)
    )
    plain._network.temporal.attend = attend_plain
    graphed.warm_up()
    assert (checks.failed, set(checks.passed)) == ([], {"attention kernel", "tick graphs"})
    assert_same(run_among_other_rows(graphed), run_among_other_rows(plain))


@pytest.mark.gpu
@with_and_without_pinning
def test_graphs_in_bfloat16_repeat_themselves_and_allocate_nothing(keep_persona):
    engine = load_engine("random-tiny", torch.device("cuda"), torch.bfloat16, 9, keep_persona)
    engine.warm_up()
    assert_same(run_among_other_rows(engine), run_among_other_rows(engine))
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    engine.tick({0: noise(1)[0]})
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
