"""Lockstep calls in this process, on a tiny random checkpoint in the published format."""

import asyncio
import contextlib
import dataclasses
import itertools
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

from duplexfleet import events as e
from duplexfleet.errors import FleetError, SetupError
from duplexfleet.lockstep import FLOAT_24K, FRAME_SAMPLES
from duplexfleet.media.formats import PCM_16K
from duplexfleet.process.tasks import running
from duplexfleet_workers.lockstep import LockstepDriver
from duplexfleet_workers.models.lockstep import scheduler
from duplexfleet_workers.models.lockstep.engine import loading
from duplexfleet_workers.models.lockstep.engine.datatypes import Sampling, SystemPrompt
from duplexfleet_workers.models.lockstep.history import CallHistory
from duplexfleet_workers.models.lockstep.model import LockstepModel
from duplexfleet_workers.models.lockstep.queues import QUEUE_FRAMES
from duplexfleet_workers.models.lockstep.settings import DEFAULT_PERSONA
from tests.models.test_formats import sample
from tests.support.moshi_files import write_checkpoint
from tests.support.offline import Recorder, assert_well_formed, call, loaded
from tests.support.waiting import PATIENCE_S, eventually

SEEDED = {"text_seed": 1, "audio_seed": 1, "is_live": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("personaplex"))


@pytest.fixture
async def model():
    async with loaded(LockstepModel, model="random-tiny", device="cpu", slots=4) as model:
        yield model


def noise(frames, seed=0):
    size = round(frames * FRAME_SAMPLES)
    return np.random.default_rng(seed).uniform(-0.3, 0.3, size).astype(np.float32)


def audio_event(samples):
    return e.Audio(samples.tobytes(), FLOAT_24K)


def frames_of(output):
    return [d.content.data for d in output.of(e.Delta) if isinstance(d.content, e.Audio)]


def sound_of(output):
    return np.frombuffer(b"".join(frames_of(output)), np.float32)


def text_of(output):
    return "".join(d.content.text for d in output.of(e.Delta) if isinstance(d.content, e.Text))


async def run_call(model, *events, **setup):
    async with call(model, **SEEDED | setup) as session:
        await session.settle(*events)
    assert_well_formed(session.output)
    return session.output


def assert_same(ours, theirs):
    assert text_of(ours) == text_of(theirs) != ""
    np.testing.assert_allclose(sound_of(ours), sound_of(theirs), atol=1e-4)


@contextlib.contextmanager
def blocked(engine, method):
    """Make calls of `method` wait until the block ends. Yield an event set by the first of them."""
    entered, released, original = threading.Event(), threading.Event(), getattr(engine, method)

    def waiting(*args):
        entered.set()
        released.wait(PATIENCE_S)
        return original(*args)

    setattr(engine, method, waiting)
    try:
        yield entered
    finally:
        released.set()
        setattr(engine, method, original)


async def test_the_driver_gives_a_frame_for_each_frame_however_the_input_is_cut(model):
    driver, pcm = LockstepDriver("random-tiny", device="cpu"), noise(6.5)
    with pytest.raises(RuntimeError, match="open"):
        driver.feed(pcm)
    driver.open("NATM1.pt", "A pirate.", seed=1)
    whole = driver.run(pcm)
    driver.open("NATM1.pt", "A pirate.", seed=1)
    outputs = []
    for chunk, frames in zip(np.split(pcm, [1, 1920, 1920, 9000]), [0, 1, 0, 3, 2], strict=True):
        with pytest.raises(FleetError, match="NaN"):
            driver.feed([0.0, np.nan])
        buffer = chunk.copy()
        outputs += (new := driver.feed(buffer))
        buffer[:] = 1  # The caller reuses it.
        assert len(new) == frames
    outputs += driver.flush()
    assert (len(outputs), driver.flush(), len(whole.audio)) == (7, [], 7 * FRAME_SAMPLES)
    assert np.array_equal(np.concatenate([output.audio for output in outputs]), whole.audio)

    served = await run_call(model, audio_event(pcm), voice="NATM1.pt", persona="A pirate.")
    assert text_of(served) == "".join(output.text for output in outputs) == whole.text
    np.testing.assert_allclose(sound_of(served), whole.audio, atol=1e-4)

    whole_numbers = (pcm * 32768).astype(np.int16)
    results = []
    for given in (whole_numbers, whole_numbers / 32768):
        driver.open(seed=2)
        results.append(driver.run(given).text)
    assert results[0] == results[1] != whole.text


