"""A phone call outlives its gateway."""

import signal

import numpy as np

from duplexfleet.media import audio
from duplexfleet.plane.fleet import connect
from tests.support import carrier, reciting_voice
from tests.support.carrier import MU_LAW, phone_call
from tests.support.reciting_voice import RECITING, WORD_S, WORDS, words_at
from tests.support.waiting import eventually

WORD_BYTES = round(WORD_S * MU_LAW.rate_hz)


async def test_a_killed_gateways_call_goes_on_in_mid_answer_with_its_history(fleet):
    prompts = reciting_voice.prompts
    prompts.clear()
    fleet.worker(*RECITING, in_process=True)
    doomed, other = fleet.gateway(*carrier.FLAGS), fleet.gateway(*carrier.FLAGS, in_process=True)
    async with phone_call(doomed, greeting="Hello") as call:
        call.plays_up_to = 3 * WORD_BYTES
        await call.hear(3 * WORD_BYTES)
        await eventually(lambda: call.buffered)  # This is lost with the stream.
        call.gateway = other
        doomed.signal(signal.SIGKILL)
        await eventually(lambda: call.streams == 2)
        call.plays_up_to = None

        def has_heard_every_word():
            """A chunk whose mark was not yet stored is played again, but none may be skipped."""
            words = words_at(audio.decode(bytes(call.heard), MU_LAW))
            return all(words.count(word) > 0.95 * WORD_BYTES for word in WORDS)

        await eventually(has_heard_every_word)
        assert len(prompts) == 1  # The answer went on, and was not made again.

        await eventually(lambda: not call.buffered)
        call.say(audio.encode(np.full(4000, 0.5, np.float32), MU_LAW))
        await eventually(lambda: len(prompts) == 2)
        (role, greeting), (next_role, _) = prompts[1][1]
        assert (role, next_role) == ("assistant", "user")
        assert greeting.startswith(" ".join(WORDS[:-1]))
        async with connect(fleet.settings) as plane:
            (session,) = await plane.sessions.matching(call.id)
        assert len(session.takeovers) == 1
        await call.hang_up()
