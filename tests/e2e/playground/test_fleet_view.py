"""The playground's Fleet view, in Chromium: a crowd, true counts, and an older session's past."""

import asyncio
import contextlib
import re
import signal

from playwright.async_api import expect

from duplexfleet import admin
from tests.support.browser import assert_legible, browsing, part
from tests.support.processes import PROBE, QUICK
from tests.support.waiting import eventually
from tests.support.wire import dial

NAMES = "rows => rows.map((row) => row.querySelector('[data-part=name]').title)"
FOCUSED_ROW = "document.activeElement.closest('tr')?.dataset.key"


def operating(fleet):
    return admin.connect(redis_url=fleet.redis_url, redis_prefix=fleet.prefix)


async def adopt(page, name):
    """Have the page take this session for its own call, which outlasts many later ones."""
    script = """async (name) => {
        const { Call } = await import("/web/calls.js");
        new Call(() => {}).addName(name);
        for (let number = 0; number < 20; number++) {
            const later = new Call(() => {});
            later.addName(`ended-${number}`);
            later.end({ code: "stopped" });
        }
    }"""
    await page.evaluate(script, name)


async def names_in(page):
    return await page.locator("tbody tr").evaluate_all(NAMES)


def row_of(page, name):
    return page.locator(f"tr:has([title={name}])")


async def expect_totals(page, *texts):
    await expect(page.locator(".totals p")).to_have_text(list(texts))


async def test_301_sessions_keep_their_order_the_focus_and_ones_own_call(in_process_fleet):
    fleet = in_process_fleet
    fleet.worker("echo", "--slots", 400)
    gateway = fleet.gateway()
    async with contextlib.AsyncExitStack() as stack, operating(fleet) as operator:

        def call(name):
            return stack.enter_async_context(dial(gateway, model="echo", session_id=name))

        await call("mine")
        for first in range(0, 300, 20):  # A busy gateway turns away the end of a larger crowd.
            await asyncio.gather(*(call(f"call-{first + number:03}") for number in range(20)))
        listed = sorted(await operator.sessions(), key=lambda s: (-s.opened_at_ms, s.id))
        names = [session.name for session in listed]
        page = await stack.enter_async_context(browsing(gateway, "fleet"))
        place, search = part(page, "place"), part(page, "search")
        await expect(place).to_have_text("1\u2013200 of 301 sessions")
        assert await names_in(page) == names[:200]

        await adopt(page, "mine")
        await expect(page.locator("tbody tr").first).to_contain_text("your call")
        await expect(page.locator(".worker.yours")).to_contain_text("301 of 400 slots · your call")

        # A new call pushes the chosen and the focused session off the page.
        await row_of(page, names[198]).get_by_role("button").click()
        await page.keyboard.press("ArrowDown")
        await asyncio.gather(call("late-1"), call("late-2"))
        await expect(place).to_have_text("1\u2013200 of 303 sessions")
        assert (await names_in(page))[:3] == [*names[198:200], "mine"]
        assert await page.evaluate(FOCUSED_ROW) == listed[199].id
        await expect(page.get_by_role("button", pressed=True)).to_have_text(listed[198].id[:8])

        await part(page, "next").click()
        await expect(place).to_have_text("201\u2013303 of 303 sessions")
        second_page = ["mine", *(name for name in names[198:] if name != "mine")]
        assert await names_in(page) == second_page
        await call("late-3")
        await expect(place).to_have_text("202\u2013304 of 304 sessions")
        assert await names_in(page) == second_page
        await expect(part(page, "next")).to_be_focused()

        await row_of(page, names[250]).get_by_role("button").focus()
        await operator.kick(listed[250])
        await expect(page.locator("tbody tr").last).to_contain_text(": an operator ended it")
        assert await page.evaluate(FOCUSED_ROW) == listed[250].id
        await part(page, "close").click()
        await expect(part(page, "table")).to_be_focused()

        await search.fill("ECHO call-007")
        await expect(place).to_have_text("1 found in 304 sessions")
        assert await names_in(page) == ["mine", "call-007"]
        await page.reload()
        await expect(place).to_have_text("1 found in 304 sessions")