def test_published_files_load_with_their_voices_and_tokenizer(folder, tmp_path):
    driver = LockstepDriver(folder, device="cpu")
    assert "NATF2.pt" in driver.voices
    for name in ("../voices/NATF2.pt", str(Path(folder, "voices.tgz")), "NATF2", "absent.pt"):
        with pytest.raises(FleetError, match=r"the voices are: .*NATF2\.pt") as caught:
            driver.open(name)
        assert caught.value.code == "unknown_voice"
    with pytest.raises(FleetError, match="tokens over"):
        driver.open(persona="long " * 5000)
    driver.open(persona="Hi.")
    assert len(driver.run(noise(3)).audio) == 3 * FRAME_SAMPLES

    damaged = Path(shutil.copytree(folder, tmp_path / "damaged"))
    for name in ("voices.tgz", "tokenizer_spm_32k_3.model"):
        (damaged / name).write_bytes(Path(folder, name).read_bytes()[:300])
        with pytest.raises(SetupError, match=f"{name} is damaged"):
            LockstepDriver(str(damaged), device="cpu")


def test_moshi_needs_neither_voice_nor_persona_and_takes_none(tmp_path):
    driver = LockstepDriver(write_checkpoint(tmp_path, "moshi"), device="cpu")
    for options in ({"voice_prompt": "NATF2.pt"}, {"persona": "A pirate."}):
        with pytest.raises(FleetError):
            driver.open(**options)
    driver.open()
    assert len(driver.run(noise(3)).audio) == 3 * FRAME_SAMPLES


async def test_a_caller_gets_what_a_fresh_worker_gives_after_and_beside_others(model):
    callers = [{"persona": f"Caller {n}.", "voice": f"NATF{n}.pt"} for n in range(3)]
    fresh = []
    for caller in callers:
        async with loaded(LockstepModel, model="random-tiny", device="cpu", slots=1) as unused:
            fresh.append(await run_call(unused, audio_event(noise(12)), **caller))
    assert len(set(map(text_of, fresh))) == 3
    await run_call(model, audio_event(noise(30, seed=9)), persona="The one before.", text_seed=7)
    assert_same(await run_call(model, audio_event(noise(12)), **callers[0]), fresh[0])
    together = await asyncio.gather(
        *(run_call(model, audio_event(noise(12)), **c) for c in callers)
    )
    for ours, theirs, caller in zip(together, fresh, callers, strict=True):
        assert_same(ours, theirs)
        assert ours.of(e.Primed)[0].setup.persona == caller["persona"]


async def test_callers_share_ticks_and_a_silent_one_holds_up_nobody(model):
    engine, sizes = model.loaded.engine, []
    tick = engine.tick
    engine.tick = lambda frames: sizes.append(len(frames)) or tick(frames)
    async with call(model, **SEEDED) as silent:
        await silent.feed(audio_event(noise(1)))
        await eventually(lambda: frames_of(silent.output))
        outputs = await asyncio.gather(*(run_call(model, audio_event(noise(40))) for _ in range(3)))
    assert [len(frames_of(output)) for output in (silent.output, *outputs)] == [1, 40, 40, 40]
    assert max(sizes) == 3


