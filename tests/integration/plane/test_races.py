"""Admissions at the same moment. On a cluster each takes several steps, which interleave."""

import asyncio
import dataclasses
from collections import Counter

from duplexfleet.errors import FleetError
from duplexfleet.plane.admission.admit import SessionRequest, admit
from duplexfleet.plane.admission.resume_token import ResumeToken
from duplexfleet.plane.admission.scripts import advertise
from tests.integration.plane.test_plane import STATUS
from tests.support.plane import linked


async def outcomes_of(fleet, requests):
    async def outcome(link, request):
        try:
            await admit(link, request)
        except FleetError as error:
            return error.code
        return "admitted"

    async with linked(fleet, lease_ttl_s=20) as one, linked(fleet, lease_ttl_s=20) as other:
        worker, gateways = one.worker, (one.gateway, other.gateway)
        await advertise(worker.control, worker.owner, STATUS, lease_ms=20_000, owned_sessions=0)
        attempts = (outcome(gateways[n % 2], request) for n, request in enumerate(requests))
        return Counter(await asyncio.gather(*attempts))


async def test_a_limit_is_exact(fleet):
    requests = [SessionRequest(f"name-{n}", "model", max_sessions=7) for n in range(40)]
    assert await outcomes_of(fleet, requests) == {"admitted": 7, "at_capacity": 33}
    assert len(fleet.keys("session:" + "?" * 32)) == 7


async def test_one_caller_gets_a_name(fleet):
    requests = [SessionRequest("name", "model")] * 20
    assert await outcomes_of(fleet, requests) == {"admitted": 1, "duplicate_session": 19}


async def test_an_admission_whose_reply_was_lost_does_not_count_against_itself(fleet):
    request = SessionRequest(
        "name", "model", max_sessions=1, token=ResumeToken.new("", "", "a" * 32)
    )
    async with linked(fleet) as links:
        status, worker = dataclasses.replace(STATUS, slots=1), links.worker
        await advertise(worker.control, worker.owner, status, lease_ms=20_000, owned_sessions=0)
        lease = await admit(links.gateway, request)
        fleet.redis.client.delete(fleet.key("session", lease.session_id))
        assert (await admit(links.gateway, request)).session_id == lease.session_id
