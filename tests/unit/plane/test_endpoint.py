"""When a side tells its peer what it is done with."""

import pytest

from duplexfleet.events import Audio, Delta
from duplexfleet.limits import KIB
from duplexfleet.plane.channel import envelope
from duplexfleet.plane.channel.channel import Channel
from duplexfleet.plane.channel.endpoint import Endpoint
from duplexfleet.plane.channel.lease import GATEWAY_SIDE, Lease
from duplexfleet.plane.channel.queues import LinkQueues


@pytest.mark.parametrize(("kib_per_heartbeat", "reports_early"), [(50, False), (150, True)])
async def test_only_a_fast_session_reports_between_heartbeats(kib_per_heartbeat, reports_early):
    endpoint, reports = Endpoint(Lease("s", 1), GATEWAY_SIDE, LinkQueues()), []
    endpoint.request_done_report = lambda: reports.append(endpoint.inbox.popped_seq)
    (entry,) = envelope.pack(Delta(1, Audio(bytes(5 * KIB))))
    for _ in range(20):
        for _ in range(kib_per_heartbeat // 5):
            endpoint.on_entry(endpoint.inbox.next_seq, entry)
            await Channel(endpoint).receive()
        endpoint.on_heartbeat()
    assert bool(reports) == reports_early