@pytest.mark.parametrize(("budget_s", "most_chunks"), [(0, 1), (600, 5)])
async def test_prefill_takes_the_time_that_ticks_leave(model, monkeypatch, budget_s, most_chunks):
    monkeypatch.setattr(scheduler, "_CYCLE_BUDGET_S", budget_s)
    engine, steps = model.loaded.engine, []
    async with call(model, **SEEDED) as talking:
        await talking.settle(audio_event(noise(1)))
        tick, prefill = engine.tick, engine.prefill
        engine.tick = lambda frames: steps.append(" ") or tick(frames)
        engine.prefill = lambda: steps.append("p") or prefill()
        with blocked(engine, "tick") as is_ticking:
            await talking.feed(audio_event(noise(20)))
            await eventually(is_ticking.is_set)
            prompt = SystemPrompt(None, (7,) * 300)
            queues = model._scheduler.join(prompt, Sampling(), None, False, CallHistory(1))
        await queues.wait_until(lambda: queues.is_row_ready)
    assert max(map(len, "".join(steps).split())) == most_chunks


async def test_an_update_primes_the_row_again_and_keeps_what_it_omits(model):
    before, after = audio_event(noise(2.5)), audio_event(noise(8, seed=1))
    async with call(model, voice="VARM4.pt", **SEEDED) as session:
        await session.feed(before)
        with pytest.raises(FleetError, match="no voice named"):
            await session.feed(e.Prime("absent.pt", "Lost."))
        await session.settle(e.Prime(persona="A pirate."), after)
        await session.settle(e.Prime(persona=""))
    output = session.output
    assert [(primed.setup.voice, primed.setup.persona) for primed in output.of(e.Primed)] == [
        ("VARM4.pt", persona) for persona in (DEFAULT_PERSONA, "A pirate.", DEFAULT_PERSONA)
    ]
    fresh = await run_call(model, after, voice="VARM4.pt", persona="A pirate.")
    assert (len(frames_of(output)), output.texts()[1]) == (11, text_of(fresh))


async def test_a_live_queue_keeps_the_newest_50_frames_and_a_file_loses_none(model):
    pcm = noise(120)
    async with call(model, **SEEDED | {"is_live": True}) as session:
        with blocked(model.loaded.engine, "prefill"):
            await session.feed(audio_event(pcm))
        await session.settle()
    live = session.output
    assert sum(dropped.count for dropped in live.of(e.Dropped)) == 70
    assert_same(live, await run_call(model, audio_event(pcm[70 * FRAME_SAMPLES :])))
    file = await run_call(model, e.Audio(bytes(2 * 1280 * 120), PCM_16K))
    assert (len(frames_of(file)), file.of(e.Dropped)) == (120, [])


async def test_silence_is_fed_while_a_reply_goes_on_and_no_longer():
    async with loaded(
        LockstepModel, model="random-tiny", device="cpu", finish_timeout_s=4
    ) as model:
        engine, fed = model.loaded.engine, []
        tick = engine.tick

        def speaks_for_five_frames(frames):
            fed.extend(frames.values())
            outputs = tick(frames).items()
            word = 9 if 3 <= len(fed) < 8 else 3
            return {row: type(a)(a.audio, word, a.tokens) for row, a in outputs}

        engine.tick = speaks_for_five_frames
        async with call(model) as session:
            await session.feed(audio_event(noise(2)))  # The model has said nothing yet.
            await eventually(lambda: session.output.of(e.ResponseEnded))
            assert len(fed) == 2
            await session.feed(audio_event(noise(1)))
            await eventually(lambda: len(session.output.of(e.ResponseEnded)) == 2)
    assert (len(fed), np.any(fed[3:])) == (7 + 25, False)
    assert text_of(session.output) == " random9" * 5


async def test_a_long_prefill_is_reported_and_a_cancel_drops_what_waits(model):
    async with call(model, **SEEDED) as session:
        with blocked(model.loaded.engine, "prefill"):
            await session.feed(audio_event(noise(5.5)), e.Cancel(), audio_event(noise(2)))
            await eventually(lambda: session.output.of(e.Priming))
        await session.settle()
    assert len(frames_of(session.output)) == 2


