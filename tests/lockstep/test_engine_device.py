"""What a GPU needs of a tick, shown without one where that can be done."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from duplexfleet_workers.models.lockstep.engine.depth import Depth
from duplexfleet_workers.models.lockstep.engine.graphs import Buckets, Extent
from duplexfleet_workers.models.lockstep.engine.layout import (
    PERSONAPLEX_7B,
    TINY,
    moshi_shapes,
    random_weights,
)
from duplexfleet_workers.models.lockstep.engine.loading import load_engine
from duplexfleet_workers.models.lockstep.engine.mimi import TINY_MIMI, Mimi, random_mimi_weights
from duplexfleet_workers.models.lockstep.engine.network import Network
from duplexfleet_workers.models.lockstep.engine.sampling import Sampler
from duplexfleet_workers.models.lockstep.engine.step import Step
from duplexfleet_workers.models.lockstep.engine.temporal import Rings, Temporal
from tests.support.moshi_calls import (
    CPU,
    NO_PROMPT,
    assert_same,
    begin,
    call,
    engine_of,
    noise,
    primed,
    tokens_of,
)

with_and_without_pinning = pytest.mark.parametrize("keep_persona", [False, True])


def crowd(engine):
    """Row 0's frames, while it passes 256 positions and rows above it come and go."""
    begin(engine, 0, primed(persona_tokens=228))
    frames = []
    for tick, audio in enumerate(noise(14)):
        if tick in (2, 4):
            begin(engine, tick, NO_PROMPT)
        rows = [row for row in (0, 2, 4) if row <= tick and (not row or tick % 3)]
        frames.append(engine.tick(dict.fromkeys(rows, audio))[0])
    return frames


class Devices(TorchDispatchMode):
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
def test_a_full_width_tick_needs_no_value_and_no_tensor_from_the_host(keep_persona):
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
    parts = Temporal(config, read), Rings(config, 40, meta, dtype), Depth(config, read)
    step = Step(Network(config, 40, *parts, Sampler(meta), codec), keep_persona)
    with Devices() as devices:
        step.compute(Extent(rows=32, reach=1024))
    assert devices.seen == {"meta"}


@with_and_without_pinning
def test_the_shapes_and_the_sampler_of_a_gpu_give_the_same_call(keep_persona, monkeypatch):
    expected = crowd(engine_of("random-tiny", 9, keep_persona=keep_persona))
    engine = engine_of("random-tiny", 9, keep_persona=keep_persona)
    buckets, used = Buckets(9, TINY.context), set()

    def run(needed):
        used.add(extent := buckets.covering(needed))
        engine._step.compute(extent)

    engine._step._graphs = SimpleNamespace(run=run)
    monkeypatch.setattr(Sampler, "chooser", Sampler.in_one_batch)
    assert_same(crowd(engine), expected)
    assert {Extent(1, 256), Extent(4, 256), Extent(8, 512)} <= used <= set(buckets.largest_first())


def test_buckets_cover_every_tick_with_little_to_spare():
    buckets = Buckets(38, 3000)
    captured = buckets.largest_first()
    assert (len(captured), captured[0]) == (56, Extent(38, 3000))
    for needed in (Extent(rows, reach) for rows in range(1, 39) for reach in (1, 512, 513, 3000)):
        extent = buckets.covering(needed)
        assert extent in captured
        assert 0 <= extent.rows - needed.rows < 8
        assert 0 <= extent.reach - needed.reach < 512


def test_positions_are_as_precise_after_a_year_as_at_the_start():
    config = replace(TINY, context=8)
    temporal = Temporal(config, random_weights(config, 0, CPU))
    rings = Rings(config, 2, CPU, torch.float32)
    starts, active = torch.tensor([0, 400_000_000]), torch.tensor([True, True])
    columns = torch.randint(2048, (30, 1, 17), generator=torch.Generator().manual_seed(0))
    for index, column in enumerate(columns):
        hidden = temporal.step(rings, column.expand(2, -1), starts + index, None, active, 8)
    torch.testing.assert_close(hidden[0], hidden[1], atol=1e-5, rtol=0)


@with_and_without_pinning
def test_bfloat16_stays_close_to_float32(keep_persona):
    def opening(dtype):
        engine = load_engine("random-tiny", CPU, dtype, 1, keep_persona)
        calls = [call(engine, primed(positions), noise(1)) for positions in range(1, 13)]
        return np.concatenate([tokens_of(frames)[:, :2] for frames in calls])

    assert np.mean(opening(torch.bfloat16) == opening(torch.float32)) > 0.7


@pytest.mark.gpu
@with_and_without_pinning
def test_graphs_give_the_same_call_as_eager_ticks(keep_persona):
    eager, graphed = (
        load_engine("random-tiny", torch.device("cuda"), torch.float32, 9, keep_persona)
        for _ in range(2)
    )
    graphed.warm_up()
    assert_same(crowd(graphed), crowd(eager))


@pytest.mark.gpu
@with_and_without_pinning
def test_graphs_in_bfloat16_repeat_themselves_and_allocate_nothing(keep_persona):
    engine = load_engine("random-tiny", torch.device("cuda"), torch.bfloat16, 9, keep_persona)
    engine.warm_up()
    assert_same(crowd(engine), crowd(engine))
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    engine.tick({0: noise(1)[0]})
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
