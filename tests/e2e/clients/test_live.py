"""The unmodified Live clients of LiveKit and Pipecat hold a call with a model that mirrors them."""

import numpy as np
import pytest

from duplexfleet_gateway.session.state import RelayState
from tests.e2e.clients.calls import LIVEKIT_LIVE, PIPECAT_LIVE, call_with
from tests.support.duplex import mirrored
from tests.support.live import samples_of, validated
from tests.support.realtime import of
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def sent(monkeypatch):
    """Each frame that a gateway in this process sends."""
    frames, on_sent = [], RelayState.on_sent

    def noting(state):
        frames.append(state.unsent[0])
        on_sent(state)

    monkeypatch.setattr(RelayState, "on_sent", noting)
    return frames


@pytest.mark.parametrize("client", [LIVEKIT_LIVE, PIPECAT_LIVE], ids=lambda c: c.name)
async def test_a_stock_client_completes_a_call(in_process_fleet, sent, client, tmp_path):
    address = mirrored(in_process_fleet).url.removeprefix("ws://")
    async with call_with(client, address, tmp_path) as call:
        await call.until(lambda: len(sent) > 10)  # Pipecat drops audio until the session starts.
        call.say("What is the capital of France?")
        await call.until(lambda: np.abs(samples_of(map(validated, sent[:]))).max(initial=0) > 0.1)
        await call.until_played(0.5)
        await call.hang_up()
        assert call.reported("failed") == []
        assert any(call.reported("said"))
    await eventually(lambda: validated(sent[-1]).type == "session.closed")
    started, *events, closed = map(validated, sent)
    assert started.session.instructions == "You sell bicycles."
    assert (of(events, "error"), closed.reason) == ([], "close_requested")
    assert "session.delegation" in [info.param for info in of(events, "info")]