async def test_each_frame_answers_its_own_input_though_others_were_dropped(model):
    async with call(model, **SEEDED | {"is_live": True}) as session:
        answered = []

        def post(event):
            if isinstance(event, e.Delta) and isinstance(event.content, e.Audio):
                answered.append(session.session.answered_input_at_us())

        session.output.post = post
        with blocked(model.loaded.engine, "prefill"):
            for input_at_us in range(1, 2 * (QUEUE_FRAMES + 3) + 1):  # Two make a frame.
                session.session.on_input(input_at_us)
                await session.feed(audio_event(noise(0.5)))
        await eventually(lambda: len(answered) >= 3)
    assert answered[:3] == [8, 10, 12]


async def test_a_failed_tick_ends_its_calls_and_the_worker_goes_on(model):
    engine, expected = model.loaded.engine, await run_call(model, audio_event(noise(4)))
    tick, engine.tick = engine.tick, lambda _: 1 / 0
    async with call(model, **SEEDED) as session:
        await session.feed(audio_event(noise(1)))
        assert "ZeroDivisionError" in (await session.session.wait_for_failure()).message
    engine.tick = tick
    assert_same(await run_call(model, audio_event(noise(4))), expected)


async def test_an_engine_that_keeps_failing_ends_the_worker():
    async def fail_three_calls():
        async with loaded(LockstepModel, model="random-tiny", device="cpu") as model:
            model.loaded.engine.tick = lambda _: 1 / 0
            for _ in range(3):
                async with call(model, **SEEDED) as session:
                    await session.feed(audio_event(noise(1)))
                    await session.session.wait_for_failure()

    with pytest.raises(RuntimeError, match="keeps failing"):
        await fail_three_calls()


async def test_the_default_lag_limit(model):
    assert model.spec.max_lag_s == 1


async def test_hanging_up_just_as_priming_ends_frees_the_row(model):
    for _ in range(model.loaded.engine.rows + 1):
        async with asyncio.timeout(PATIENCE_S), call(model, **SEEDED) as session:
            while not session.adapter._queues.is_row_ready:
                await asyncio.sleep(0)


async def test_floods_of_restarts_starve_neither_a_call_nor_a_newcomer(model):
    async def flood():
        async with call(model) as session:
            while True:
                await session.feed(e.Prime())

    async with asyncio.timeout(PATIENCE_S), running(flood(), flood(), flood()):
        assert (
            len(frames_of(await run_call(model, audio_event(noise(10)), persona="New " * 200)))
            == 10
        )


async def test_a_file_that_stops_coming_lets_its_session_fall_idle(model):
    async with call(model, **SEEDED) as session:
        await session.feed(audio_event(noise(1)))
        await eventually(lambda: session.output.of(e.ResponseEnded))
    assert len(frames_of(session.output)) == 1


async def test_a_failed_prefill_ends_only_its_own_call(model):
    engine = model.loaded.engine
    temporal, read = engine._network.temporal, engine._network.temporal.prefill
    temporal.prefill = lambda kv_cache, row, *rest: read(kv_cache, row, *rest) if row else 1 / 0
    async with contextlib.AsyncExitStack() as calls:
        with blocked(engine, "start"):  # Until each has its row.
            failing = await calls.enter_async_context(call(model, **SEEDED))
            other = await calls.enter_async_context(call(model, persona="Hi.", **SEEDED))
        assert "ZeroDivisionError" in (await failing.session.wait_for_failure()).message
        assert len(await other.settle(audio_event(noise(2)))) == 1


