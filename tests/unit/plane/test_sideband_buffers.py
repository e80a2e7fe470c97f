"""A sideband's frames survive their slicing, and a Redis that loses or repeats any write."""

from hypothesis import given, settings
from hypothesis import strategies as st

from duplexfleet.plane.sideband.buffers import SLICE_BYTES, FrameInbox, FrameOutbox

SHORT = st.text(max_size=4)
FRAMES = SHORT | st.builds(
    lambda text, times: text * times, SHORT, st.sampled_from([SLICE_BYTES, SLICE_BYTES * 9 + 1])
)


@settings(max_examples=50)
@given(st.lists(FRAMES, max_size=6), st.lists(st.sampled_from(["reply", "data", "read", ""])))
def test_frames_arrive_whole_once_and_in_order(frames, losses):
    outbox, inbox, stream = FrameOutbox(), FrameInbox(), {}
    for frame in frames:
        outbox.add(frame)
    while outbox.backlog_bytes:
        lost = losses.pop() if losses else ""
        batch = outbox.next_batch()
        if lost == "data":
            stream.clear()
        if batch.first_seq <= max([batch.base_seq, *stream]) + 1:
            stream |= dict(enumerate(batch.entries, batch.first_seq))
        if lost != "read":
            for seq, entry in stream.items():
                inbox.add(seq, entry)
        if lost != "reply":
            outbox.on_report(max([batch.base_seq, *stream]), inbox.read_seq)
    assert list(inbox.frames) == frames
    assert outbox.is_stored


@given(st.lists(st.tuples(st.integers(0, 4), st.binary(max_size=6))))
def test_a_damaged_entry_raises_nothing(entries):
    inbox = FrameInbox()
    for seq, entry in entries:
        inbox.add(seq, entry)
    assert len(inbox.frames) <= inbox.read_seq
