"""Our reader and writer of plain frames, against the websockets package."""

from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.frames import Frame, Opcode
from websockets.protocol import Protocol, Side, State
from websockets.server import ServerProtocol

from duplexfleet_gateway.transports.uvicorn_protocol import is_between_messages
from duplexfleet_gateway.transports.whole_frames import read_whole_frames, write_whole_frame

SIZES = st.sampled_from([0, 1, 125, 126, 127, 5000, 65535, 65536])
MESSAGES = st.one_of(st.text(), st.binary(), SIZES.map(bytes), SIZES.map("a".__mul__))


def serialized(message, mask):
    is_text = isinstance(message, str)
    frame = Frame(Opcode.TEXT, message.encode()) if is_text else Frame(Opcode.BINARY, message)
    return frame.serialize(mask=mask)


@given(MESSAGES)
def test_a_frame_is_written_as_the_package_writes_it(message):
    assert write_whole_frame(message) == serialized(message, mask=False)


@given(st.lists(MESSAGES, min_size=1, max_size=4), st.sampled_from([126, 2**20]))
def test_whole_frames_are_read_if_all_are_small(messages, max_bytes):
    sizes = [len(each.encode() if isinstance(each, str) else each) for each in messages]
    data = b"".join(serialized(message, mask=True) for message in messages)
    are_small = max(sizes) <= min(max_bytes, 65535)
    assert read_whole_frames(data, max_bytes) == (messages if are_small else None)


@settings(max_examples=1000)
@given(st.lists(st.text(max_size=3) | st.just(bytes(130)), min_size=1, max_size=3), st.data())
def test_whatever_is_read_of_damaged_frames_the_package_reads_too(messages, drawn):
    data = bytearray(b"".join(serialized(message, mask=True) for message in messages))
    data[drawn.draw(st.integers(0, min(len(data) - 1, 20)))] ^= drawn.draw(st.integers(0, 255))
    data = bytes(data[: len(data) - drawn.draw(st.sampled_from([0, 0, 0, 1, 5]))])
    if (ours := read_whole_frames(data, 1000)) is not None:
        (package := Protocol(Side.SERVER, max_size=1000)).receive_data(data)
        theirs = package.events_received()
        assert is_between_messages(package)
        assert ours == [f.data.decode() if f.opcode is Opcode.TEXT else f.data for f in theirs]


def test_the_package_is_between_messages_only_at_their_ends():
    fragments = [Frame(Opcode.TEXT, bytes(200), fin=False), Frame(Opcode.PING, b"")]
    fragments.append(Frame(Opcode.CONT, b"end"))
    data = b"".join(frame.serialize(mask=True) for frame in fragments)
    package, answers = ServerProtocol(state=State.OPEN), []
    for byte in data:
        answers.append(is_between_messages(package))
        package.receive_data(bytes([byte]))
    assert [*answers, is_between_messages(package)] == [True, *[False] * (len(data) - 1), True]
    assert not is_between_messages(ServerProtocol())
