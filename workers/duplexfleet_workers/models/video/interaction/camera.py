"""Steering by camera: a pose for each latent frame, from targets and velocities."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from msgspec import UNSET, Struct
from numpy.typing import NDArray

from duplexfleet.errors import Code, FleetError
from duplexfleet.video import VideoSetup
from duplexfleet_workers.models.video.interaction.handler import Advance, Arrival, Boundary, Handler
from duplexfleet_workers.models.video.interaction.poses import Pose, unit

DEFAULT_TRANSITION_CHUNKS = 1
MAX_TRANSLATION = 1e6  # So that no velocity, however long it is held, overflows.

Mode = Literal["target", "velocity"]


# A misspelt field would otherwise send the camera back to the origin.
class _Data(Pose, frozen=True, forbid_unknown_fields=True):
    actions: Any = UNSET


class _Payload(Struct, forbid_unknown_fields=True):
    data: _Data
    mode: Mode = "target"


class Move(Struct, frozen=True):
    mode: Mode
    pose: Pose  # Where to go, or what to add at each step.


class Rig(Struct, frozen=True):
    pose: Pose = Pose()
    move: Arrival[Move] | None = None
    began_at: Pose = Pose()
    steps_done: int = 0


@dataclass(frozen=True)
class CameraPath:
    """The camera's way through one chunk."""

    before: Pose
    poses: Sequence[Pose]  # One for each latent frame.

    def matrices(self, frames: int | None = None) -> NDArray[np.float64]:
        """Camera-to-world, 4 by 4: one for each latent frame, or spread over `frames`."""
        frames = frames or len(self.poses)
        keys = [self.before, *self.poses, self.poses[-1]]
        places = (divmod((frame + 1) * len(self.poses), frames) for frame in range(frames))
        return np.stack(
            [keys[key].towards(keys[key + 1], rest / frames).matrix() for key, rest in places]
        )


class CameraHandler(Handler[Move, Rig]):
    """Its condition is a `CameraPath`."""

    payload_type = _Payload
    command_type = Move
    state_type = Rig

    def start(self, setup: VideoSetup) -> Rig:
        return Rig()

    def prepare(self, payload: _Payload) -> Move:
        data = payload.data
        if data.actions is not UNSET:
            raise _refusal("actions", "is not supported: send a translation and a rotation")
        if not all(abs(length) <= MAX_TRANSLATION for length in data.translation):
            raise _refusal("translation", f"must be within {MAX_TRANSLATION:g} on each axis")
        if not any(data.rotation):
            raise _refusal("rotation", "must be a quaternion that is not zero")
        return Move(payload.mode, Pose(data.translation, unit(data.rotation)))

    def advance(
        self, state: Rig, arrivals: Sequence[Arrival[Move]], boundary: Boundary
    ) -> Advance[Rig]:
        due = defaultdict(list)
        for arrival in arrivals:
            due[_first_step(arrival.at_s, boundary)].append(arrival)
        rig, poses, started, completed = state, [], [], []
        for step in range(boundary.latent_frames):
            for arrival in due[step]:
                started.append(arrival.event_id)
                completed += _running(rig)
                rig = Rig(rig.pose, arrival, began_at=rig.pose)
            was_running = _running(rig)
            rig = _step(rig, boundary.latent_frames)
            if rig.move is None:
                completed += was_running
            poses.append(rig.pose)
        return Advance(rig, CameraPath(state.pose, poses), started, _running(rig), completed)


def _first_step(arrived_at_s: float, boundary: Boundary) -> int:
    """A move begins as far into this chunk as it arrived into the last, which keeps the rhythm of
    a viewer's key presses."""
    if boundary.previous_at_s is None:
        return 0
    frame = math.floor((arrived_at_s - boundary.previous_at_s) * boundary.fps)
    frame = min(max(frame, 0), boundary.media_frames - 1)
    return frame * boundary.latent_frames // boundary.media_frames


def _step(rig: Rig, steps_per_chunk: int) -> Rig:
    if rig.move is None:
        return rig
    move, chunks = rig.move.command, rig.move.transition_chunks
    if move.mode == "velocity":
        return Rig(rig.pose.then(move.pose), rig.move)
    steps = (DEFAULT_TRANSITION_CHUNKS if chunks is None else chunks) * steps_per_chunk
    if (done := rig.steps_done + 1) >= steps:
        return Rig(move.pose)
    return Rig(rig.began_at.towards(move.pose, done / steps), rig.move, rig.began_at, done)


def _running(rig: Rig) -> list[str]:
    return [rig.move.event_id] if rig.move else []


def _refusal(name: str, complaint: str) -> FleetError:
    return FleetError(Code.INVALID_EVENT, f"camera.data.{name} {complaint}", f"data.{name}")
