"""The turns that Redis keeps for each session, for as long as the session's record."""

import msgspec

from duplexfleet.plane.redis.connection import PipelinedConnection
from duplexfleet.plane.redis.scripts import Script
from duplexfleet.timing.turn import Turn

VERSION = 1
MAX_TURNS = 256

STORE_TURN = Script("inspect", "store_turn")

_HEADER = bytes([VERSION])
_decode = msgspec.msgpack.Decoder(Turn).decode


def store_turn(connection: PipelinedConnection, session_id: str, turn: Turn) -> None:
    """No call waits for its timings to be stored, so a turn that ends in an outage is lost."""
    stored = _HEADER + msgspec.msgpack.encode(turn)
    connection.partition(session_id).post_script(
        STORE_TURN, session_id, turn.response, stored, MAX_TURNS
    )


async def read_turns(connection: PipelinedConnection, session_id: str) -> list[Turn]:
    """The newest `MAX_TURNS`, by their responses' numbers. One in a later format is left out."""
    partition = connection.partition(session_id)
    members = await partition.command("ZRANGE", partition.keys("turns", session_id), 0, -1)
    return [_decode(member[1:]) for member in members if member.startswith(_HEADER)]