async def test_a_planned_move_goes_on_as_if_nothing_had_happened(model):
    pcm, cut = noise(30), 20 * FRAME_SAMPLES + 700
    async with call(model, persona="A pirate.", **SEEDED) as first:
        await first.feed(audio_event(pcm[:cut]))
        await eventually(lambda: len(frames_of(first.output)) >= 5)
        async with first.adapter.paused():
            checkpoint, output = first.adapter.checkpoint(), Recorder(first.output)
        await first.settle(audio_event(pcm[cut:]))  # The move is abandoned.
        assert "codec" in checkpoint.keys() - first.adapter.checkpoint().keys()
    assert all(type(name) is str and type(part) is bytes for name, part in checkpoint.items())
    async with call(model) as _in_the_first_row, call(model, checkpoint) as second:
        await second.settle(audio_event(pcm[cut:]))
    assert not second.output.of(e.Primed)
    output += second.output
    undisturbed = await run_call(model, audio_event(pcm), persona="A pirate.")
    assert_same(output, undisturbed)
    assert_same(first.output, undisturbed)


async def test_after_a_crash_the_frame_in_flight_is_run_again(model):
    async with call(model, **SEEDED) as first:
        await first.settle(audio_event(noise(4)))
        with blocked(model.loaded.engine, "tick") as entered:
            await first.feed(audio_event(noise(3, seed=1)))
            await eventually(entered.is_set)
            checkpoint = first.adapter.checkpoint()
    assert "codec" not in checkpoint
    async with call(model, checkpoint) as second:
        await second.settle()
    unbroken = await run_call(model, audio_event(noise(4)), audio_event(noise(3, seed=1)))
    assert len(frames_of(second.output)) == 3
    assert text_of(unbroken).endswith(text_of(second.output))


async def test_after_a_crash_answers_that_were_never_sent_are_made_again(model):
    async with call(model, **SEEDED) as first:
        first.output.wait_for_room = asyncio.Event().wait
        await first.feed(audio_event(noise(6)))
        await eventually(lambda: len(first.adapter._queues.outputs) == 6)
        checkpoint = first.adapter.checkpoint()
    async with call(model, checkpoint) as second:
        await second.settle()
    assert_same(second.output, await run_call(model, audio_event(noise(6))))


async def test_a_call_many_times_the_context_has_a_flat_checkpoint_that_still_restores(monkeypatch):
    monkeypatch.setattr(loading, "TINY", dataclasses.replace(loading.TINY, context=128))
    settings = {"model": "random-tiny", "device": "cpu", "slots": 1, "default_persona": "Ada"}
    async with loaded(LockstepModel, **settings) as model:
        context, sizes = model.loaded.engine.history_frames, []
        async with call(model, **SEEDED) as session:
            for _ in range(3):
                await session.settle(audio_event(noise(context)))
                checkpoint = session.adapter.checkpoint()
                sizes.append(sum(map(len, checkpoint.values())))
        assert len(frames_of(session.output)) == 3 * context
        tokens_bytes = sizes[0] - len(checkpoint["audio"])  # The audio would hide a leak.
        assert max(b - a for a, b in itertools.pairwise(sizes)) < tokens_bytes / 4
        async with call(model, checkpoint) as moved:
            await moved.settle(audio_event(noise(2)))
    assert len(frames_of(moved.output)) == 2


@pytest.mark.parametrize("changed", [{}, {"codec": b"in a layout that is not known here"}])
async def test_a_version_1_checkpoint_keeps_voice_persona_history_and_input(model, changed):
    async with call(model, sample("lockstep-v1.msgpack") | changed) as session:
        await session.settle()
        setup = session.adapter.setup
    assert (setup.voice, setup.persona) == ("NATM0.pt", "A pirate.")
    unbroken = await run_call(
        model,
        audio_event(noise(4)),
        audio_event(noise(0.5)),
        voice=setup.voice,
        persona=setup.persona,
    )
    np.testing.assert_allclose(
        sound_of(session.output), sound_of(unbroken)[-FRAME_SAMPLES:], atol=1e-4
    )
