"""What a draining session does while others have all the places for a large handover."""

import asyncio
import types

import pytest

from duplexfleet.plane.worker import SuccessorSearch
from duplexfleet.process.tasks import running
from duplexfleet_workers.runtime import migration
from duplexfleet_workers.runtime.migration import HandoverLimit, Migration
from tests.support.waiting import eventually


async def test_a_session_that_waits_for_a_place_keeps_its_slot_from_new_callers(monkeypatch):
    monkeypatch.setattr(migration, "_POLL_S", 0)
    searches, draining, limit = [], asyncio.Event(), HandoverLimit(1000, 1000)

    async def choose_successor(only_make_room, is_stopping):
        searches.append(only_make_room)
        return SuccessorSearch.HAS_ROOM

    handover = types.SimpleNamespace(choose_successor=choose_successor)
    session = types.SimpleNamespace(wait_for_responses_to_end=lambda: asyncio.sleep(0))
    moving = Migration(handover, types.SimpleNamespace(checkpointer=None), draining, 1, limit)
    draining.set()
    async with limit.places, running(moving.move_on_drain(session, adapter=None)):
        await eventually(lambda: len(searches) > 5)
    assert all(searches)


@pytest.mark.parametrize(("bytes_each", "hurries"), [(0, False), (1000, True)])
def test_only_a_model_with_large_state_gives_up_its_pause_near_the_deadline(bytes_each, hurries):
    limit = HandoverLimit(1000, bytes_each)
    limit.on_deadline_near()
    assert limit.is_hurrying == hurries
