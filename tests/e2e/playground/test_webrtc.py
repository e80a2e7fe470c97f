"""Talk, with WebRTC as its transport."""

import re
import socket
import sys

import pytest
from playwright.async_api import expect

from tests.support.browser import (
    browsing,
    enter,
    holds,
    microphone,
    notices,
    part,
    track_statistic,
    visiting,
)
from tests.support.duplex import MIRROR
from tests.support.echoing_voice import ECHOING, HOLD, RECALL
from tests.support.speech import silence
from tests.support.waiting import eventually

LONG = " ".join(f"w{number}" for number in range(300))  # Two minutes of speech.


@pytest.fixture(scope="module")
def fleet(module_in_process_fleet):
    module_in_process_fleet.worker(*ECHOING)
    module_in_process_fleet.worker("lockstep", *MIRROR[1:])
    return module_in_process_fleet


async def test_a_call_is_heard_shown_and_interrupted(fleet, tmp_path):
    gateway = fleet.gateway()
    sound = silence(1.6, 48_000)
    sound[:19_200:50] = 0.9
    async with browsing(gateway, "talk", microphone(tmp_path / "s.wav", sound, 48_000)) as page:

        async def has_had_two_words():
            return await track_statistic(page, "packetsReceived") > 50

        replies = page.locator(".bubble.them")
        await expect(part(page, "model")).to_have_value("echoing")
        await part(page, "transport").select_option("webrtc")
        await enter(page, "Message", LONG)
        await expect(replies.first).to_contain_text("w299")
        await eventually(has_had_two_words)
        await enter(page, "Message", RECALL)
        await expect(replies.first).not_to_contain_text("w299")
        await expect(replies.first).to_have_attribute("data-note", "interrupted")
        heard = await replies.first.inner_text()
        assert heard.startswith("w0 w1")
        await expect(replies.nth(1)).to_have_text(heard)  # The model's own record agrees.
        await expect(part(page, "latency")).to_have_text(re.compile(r"\d+ ms"))

        # This reply's last word never gets its sound.
        await enter(page, "Message", f"one {HOLD}")
        await expect(replies.nth(2)).to_contain_text(HOLD)
        await page.get_by_role("button", name="Use microphone").click()
        await expect(replies.nth(2)).not_to_contain_text(HOLD)
        await expect(replies.nth(2)).to_have_attribute("data-note", "interrupted")
        await expect(page.locator(".bubble.you").nth(3)).to_have_text(re.compile(r"\d+/\d+"))
        await part(page, "start").click()
        await eventually(lambda: not gateway.active_sessions())

        # This model sends the microphone's sound back.
        await part(page, "model").select_option("mirror")
        await part(page, "instructions").fill("You sell bicycles.")
        await part(page, "start").click()
        await expect(part(page, "log")).to_contain_text("You sell bicycles.")
        await holds(page, "document.querySelector('[data-part=theirLevel]').value > 0.5")
        await eventually(lambda: track_statistic(page, "totalAudioEnergy"))
        await expect(notices(page)).to_be_empty()


async def test_a_missing_extra_and_a_media_port_out_of_reach_are_named(fleet, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "aiortc", None)
        bare = fleet.gateway().url.replace("ws", "http")
    with socket.socket(type=socket.SOCK_DGRAM) as deaf, socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        deaf.bind(refusing.getsockname())
        port = deaf.getsockname()[1]
        blocked = fleet.gateway("--webrtc-address", f"127.0.0.1:{port}").url.replace("ws", "http")
        async with visiting(f"{bare}/#talk", [bare, blocked]) as page:
            await part(page, "transport").select_option("webrtc")
            await enter(page, "Message", "kept")
            await expect(notices(page)).to_contain_text("the `webrtc` extra is not installed")
            await expect(page.get_by_label("Message")).to_have_value("kept")
            await page.reload()
            await expect(part(page, "transport")).to_have_value("webrtc")

            await page.clock.install()
            await page.goto(f"{blocked}/#talk")
            await part(page, "transport").select_option("webrtc")
            await enter(page, "Message", "hello")
            await holds(page, "Boolean(window.peer?.remoteDescription)")
            await page.clock.fast_forward(15_000)
            await expect(notices(page)).to_contain_text(f"reached at port {port} of 127.0.0.1")
            page.errors[:] = [
                error for error in page.errors if "404" not in error
            ]  # The first offer.
