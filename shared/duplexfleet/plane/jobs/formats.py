"""What a job asks for, where it stands, and what it made.

Names and defaults are the stored format, and those of a spec are also the fields of a request.
Add fields with defaults; rename none.
"""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Self

import msgspec
from msgspec import Meta, Struct

from duplexfleet.conversation import TRANSCRIBE
from duplexfleet.errors import Code, FleetError
from duplexfleet.limits import MAX_CLIP_S
from duplexfleet.plane.pipe import as_fields

VERSION = 1

# Each description ends the sentence "FIELD must be ...".
Name = Annotated[str, Meta(max_length=512, description="text of at most 512 characters")]
Prose = Annotated[str, Meta(description="text")]
Prompt = Annotated[str, Meta(pattern=r"\S", description="text that is not blank")]
Size = Annotated[
    str,
    Meta(pattern=r"\A[1-9][0-9]{1,3}x[1-9][0-9]{1,3}\Z", description="WIDTHxHEIGHT, as 640x384"),
]
Silence = Annotated[float, Meta(ge=0, le=600, description="a number from 0 to 600")]
Window = Annotated[float, Meta(ge=1, le=3600, description="a number from 1 to 3600")]
Length = Annotated[
    float, Meta(ge=0.1, le=MAX_CLIP_S, description=f"a number from 0.1 to {MAX_CLIP_S}")
]
FrameRate = Annotated[float, Meta(ge=1, le=120, description="a number from 1 to 120")]
Steps = Annotated[int, Meta(ge=1, le=1000, description="a whole number from 1 to 1000")]
Seed = Annotated[int, Meta(ge=0, le=2**53, description=f"a whole number from 0 to {2**53}")]


class _Spec(Struct, frozen=True, tag_field="type", tag=str.lower):
    file: ClassVar[Literal["required", "optional", "refused"]] = "required"
    kinds: ClassVar[tuple[str, ...]] = ()  # The built-in kinds that can do it.


class Transcribe(_Spec, frozen=True):
    kinds = ("voice",)
    model: Name = TRANSCRIBE
    language: Name = ""
    prompt: Prose = ""


class Answer(_Spec, frozen=True):
    kinds = "voice", "lockstep"
    model: Name = "voice"
    language: Name = ""
    instructions: Prose = ""
    voice: Name = ""
    listen_seconds: Silence = 10.0


class Describe(_Spec, frozen=True):
    kinds = ("vision",)
    model: Name = "vision"
    question: Prose = ""
    window_seconds: Window | None = None


class Render(_Spec, frozen=True):
    file = "optional"
    kinds = ("video",)
    prompt: Prompt
    model: Name = "video"
    negative_prompt: Prose | None = None
    seconds: Length = 5.0
    size: Size | None = None
    fps: FrameRate | None = None
    steps: Steps | None = None
    seed: Seed | None = None


class Export(_Spec, frozen=True):
    file = "refused"
    model: ClassVar[str] = ""
    session: Name


Spec = Transcribe | Answer | Describe | Render | Export
SPECS: dict[str, type[Spec]] = {
    spec.__name__.lower(): spec for spec in (Transcribe, Answer, Describe, Render, Export)
}


class Failure(Struct, frozen=True):
    code: str
    message: str
    param: str | None = None


class Job(Struct, frozen=True):
    """The fields of a record that are read outside the scripts. Times are in milliseconds."""

    id: str
    version: int
    type: str
    status: Literal["queued", "running", "completed", "failed", "cancelled"]
    model: str
    kind: str
    tenant: str
    key: str
    turn: int  # How often it has been queued.
    retries: int
    progress: float
    created_at: int
    expires_at: int
    started_at: int | None = None
    finished_at: int | None = None
    error: str = ""  # A `Failure`, as JSON.
    is_guess: bool = False  # Nothing but the file's name or content type chose `type`.

    @classmethod
    def of(cls, job_id: str, flat: Sequence[bytes]) -> Self | None:
        """A draft is no job yet."""
        fields = as_fields(flat)
        if fields.get("status", "draft") == "draft":
            return None
        if fields["version"] != str(VERSION):
            message = f"this release cannot read a job of version {fields['version']}"
            raise FleetError(Code.INTERNAL_ERROR, message)
        return msgspec.convert(fields | {"id": job_id}, cls, strict=False)

    @property
    def failure(self) -> Failure | None:
        return msgspec.json.decode(self.error, type=Failure) if self.error else None


class Segment(Struct, frozen=True):
    start: float  # In seconds.
    end: float
    text: str


class Footage(Struct, frozen=True):
    width: int
    height: int
    fps: float | None
    frames: int
    seed: int | None


class Result(Struct, frozen=True, omit_defaults=True):
    """What is known of a job's file. It has the version of its job's record."""

    content_type: str
    size_bytes: int
    model: str | None = None
    text: str | None = None
    transcript: str | None = None
    segments: tuple[Segment, ...] | None = None
    video: Footage | None = None
    warnings: tuple[str, ...] = ()
