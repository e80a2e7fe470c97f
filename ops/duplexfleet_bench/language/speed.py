"""Tokens a second in conversations, with the time for their prompts included."""

import asyncio
import contextlib
import time
from collections.abc import Mapping, Sequence

from duplexfleet_bench.harness import Report, in_turn, spread_of
from duplexfleet_bench.language.chats import Ask, Side

_TOPICS = (
    *("the ocean", "volcanoes", "honey bees", "the moon", "ancient Rome", "jazz music"),
    *("glaciers", "bicycles", "coffee", "the human heart", "chess", "rain forests", "bread"),
    *("electricity", "whales", "the printing press", "deserts", "sleep", "railways"),
)
_QUESTIONS = "Tell me about {} in three sentences.", "Why does that matter? Give me three reasons."
_ROUND_TIMEOUT_S = 1200


async def compare(sides: Mapping[str, Side], callers: int, rounds: int) -> Report:
    """The sides take turns, and swap places each round, so a drifting machine affects both."""
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(rounds):
        topics = [_TOPICS[(number * callers + n) % len(_TOPICS)] for n in range(callers)]
        for name, side in in_turn(sides, number):
            rates[name].append(await _tokens_per_s(side, topics))
    report: Report = {f"{name}_tokens_per_s": spread_of(each) for name, each in rates.items()}
    if "peer" in rates:
        pairs = zip(rates["fleet"], rates["peer"], strict=True)
        report["fleet_over_peer"] = spread_of([ours / theirs for ours, theirs in pairs])
    return report


async def _tokens_per_s(side: Side, topics: Sequence[str]) -> float:
    async with asyncio.timeout(_ROUND_TIMEOUT_S), contextlib.AsyncExitStack() as stack:
        chats = [await stack.enter_async_context(side()) for _ in topics]
        # The greeting is not timed. It puts the instructions in the caches of both sides alike.
        await asyncio.gather(*(ask("Hello.") for ask in chats))
        began_at = time.monotonic()
        counts = await asyncio.gather(*map(_converse, chats, topics))
        return sum(counts) / (time.monotonic() - began_at)


async def _converse(ask: Ask, topic: str) -> int:
    return sum([await ask(question.format(topic)) for question in _QUESTIONS])
