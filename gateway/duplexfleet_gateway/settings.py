"""The gateway's settings."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from duplexfleet.limits import KIB, MAX_MESSAGES_PER_S, MIB
from duplexfleet.process.settings import (
    DecoderSettings,
    PlaneSettings,
    Token,
    TracingSettings,
    check_http_url,
)
from duplexfleet_gateway.transports.webrtc.addresses import parse_announced


def _origins(listed: str) -> frozenset[str]:
    return frozenset(part.strip().rstrip("/").lower() for part in listed.split(",")) - {""}


def _check_origins(listed: str) -> str:
    if not all(origin in ("*", "null") or "://" in origin for origin in _origins(listed)):
        raise ValueError("an origin has a scheme, as in https://app.example.com")
    return listed


def _hosts(listed: str) -> frozenset[str]:
    return frozenset(part.strip().strip("[].").lower() for part in listed.split(",")) - {""}


def _check_hosts(listed: str) -> str:
    name_or_address = r"\*|[a-z0-9_.-]+|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*"
    if not all(re.fullmatch(name_or_address, host) for host in _hosts(listed)):
        raise ValueError("a host has no scheme, port or wildcard, as in fleet.example.com")
    return listed


def _check_announced(listed: str) -> str:
    parse_announced(listed)
    return listed


class GatewaySettings(TracingSettings, PlaneSettings, DecoderSettings):
    host: str = Field(default="127.0.0.1", min_length=1, description="address to listen on")
    port: int = Field(
        default=8090, ge=0, le=65535, description="port to listen on; 0 picks a free one"
    )
    webrtc_port: int | None = Field(
        default=None,
        ge=0,
        le=65535,
        description="UDP and TCP port of all WebRTC calls; by default --port plus 10000, if free",
    )
    webrtc_address: Annotated[str, AfterValidator(_check_announced)] = Field(
        default="",
        description="comma-separated ADDRESS or ADDRESS:PORT at which clients reach that port",
    )
    auth_token: Token | None = Field(
        default=None,
        description="bearer token of the operator; with one, every client needs it or an API key",
    )
    require_auth: bool = Field(
        default=False, description="refuse everyone without a credential, even if Redis has no keys"
    )
    allow_host: Annotated[str, AfterValidator(_check_hosts)] = Field(
        default="",
        description="with no token: comma-separated host names for the operator's routes, or *",
    )
    allow_remote_operator: bool = Field(
        default=False, description="with no token: open the operator's routes to other machines"
    )
    allow_origin: Annotated[str, AfterValidator(_check_origins)] = Field(
        default="",
        description="comma-separated browser origins that may connect without a token, or *",
    )
    no_playground: bool = Field(
        default=False, description="serve neither the page at / nor /v1/fleet, which --url needs"
    )
    max_sessions: int | None = Field(
        default=None, ge=1, description="limit for the whole fleet, on top of the workers' slots"
    )
    max_waiting: int = Field(
        default=0, ge=0, le=100_000, description="callers who may wait in line for a full fleet"
    )
    max_wait_s: float = Field(default=120.0, gt=0, description="seconds that one may wait in line")
    busy_close_code: Literal["4429", "1013"] = Field(
        default="4429",
        description="close code when the fleet is full or draining; OpenAI's SDK retries only 1013",
    )
    max_unadmitted: int = Field(
        default=1024,
        ge=1,
        description="sockets with no session yet, besides those in line; and as many sidebands",
    )
    idle_timeout_s: float = Field(
        default=300.0,
        gt=0,
        description="seconds without traffic or a response before a session is closed",
    )
    slow_client_timeout_s: float = Field(
        default=30.0, gt=0, description="seconds for which a client may neither read nor send"
    )
    recovery_timeout_s: float = Field(
        default=30.0, ge=0, description="seconds that a lost worker's session waits for a free slot"
    )
    resume_hold_s: float = Field(
        default=30.0, ge=1, le=60, description="seconds for which a client may resume its session"
    )
    gateway_grace_s: float = Field(
        default=15.0,
        ge=0,
        le=25,
        description="seconds for which workers keep this gateway's calls after its lease lapses",
    )
    stall_timeout_s: float = Field(
        default=60.0, gt=0, description="seconds for which a video may have no chunk and no ping"
    )
    max_message_bytes: int | None = Field(
        default=None,
        ge=KIB // 16,
        le=256 * MIB,
        description="largest message from a client; each route has its own default",
    )
    max_message_rate: int = Field(
        default=MAX_MESSAGES_PER_S, ge=1, description="messages a second from one client"
    )
    audio_event_names: Literal["audio", "output_audio", "both"] = Field(
        default="audio",
        description="what vLLM-Omni clients expect: response.audio.* or response.output_audio.*",
    )
    twilio_auth_token: Token | None = Field(
        default=None, description="your Twilio account's auth token; with it, phone calls are taken"
    )
    twilio_api_key: Token | None = Field(
        default=None, description="API key whose limits and usage phone calls count towards"
    )
    twilio_public_url: Annotated[str, AfterValidator(check_http_url)] | None = Field(
        default=None, description="the fleet's address as Twilio has it, if a proxy changes that"
    )
    phone_model: str = Field(default="voice", description="model that answers phone calls")
    phone_instructions: str = Field(default="", description="its instructions, or its persona")
    phone_voice: str = Field(default="", description="its voice")
    phone_greeting: str = Field(default="", description="what a voice model says as it answers")
    record: bool = Field(default=False, description="record every session, for `export`")
    recording_retention_s: float = Field(
        default=3600.0, ge=1, le=604_800, description="seconds for which a recording is kept"
    )
    max_recording_bytes: int = Field(
        default=64 * MIB, ge=KIB, description="size at which a recording stops"
    )
    max_recordings: int = Field(
        default=32, ge=1, le=10_000, description="recordings in the fleet; the oldest makes room"
    )
    max_upload_bytes: int = Field(
        default=100 * MIB, ge=KIB, le=2048 * MIB, description="largest file for a job"
    )
    max_job_bytes: int = Field(
        default=1024 * MIB, ge=64 * KIB, description="all that the fleet's jobs hold in Redis"
    )
    max_tenant_job_bytes: int = Field(
        default=320 * MIB, ge=64 * KIB, description="all that one tenant's jobs hold in Redis"
    )
    job_timeout_s: float = Field(
        default=86_400.0, ge=1, le=604_800, description="seconds within which a job must be done"
    )
    job_retention_s: float = Field(
        default=3600.0, ge=1, le=604_800, description="seconds for which a finished job is kept"
    )

    @property
    def max_frame_bytes(self) -> int:
        """Up to this size a message that is too large gets an `error`, and beyond it close 1009."""
        return max(2 * (self.max_message_bytes or 0), 32 * MIB)

    @property
    def asks_for_webrtc(self) -> bool:
        return self.webrtc_port is not None or bool(self.webrtc_address)

    @property
    def allowed_origins(self) -> frozenset[str]:
        return _origins(self.allow_origin)

    @property
    def allowed_hosts(self) -> frozenset[str]:
        return _hosts(self.allow_host)
