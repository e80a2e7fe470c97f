"""Hooks that do as each window's payload says. Both our worker and the oracle server run them."""

import asyncio
import types


async def gate(session, windows):
    order = windows[-1].data
    if order == "raise":
        raise RuntimeError("the gate broke")
    if order == "slow":
        await asyncio.sleep(0.3)  # The gate's own work.
        return True
    if order == "never":
        await asyncio.Event().wait()
    return order.get("gate") if isinstance(order, dict) else None


async def generate(session, windows, query, decision):
    if query == "fail":
        raise RuntimeError("generation broke")
    if query == "describe":
        window = windows[-1]
        fields = ("data", "kind", "segment_id", "pts_ms", "duration_ms", "metadata")
        yield repr([session.session_id, *(getattr(window, field) for field in fields)])
        return
    yield f"{query or decision.text}:{','.join(str(window.segment_id) for window in windows)}"
    if "endless" in (query, decision and decision.text):
        await asyncio.Event().wait()


obedient = types.SimpleNamespace(gate=gate, generate=generate, window_size=2)
