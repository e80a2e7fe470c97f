import random

from hypothesis import given
from hypothesis import strategies as st

from duplexfleet.events import Audio, Commit, Input
from duplexfleet.plane.channel.buffers import Inbox, Outbox
from duplexfleet.plane.channel.envelope import SLICE_BYTES
from duplexfleet_workers.sdk.live_input import LiveInputQueue


@given(st.lists(st.sampled_from([0, 1, 4000, 3 * SLICE_BYTES]), max_size=20), st.integers())
def test_lost_repeated_and_late_entries_still_make_each_event_once_in_order(sizes, seed):
    chance = random.Random(seed)
    sent = [Audio(bytes([number]) * size) for number, size in enumerate(sizes)]
    outbox, inbox, received = Outbox(1), Inbox(Input, buffer_bytes=5000), []
    for event in sent:
        outbox.add(event)
    stream = dict(outbox.unsent)
    published = [seq for seq in stream for _ in range(chance.choice([0, 1, 1, 2]))]
    for seq in sorted(published, key=lambda seq: seq + chance.uniform(0, 3)):
        inbox.add(seq, chance.choice([stream[seq], stream[seq], b""]))
        if inbox.unread and chance.random() < 0.5:
            received.append(inbox.pop())
    inbox.on_peer_wrote(len(stream))
    while inbox.unread or inbox.is_behind:
        if inbox.wants_fetch:
            inbox.add(inbox.next_seq, stream[inbox.next_seq])
        else:
            received.append(inbox.pop())
    assert received == sent
    assert inbox.popped_seq == len(stream)


def test_a_full_inbox_leaves_the_rest_in_the_stream():
    outbox, inbox = Outbox(1), Inbox(Input, buffer_bytes=10_000)
    for _ in range(100):
        outbox.add(Audio(bytes(4000)))
    for seq, entry in outbox.unsent:
        inbox.add(seq, entry)
    assert len(inbox.unread) == 3
    assert inbox.is_behind
    assert not inbox.wants_fetch


def test_tiny_events_fill_the_window_too_and_reading_opens_it():
    outbox = Outbox(window_bytes=10_000)
    while outbox.has_room:
        outbox.add(Commit())
    assert len(outbox.unsent) < 50
    outbox.on_stored(len(outbox.unsent))
    assert not outbox.has_room
    outbox.release(1)
    assert outbox.has_room


def test_one_write_takes_one_slice_of_a_large_event():
    outbox = Outbox(1)
    outbox.add(Audio(bytes(10 * SLICE_BYTES)))
    assert [seq for seq, _ in outbox.next_entries()] == [1]


def test_live_audio_keeps_its_newest_fifty_frames_and_counts_the_rest():
    drops = []
    backlog = LiveInputQueue(50, drops.append)
    for frame in range(80):
        backlog.put(frame, now=frame * 0.08)
    assert [backlog.take(now=1000) for _ in range(len(backlog))] == list(range(30, 80))
    assert sum(drops) == 30


def test_stale_windows_are_skipped_but_never_the_newest():
    drops = []
    backlog = LiveInputQueue(64, drops.append, max_wait_s=0.25)
    for window in "abc":
        backlog.put(window, now=0)
    assert backlog.take(now=0.1) == "a"
    assert backlog.take(now=5) == "c"
    assert drops == [1]


def test_an_event_that_is_written_again_after_the_peer_has_read_it_leaves_no_backlog():
    outbox = Outbox(1)
    outbox.add(Audio(bytes(2 * SLICE_BYTES)))
    outbox.on_stored(outbox.last_seq)
    outbox.rewind()
    outbox.on_stored(1)
    outbox.on_peer_done(outbox.last_seq)
    assert outbox.backlog_bytes == 0
