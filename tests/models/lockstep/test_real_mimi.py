"""`kyutai/mimi` on its real weights, with human speech."""

import asyncio
import dataclasses
import signal

import numpy as np
import pytest
import torch

from duplexfleet.lockstep import FRAME_SAMPLES, RATE_HZ
from duplexfleet.media.audio import resample
from duplexfleet.media.formats import PCM_24K
from duplexfleet_bench.quality import corpus, scoring
from duplexfleet_bench.quality.plain_whisper import PlainWhisper
from duplexfleet_workers.models.lockstep.engine.codec_replay import CODEC_REPLAY_FRAMES
from duplexfleet_workers.models.lockstep.engine.mimi.codec import CODEBOOKS, Mimi
from duplexfleet_workers.models.lockstep.engine.mimi.transformers_layout import read_mimi_folder
from duplexfleet_workers.models.voice.settings import VoiceSettings
from tests.support.duplex import call
from tests.support.mimi_files import REAL_MIMI, real_folder, transformers_mimi
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

# Two distances to codebook entries that are this close, as a ratio, may be ranked either way.
TIE = 1e-5


def frames_of(*recordings):
    samples = resample(np.concatenate([r.samples for r in recordings]), corpus.RATE_HZ, RATE_HZ)
    return np.pad(samples, (0, -len(samples) % FRAME_SAMPLES)).reshape(-1, FRAME_SAMPLES)


def streamed(step, clips, first_ticks):
    """Run `step` on a batch in which each clip has a row, and begins at a tick of its own."""
    outputs = [[] for _ in clips]
    for tick in range(max(first + len(c) for first, c in zip(first_ticks, clips, strict=True))):
        rows = [(clip, tick - first) for clip, first in zip(clips, first_ticks, strict=True)]
        batch = torch.stack([clip[at % len(clip)] for clip, at in rows])
        active = torch.tensor([0 <= at < len(clip) for clip, at in rows])
        for row, output in enumerate(step(batch, active)):
            outputs[row] += [output] if active[row] else []
    return [torch.stack(frames) for frames in outputs]


def whole_clip_codes(reference, clip):
    """Return transformers' codes, and for each what its codebook was asked to match."""
    quantiser, asked = reference.quantizer, []
    layers = [
        *quantiser.semantic_residual_vector_quantizer.layers,
        *quantiser.acoustic_residual_vector_quantizer.layers,
    ]
    with pytest.MonkeyPatch.context() as patch:
        for codebook in (layer.codebook for layer in layers):

            def quantize(vectors, codebook=codebook):
                asked.append((vectors, codebook.embed))
                return type(codebook).quantize(codebook, vectors)

            patch.setattr(codebook, "quantize", quantize)
        encoded = reference.encode(clip.view(1, 1, -1), num_quantizers=CODEBOOKS)
    return encoded.audio_codes[0].T, asked


def assert_equal_but_for_ties(ours, theirs, asked):
    """The acoustic codebooks are a chain, so after a tie the rest of that frame differs too."""
    for frame in (ours != theirs).any(dim=1).nonzero().flatten():
        codebook = int((ours[frame] != theirs[frame]).nonzero()[0])
        vectors, entries = asked[codebook]
        chosen = entries[torch.stack([ours, theirs])[:, frame, codebook]]
        our_distance, their_distance = (chosen - vectors[frame]).norm(dim=1)
        assert our_distance < their_distance * (1 + TIE), f"frame {frame}, codebook {codebook}"


def test_streaming_in_a_batch_equals_transformers_on_whole_clips():
    config, weights = read_mimi_folder(real_folder())
    names = ("librivox/0890", "librivox/0920"), ("cards/005",)
    recordings = [[corpus.recording("en", name) for name in row] for row in names]
    clips = [torch.from_numpy(frames_of(*row)) for row in recordings]
    assert len(clips[0]) > config.ring_steps // 2 + 10  # It outlasts the attention's window.
    reference, first_ticks = transformers_mimi(real_folder()), (0, 7)
    mimi = Mimi(config, weights, len(clips), torch.device("cpu"), torch.float32)

    expected = [whole_clip_codes(reference, clip) for clip in clips]
    for ours, theirs in zip(streamed(mimi.encode, clips, first_ticks), expected, strict=True):
        assert_equal_but_for_ties(ours, *theirs)
    codes = [clip_codes for clip_codes, _ in expected]
    for ours, clip_codes in zip(streamed(mimi.decode, codes, first_ticks), codes, strict=True):
        theirs = reference.decode(clip_codes.T[None]).audio_values.flatten()
        torch.testing.assert_close(ours.flatten(), theirs, atol=1e-4, rtol=0)
        assert theirs.std() > 0.01  # Or the tolerance would mean little.


async def test_whisper_understands_a_call_and_a_drain_changes_no_sample(in_process_fleet):
    fleet, sentence = in_process_fleet, corpus.recording("en", "librivox/0880")
    flags = "lockstep", "--model", REAL_MIMI, "--device", "cpu"
    workers = await asyncio.to_thread(fleet.workers, 2, *flags)
    gateway, frames = fleet.gateway(), frames_of(sentence)
    assert "Only the Mimi codec" in gateway.models()[REAL_MIMI]["description"]

    async def talk(drains):
        async with call(gateway, "/v1/audio/duplex", model=REAL_MIMI) as wire:
            # By then the call is too long for a replay to stand in for the codec's state.
            first, rest = np.split(frames, [CODEC_REPLAY_FRAMES + 3])
            await wire.socket.send(first.tobytes())
            events = [event for _ in first for event in await wire.until("binary")]
            if drains:
                (holder := fleet.holder(workers)).signal(signal.SIGTERM)
                await eventually(lambda: fleet.holder(workers) is not holder)
            await wire.socket.send(rest.tobytes())
            events += await wire.finish()
        await eventually(lambda: not fleet.sessions())
        assert [event["type"] for event in events] == ["binary"] * len(frames) + ["done"]
        return np.frombuffer(b"".join(event["data"] for event in events[:-1]), "<f4")

    sound = await talk(drains=False)
    np.testing.assert_array_equal(await talk(drains=True), sound)
    assert not np.allclose(sound, frames.ravel(), atol=0.01)  # It has been through the codec.

    heard = dataclasses.replace(sentence, samples=resample(sound, RATE_HZ, corpus.RATE_HZ))
    transcript = PlainWhisper(VoiceSettings(device="cpu")).transcript(heard, PCM_24K)
    assert scoring.word_errors([(sentence, transcript)])[0] <= 1, transcript
