import numpy as np
import pytest

from duplexfleet.lockstep import FRAME_SAMPLES
from duplexfleet.media import audio
from duplexfleet.media.resampling import MovableResampler


@pytest.mark.parametrize("rate_hz", [8000, 24_000, 44_100, 22_051])
def test_resampling_goes_on_from_its_tail_at_the_very_next_sample(rate_hz):
    samples = np.random.default_rng(0).uniform(-0.3, 0.3, 60 * FRAME_SAMPLES).astype(np.float32)
    resampler, pieces = MovableResampler(24_000), []
    for piece in np.split(samples, [1, 700, 701, 9000, 9100, 60_000]):
        pieces.append(resampler.feed(piece, rate_hz))
        assert len(resampler.tail.samples) < 4 * 1.3 * rate_hz
        resampler = MovableResampler(24_000, resampler.tail)
    whole = audio.resample(samples, rate_hz, 24_000)
    np.testing.assert_allclose(np.concatenate([*pieces, resampler.flush()]), whole, atol=1e-4)


@pytest.mark.parametrize(("rate_hz", "most_ms"), [(8000, 12), (24_000, 6), (44_100, 6)])
def test_only_the_reach_of_the_filter_is_kept_back(rate_hz, most_ms):
    resampler, returned = MovableResampler(16_000), 0
    for fed_ms in range(20, 1000, 20):
        returned += len(resampler.feed(np.zeros(rate_hz // 50, np.float32), rate_hz))
        assert fed_ms - returned / 16 <= most_ms
