"""Entries that follow their notifications, on connections that may be cut at any message."""

import struct

from hypothesis import given
from hypothesis import strategies as st

from duplexfleet.plane.redis.notifications import Notification, NotificationReader

ENTRY = st.tuples(st.sampled_from(["a" * 32, "b" * 32]), st.integers(1, 99), st.binary(max_size=50))


@given(st.lists(st.tuples(st.lists(ENTRY, min_size=1), st.integers(0, 9))))
def test_each_entry_that_arrives_is_joined_to_its_own_notification(publications):
    passed_on, expected = [], []
    reader = NotificationReader(lambda *notification: passed_on.append(notification))
    for entries, arriving in publications:
        reader.on_notifications(
            b"".join(
                struct.pack(">B32sQI", Notification.ENTRY_FOLLOWS, session.encode(), seq, 0)
                for session, seq, _ in entries
            )
        )
        for entry in entries[:arriving]:
            reader.on_entry(entry[2])
            expected.append((Notification.ENTRY, *entry))
    assert passed_on == expected