async def test_the_counts_respect_limits_and_have_a_moving_call_once(in_process_fleet):
    fleet, probe = in_process_fleet, (*PROBE, "--slots", 8)
    doomed = fleet.worker(*probe, *QUICK, in_process=False)
    gateway = fleet.gateway("--max-sessions", 1)
    one_worker, one_session, nobody = "1 worker", "1 session", "0 callers waiting"

    async def let_it_restore():
        async with dial(gateway, model="probe") as helper:
            await helper.ask("release")
            await helper.finish()

    async with (
        operating(fleet) as operator,
        dial(gateway, model="probe", session_id="slow-restore") as wire,
        browsing(gateway, "fleet") as page,
    ):
        await adopt(page, "slow-restore")
        barred = "0 free slots, and 7 beyond the limit"
        await expect_totals(page, one_worker, one_session, barred, nobody)
        await operator.set_limits(max_sessions=5, models={"probe": 2})
        limited = "1 free slot, and 6 beyond the limit"
        await expect_totals(page, one_worker, one_session, limited, nobody)

        refusal = {"error": {"code": "rate_limited", "message": "too many requests"}}
        await page.route("**/v1/fleet?*", lambda route: route.fulfill(status=429, json=refusal))
        await expect(page.locator("[data-part=banner]")).to_contain_text("Too many requests.")
        await expect(part(page, "body")).to_have_css("opacity", "0.4")
        await page.unroute("**/v1/fleet?*")
        await expect(part(page, "body")).to_have_css("opacity", "1")
        page.errors[:] = [error for error in page.errors if "429" not in error]

        await wire.ask("count 1")
        await page.locator(".worker button").focus()
        doomed.signal(signal.SIGKILL)
        homeless = "1 session, 1 waiting to move"
        await expect_totals(page, "0 workers", homeless, "0 free slots", nobody)
        await expect(page.locator("tr.yours [data-part=state]")).to_have_text("moving")
        await expect(part(page, "workers")).to_be_focused()
        assert gateway.active_sessions() == 1
        assert "Sessions: 1  Workers: 0  Waiting: 0" in fleet.command("top").stdout

        (second,) = fleet.workers(1, *probe)
        await expect(part(page, "sessionLabel")).to_have_text("session")
        await let_it_restore()
        await expect(page.locator("tr.yours [data-part=state]")).to_have_text("open")
        fleet.worker(*probe)
        await expect(page.locator(".worker")).to_have_count(2)
        card = page.locator(f".worker[data-key={second.id}]")
        await page.route("**/drain", lambda route: route.fulfill(status=502, body=""))
        await card.get_by_role("button").click()
        await expect(card).to_contain_text("did not confirm the drain")
        page.errors[:] = [error for error in page.errors if "502" not in error]

        second.signal(signal.SIGTERM)
        await expect(page.locator(".worker [data-part=load]")).to_contain_text(["1 of 8"] * 2)
        await expect_totals(page, "2 workers", one_session, limited, nobody)
        await expect(card.get_by_role("alert")).to_have_count(0)
        assert gateway.active_sessions() == gateway.models()["probe"]["active_sessions"] == 1
        await let_it_restore()
        await expect(card).to_have_count(0)


async def test_an_older_sessions_timeline_shows_gaps_moves_and_words(in_process_fleet):
    fleet, redis = in_process_fleet, in_process_fleet.redis.client
    (first,), gateway = fleet.workers(1, "echo"), fleet.gateway()
    async with (
        operating(fleet) as operator,
        dial(gateway, model="echo", session_id="older") as wire,
    ):
        async with dial(gateway, model="echo", session_id="expired") as other:
            await other.say("lost words")
            await other.finish()
        redis.delete(*fleet.keys(f"session:{(await operator.session('expired')).id}:[io]*"))
        (second,) = fleet.workers(1, "echo")
        await operator.drain(first.id)
        for number in range(40):
            await wire.say(f"Prompt number {number}.")
        (inputs,) = fleet.keys("session:*:in")
        await eventually(lambda: not redis.xrange(inputs, "-", "9-0") and redis.xlen(inputs) == 32)

        async with browsing(gateway, "fleet") as page:
            timeline, notice = part(page, "timeline"), part(page, "sessionNotice")
            await page.route("**/timeline*", lambda route: route.abort())
            await row_of(page, "older").get_by_role("button").click()
            await expect(notice).to_contain_text("keeps trying")
            await page.unroute("**/timeline*")
            past = f"Moved from {first.id}, which was draining, to {second.id}"
            past += ".*9 entries of the input are gone"
            words = r".*Prompt number 8\..*Prompt number 39\."
            await expect(timeline).to_contain_text(re.compile(past + words, re.DOTALL))
            await expect(notice).to_be_hidden()
            page.errors[:] = [error for error in page.errors if "ERR_FAILED" not in error]

            # When the page has no room for all, it says so, and keeps the gaps and the moves.
            for number in range(5):  # In small lots, since Redis keeps only the latest entries.
                for _ in range(15):
                    await wire.say(f"Lot {number}.")
                await expect(timeline.get_by_text(f"Lot {number}.")).to_have_count(30)
            await expect(part(page, "omitted")).to_contain_text("left out here")
            await expect(timeline).to_contain_text(re.compile(past, re.DOTALL))
            await assert_legible(page)

            await row_of(page, "expired").get_by_role("button").click()
            await expect(timeline).to_contain_text("3 entries of the input are gone")
            redis.delete(f"{fleet.prefix}:v1:session:{await part(page, 'followed').inner_text()}")
            await expect(notice).to_contain_text("Redis no longer has this session")
